"""One block's weights as flat bytes: where each tensor lies, and how the block takes them up and lets them go."""

import math
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyreel.kernels.linear.frozen import FrozenLinear

_ALIGNMENT = 256


class Slot(NamedTuple):
    name: str  # within the block
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class BlockLayout:
    """Made from a block whose weights are on the meta device. Between visits it holds empty tensors in their place."""

    def __init__(self, path: str, block: nn.Module, device: torch.device) -> None:
        self.path, self.block, self._device = path, block, device
        self.slots: list[Slot] = []
        self.size = 0
        for name, tensor in chain(block.named_parameters(), block.named_buffers()):
            if tensor.is_meta:
                self.slots.append(Slot(name, tensor.dtype, tuple(tensor.shape), self.size))
                self.size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        self._places = {slot.name: _place(block, slot.name) for slot in self.slots}
        self._frozen = [layer for layer in block.modules() if isinstance(layer, FrozenLinear)]
        self.empty()

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {s.name: flat[s.offset : s.offset + s.nbytes].view(s.dtype).view(s.shape) for s in self.slots}

    def fill(self, flat: Tensor, *, channels_last: bool = False) -> None:
        """Give the block its own copy of the weights, so that `flat` can take the next block's at once."""
        for name, view in self.views(flat).items():
            owner, attribute = self._places[name]
            if attribute == "values" and isinstance(owner, FrozenLinear) and owner.packs_values:
                self._assign(name, view.to(self._device))
            else:
                order = torch.channels_last if channels_last and view.ndim == 4 else torch.contiguous_format
                self._assign(name, view.to(self._device, memory_format=order, copy=True))
        for layer in self._frozen:
            layer.pack()

    def empty(self) -> None:
        # Models ask their weights for the dtype and the device, so those stay true.
        for slot in self.slots:
            self._assign(slot.name, torch.empty(0, dtype=slot.dtype, device=self._device))
        for layer in self._frozen:
            layer.drop_packed()

    def _assign(self, name: str, tensor: Tensor) -> None:
        owner, attribute = self._places[name]
        if attribute in owner._parameters:
            owner._parameters[attribute] = nn.Parameter(tensor, requires_grad=False)
        else:
            owner._buffers[attribute] = tensor


def _place(block: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return block.get_submodule(path), attribute
