"""Makes a block's flat bytes from the checkpoint: read in slices, merged, cast, fused and quantized."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyreel.kernels.linear.build import build_linear
from anyreel.kernels.linear.frozen import FrozenLinear
from anyreel.kernels.linear.rotated import RotatedLinear
from anyreel.optimize.offload.layout import BlockLayout
from anyreel.optimize.offload.sources import landing_place
from anyreel.platforms import Device


class StockLinear(NamedTuple):
    """A layer as the checkpoint has it."""

    path: str
    outputs: int
    has_bias: bool


class FromCheckpoint:
    """A `BlockStore` that does the work at each read, holding at most one layer's unquantized weights."""

    def __init__(
        self,
        layouts: Sequence[BlockLayout],
        replaced: Mapping[str, Sequence[StockLinear]],
        read: Callable[[str, Tensor], None],
        device: Device,
    ) -> None:
        """`replaced` gives the stock layers behind each of our own, by its path in the model."""
        self.sizes: Sequence[int] = [layout.size for layout in layouts]
        self._layouts, self._replaced, self._read, self._device = layouts, replaced, read, device

    def read(self, index: int, into: Tensor) -> None:
        layout = self._layouts[index]
        # The gaps between tensors are stored too, and must not carry whatever the memory held before.
        for slot, end in zip(layout.slots, [*(slot.offset for slot in layout.slots[1:]), layout.size], strict=True):
            into[slot.offset + slot.nbytes : end] = 0
        linears: dict[str, dict[str, Tensor]] = {}
        for name, view in layout.views(into).items():
            owner, _, attribute = f"{layout.path}.{name}".rpartition(".")
            if owner in self._replaced:
                linears.setdefault(owner, {})[attribute] = view
            else:
                self._read(f"{layout.path}.{name}", view)
        for path, views in linears.items():
            layer = layout.block.get_submodule(path.removeprefix(layout.path).removeprefix("."))
            if isinstance(layer, RotatedLinear):
                self._quantize(layer, self._replaced[path], views)
            else:
                weight = views["values" if isinstance(layer, FrozenLinear) else "weight"]
                self._join(self._replaced[path], weight, views.get("bias"))

    def _join(self, layers: Sequence[StockLinear], weight: Tensor, bias: Tensor | None) -> None:
        start = 0
        for layer in layers:
            rows = slice(start, start := start + layer.outputs)
            self._read(f"{layer.path}.weight", weight[rows])
            if bias is not None and layer.has_bias:
                self._read(f"{layer.path}.bias", bias[rows])
            elif bias is not None:
                bias[rows] = 0

    def _quantize(self, template: RotatedLinear, layers: Sequence[StockLinear], views: Mapping[str, Tensor]) -> None:
        shape = template.out_features, template.in_features
        weight = torch.empty(shape, dtype=views["weight"].dtype, device=landing_place(self._device))
        self._join(layers, weight, views.get("bias"))
        for name, buffer in build_linear(weight, None, self._device, template.quantize, pack=False).named_buffers():
            views[name].copy_(buffer)
