"""The convolutions of Wan's decoder, recast as 2D convolutions of single frames [1, channels, height, width]."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyreel.kernels.numerics import widened


@dataclass(frozen=True)
class Storage:
    """Where and how the weights and the frames are kept."""

    device: torch.device
    dtype: torch.dtype
    memory_format: torch.memory_format

    def copy(self, tensor: Tensor) -> Tensor:
        memory_format = self.memory_format if tensor.ndim == 4 else torch.contiguous_format
        return tensor.detach().to(self.device, self.dtype, copy=True, memory_format=memory_format)

    def frame(self, channels: int, height: int, width: int) -> Tensor:
        shape = (1, channels, height, width)
        return torch.empty(shape, dtype=self.dtype, device=self.device, memory_format=self.memory_format)

    def accumulates_in_place(self) -> bool:
        """Whether oneDNN can add a convolution to a frame as it computes it."""
        if self.device.type != "cpu" or self.memory_format != torch.channels_last:
            return False
        if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
            return False
        if torch.ops.mkldnn._is_mkldnn_acl_supported():  # Inductor, too, leaves it unfused on Arm's Compute Library.
            return False
        if self.dtype == torch.bfloat16:
            return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return self.dtype == torch.float32


class Convolution:
    """With stride 1. An odd kernel keeps the frame's size, and an even one adds a row and a column."""

    def __init__(self, weight: Tensor, bias: Tensor | None, storage: Storage) -> None:
        self.weight = storage.copy(weight)
        self.bias = None if bias is None else storage.copy(bias)
        self.padding = [side // 2 for side in weight.shape[2:]]
        self.fused = storage.accumulates_in_place()

    @classmethod
    def pointwise(cls, stock: Any, storage: Storage) -> "Convolution":
        return cls(stock.weight.flatten(1)[..., None, None], stock.bias, storage)

    def __call__(self, frame: Tensor, onto: Tensor | None = None) -> Tensor:
        """The result, added to `onto` in place if that is given."""
        if onto is None:
            return F.conv2d(frame, self.weight, self.bias, padding=self.padding)
        if not self.fused:
            return onto.add_(self(frame))
        total: Tensor = torch.ops.mkldnn._convolution_pointwise_.binary(
            onto, frame, self.weight, self.bias, self.padding, [1, 1], [1, 1], 1, "add", 1.0, None, [], None
        )
        return total


class CausalConvolution:
    """A 3D convolution over a frame and those before it, as one 2D convolution for each that exists."""

    def __init__(self, stock: Any, storage: Storage, prepare: Callable[[Tensor, Tensor], object] | None = None) -> None:
        """`prepare(frame, out)` writes what is convolved in place of each frame."""
        *earlier, present = stock.weight.unbind(2)
        self.earlier = [Convolution(weight, None, storage) for weight in reversed(earlier)]
        self.present = Convolution(present, stock.bias, storage)
        self.prepare = prepare or (lambda frame, out: out.copy_(frame))

    def __call__(self, frame: Tensor, history: list[Tensor], onto: Tensor | None = None) -> Tensor:
        """`history` starts empty for each video, and is kept up to date here, newest first."""
        for convolve, past in zip(self.earlier, history, strict=False):
            onto = convolve(past, onto)
        # The oldest frame has now been used for the last time, so the new one takes its memory.
        history.insert(0, history.pop() if len(history) == len(self.earlier) else torch.empty_like(frame))
        self.prepare(frame, history[0])
        return self.present(history[0], onto)


class NarrowCausalConvolution:
    """The same for few output channels, where a frame's shares in three outputs are best computed at once.

    That fills the vector lanes, and what is kept between frames is narrow sums in place of wide inputs.
    """

    def __init__(self, stock: Any, storage: Storage) -> None:
        self.span = stock.weight.shape[2]
        self.shares = Convolution(torch.cat(stock.weight.unbind(2)[::-1]), None, storage)
        self.bias = storage.copy(stock.bias).view(-1, 1, 1)

    def __call__(self, frames: Iterator[Tensor]) -> Iterator[Tensor]:
        """In float32 at least."""
        owed: list[Tensor] = []
        for frame in frames:
            shares = widened(self.shares(frame)).chunk(self.span, dim=1)
            for share, earlier in zip(shares, owed, strict=False):
                share.add_(earlier)
            present, *owed = shares
            yield present + self.bias


class UpsamplingConvolution:
    """Nearest-neighbour doubling and then a 3×3 convolution, in 4/9 of the arithmetic.

    Each output pixel sees only 2×2 input pixels, with weights that depend on whether its row and column are odd.
    """

    def __init__(self, stock: Any, storage: Storage) -> None:
        self.channels = stock.out_channels
        phases = [phase for rows in _merge_taps(widened(stock.weight), 2) for phase in _merge_taps(rows, 3)]
        self.phases = Convolution(torch.cat(phases), stock.bias.repeat(4), storage)

    def __call__(self, frame: Tensor, out: Tensor) -> Tensor:
        height, width = frame.shape[2:]
        for index, phase in enumerate(self.phases(frame).chunk(4, dim=1)):
            row, column = divmod(index, 2)
            out[..., row::2, column::2] = phase[..., row : row + height, column : column + width]
        return out


def _merge_taps(weight: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Three taps on a doubled axis as two on the original, for even and for odd outputs."""
    before, centre, after = weight.unbind(axis)
    return torch.stack([before, centre + after], axis), torch.stack([before + centre, after], axis)
