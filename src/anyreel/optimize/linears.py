"""Chooses a model's large linear layers, and replaces them with fused, pre-packed or quantized ones."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anyreel.errors import UnsupportedError
from anyreel.kernels.linear.build import PLAIN, build_linear
from anyreel.kernels.linear.exact import CppLinear, OnednnLinear
from anyreel.kernels.linear.frozen import FrozenLinear
from anyreel.messages import dtype_name
from anyreel.platforms import Device

# The name of each new layer, and the `nn.Linear` layers whose outputs it gives side by side.
Groups = Mapping[str, Sequence[str]]

# These see one row or few, so they take no time, and their errors would reach every token.
_SENSITIVE = re.compile(r"norm|(^|[._])(t?emb|adaln|router|mod(ulation|[._\d]|$))", re.IGNORECASE)
_LEAST_FEATURES = 64


def block_linears(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """The large linear layers inside repeated blocks, each alone. Embedders, modulation and heads are left out."""
    lists = tuple(
        f"{name}." if name else "" for name, module in model.named_modules() if isinstance(module, nn.ModuleList)
    )
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return {
        name: (name,)
        for name, layer in model.named_modules()
        # Subclasses compute something else, or are never called, as in `nn.MultiheadAttention`.
        if type(layer) in (nn.Linear, CppLinear, OnednnLinear)
        and name.startswith(lists)
        and not _SENSITIVE.search(name)
        and min(layer.weight.shape) >= _LEAST_FEATURES
        and uses[id(layer.weight)] == 1
    }


def is_large_linear(tensor: str, shape: Sequence[int]) -> bool:
    """Whether `block_linears` would take the layer, judged from a stored tensor of a block."""
    is_matrix = tensor.endswith(".weight") and len(shape) == 2
    return is_matrix and min(shape) >= _LEAST_FEATURES and not _SENSITIVE.search(tensor.removesuffix(".weight"))


def replace_group(model: nn.Module, name: str, sources: Sequence[str], device: Device, quantize: str | None) -> None:
    """Put one layer at `name` that does the work of the layers `sources`, and remove those.

    Where their weights are still on the meta device, so are the new layer's.
    """
    loaded = not model.get_parameter(f"{sources[0]}.weight").is_meta
    # Assigned before the removal, so that a layer in a list keeps its place.
    model.set_submodule(name, _joined(model, sources, device, quantize))
    for source in set(sources) - {name}:
        owner, _, attribute = source.rpartition(".")
        delattr(model.get_submodule(owner), attribute)
    # The originals leave holes in the heap that the next layer does not fit. Kept, they add a third to the model.
    if loaded and device.torch_device.type == "cpu":
        device.release_memory()


def _joined(model: nn.Module, sources: Sequence[str], device: Device, quantize: str | None) -> nn.Module:
    layers: list[Any] = [model.get_submodule(source) for source in sources]
    if not all(isinstance(layer, nn.Linear) and layer.in_features == layers[0].in_features for layer in layers):
        raise UnsupportedError(f"{', '.join(sources)} are not linear layers of one input size, so cannot be fused.")
    weight, bias = layers[0].weight, layers[0].bias
    if len(layers) > 1:
        weight = _stacked([layer.weight for layer in layers])
        if any(layer.bias is not None for layer in layers):
            bias = _stacked([weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in layers])
    return build_linear(weight, bias, device, quantize, pack=not weight.is_meta).train(layers[0].training)


def _stacked(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    if parts[0].is_meta:  # There `cat` would import much of torch's compiler.
        return parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]))
    return torch.cat(list(parts))


def describe_linears(model: nn.Module) -> list[dict[str, Any]]:
    """For the report: a row for each kind of linear layer in the model, the one with the most weights first."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}

    def visit(layer: nn.Module) -> None:
        if not isinstance(layer, (nn.Linear, FrozenLinear)):
            for child in layer.children():
                visit(child)
            return
        form = getattr(layer, "quantize", None) or dtype_name(layer.weight.dtype)
        kernel = getattr(layer, "kernel", PLAIN)
        row = rows.setdefault((form, kernel), {"format": form, "kernel": kernel, "layers": 0, "weights": 0, "bytes": 0})
        row["layers"] += 1
        row["weights"] += layer.in_features * layer.out_features
        row["bytes"] += layer.nbytes if isinstance(layer, FrozenLinear) else sum(x.nbytes for x in layer.parameters())

    visit(model)
    return sorted(rows.values(), key=lambda row: -row["weights"])
