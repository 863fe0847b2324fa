"""Makes float16 safe for models trained in bfloat16, whose activations can pass float16's limit of 65,504."""

import torch
from torch import nn
from torch.nn import functional as F


class WideLinear(nn.Linear):
    """Multiplies in float16, at that speed, but takes and returns float32 of any magnitude."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # With every input within ±1, an output is bounded by the sum of its weights.
        peak = input.abs().amax(dim=-1, keepdim=True).float().clamp_min(torch.finfo(torch.float32).tiny)
        output = F.linear((input / peak).to(self.weight.dtype), self.weight) * peak
        return output if self.bias is None else output.add_(self.bias)


def widen_linears(module: nn.Module) -> None:
    """Keep all of `module` in float32 except the products of its float16 linear layers."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.dtype == torch.float16:
            layer.__class__ = WideLinear
        elif not isinstance(layer, WideLinear):
            for weight in layer.parameters(recurse=False):
                weight.data = weight.data.float()
