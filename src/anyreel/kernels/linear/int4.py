"""4-bit weights, with a step and an offset for each group of 64. Activations stay in floating point."""

import torch
from torch import Tensor

from anyreel.kernels.linear.rotated import BLOCK, RotatedLinear, as_bits

_TOP = 15


class Int4Linear(RotatedLinear):
    quantize = "int4"
    # [outputs, groups, 32]: a group's first half in the low four bits, its second half in the high ones.
    values: Tensor
    step_bits: Tensor
    offset_bits: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        shape = self.out_features, self.width // BLOCK
        values = weight.new_empty((*shape, BLOCK // 2), dtype=torch.uint8)
        steps, offsets = (weight.new_empty((*shape, 1), dtype=torch.float32) for _ in range(2))
        for rows, rotated in self.rotated_slices(weight):
            groups = rotated.unflatten(1, (-1, BLOCK))
            offsets[rows] = groups.amin(dim=2, keepdim=True)
            steps[rows] = ((groups.amax(dim=2, keepdim=True) - offsets[rows]) / _TOP).clamp_min(1e-30)
            low, high = groups.sub_(offsets[rows]).div_(steps[rows]).round_().to(torch.uint8).chunk(2, dim=2)
            values[rows] = low | high << 4
        self.register_buffer("values", values)
        self.register_buffer("step_bits", as_bits(steps))
        self.register_buffer("offset_bits", as_bits(offsets))

    def dequantize(self, rows: slice) -> Tensor:
        values = self.values[rows]
        step, offset = self.step_bits[rows].view(torch.float32), self.offset_bits[rows].view(torch.float32)
        return torch.cat([values & _TOP, values >> 4], dim=2).float().mul_(step).add_(offset).flatten(1)
