"""The layers of Wan's decoder, each a function from a stream of frames to a stream of frames.

A frame is [1, channels, height, width]. Its receiver may overwrite it, and must be done with it before asking for the
next: on a CPU, faulting in fresh memory for each would cost more than the norms do. Whatever a layer remembers of a
video is local to its generator, so the layers themselves never change.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyreel.families.wan.convolutions import (
    CausalConvolution,
    Convolution,
    NarrowCausalConvolution,
    Storage,
    UpsamplingConvolution,
)

Frames = Iterator[Tensor]
Layer = Callable[[Frames], Frames]

# A band of rows this large stays in a core's cache through the four passes of a norm and its activation.
_BAND_BYTES_PER_THREAD = 1 << 19
_LEAST_LENGTH = 1e-12  # As in `F.normalize`.


def through(layers: Iterable[Layer], frames: Frames) -> Frames:
    for layer in layers:
        frames = layer(frames)
    return frames


class Norm:
    """RMS norm over the channels, and SiLU if asked."""

    def __init__(self, stock: Any, storage: Storage, *, silu: bool = True) -> None:
        self.gain = storage.copy(stock.gamma.flatten().float() * stock.scale)
        self.silu = silu
        # float16 holds neither a long vector's length nor the least one.
        self.length_dtype = torch.float32 if storage.dtype == torch.float16 else None

    def __call__(self, frame: Tensor, out: Tensor) -> Tensor:
        pixels, results = frame[0].permute(1, 2, 0), out[0].permute(1, 2, 0)
        rows = len(pixels)
        if frame.device.type == "cpu":
            rows = max(1, _BAND_BYTES_PER_THREAD * torch.get_num_threads() * rows // frame.nbytes)
        for band, result in zip(pixels.split(rows), results.split(rows), strict=True):
            length = torch.linalg.vector_norm(band, dim=-1, keepdim=True, dtype=self.length_dtype)
            torch.div(band, length.clamp_min_(_LEAST_LENGTH), out=result).mul_(self.gain)
            if self.silu:
                F.silu(result, inplace=True)
        return out


class Stem:
    def __init__(self, post_quant_conv: Any, conv_in: Any, storage: Storage) -> None:
        # Not folded into one: the first's bias must stay out of the second's zero padding.
        self.mix = Convolution.pointwise(post_quant_conv, storage)
        self.widen = CausalConvolution(conv_in, storage)

    def __call__(self, frames: Frames) -> Frames:
        history: list[Tensor] = []
        for frame in frames:
            yield self.widen(self.mix(frame), history)


class Residuals:
    """A run of residual blocks of one width."""

    def __init__(self, stock: Iterable[Any], storage: Storage) -> None:
        self.blocks = [
            (
                None if block.in_dim == block.out_dim else Convolution.pointwise(block.conv_shortcut, storage),
                CausalConvolution(block.conv1, storage, Norm(block.norm1, storage)),
                CausalConvolution(block.conv2, storage, Norm(block.norm2, storage)),
            )
            for block in stock
        ]

    def __call__(self, frames: Frames) -> Frames:
        histories: list[tuple[list[Tensor], list[Tensor]]] = [([], []) for _ in self.blocks]
        hidden = None
        for frame in frames:
            for (shortcut, first, second), history in zip(self.blocks, histories, strict=True):
                hidden = first(frame, history[0], onto=None if hidden is None else hidden.zero_())
                frame = second(hidden, history[1], onto=shortcut(frame) if shortcut else frame)
            yield frame


class Attention:
    """One head, within each frame."""

    def __init__(self, stock: Any, storage: Storage) -> None:
        self.norm = Norm(stock.norm, storage, silu=False)
        self.to_qkv = Convolution.pointwise(stock.to_qkv, storage)
        self.project = Convolution.pointwise(stock.proj, storage)

    def __call__(self, frames: Frames) -> Frames:
        for frame in frames:
            yield self.project(self._attend(frame), onto=frame)

    def _attend(self, frame: Tensor) -> Tensor:
        normed = self.norm(frame, torch.empty_like(frame))
        query, key, value = self.to_qkv(normed).flatten(2).mT[:, None].contiguous().chunk(3, dim=-1)
        return normed.copy_(F.scaled_dot_product_attention(query, key, value).mT.reshape(frame.shape))


class DoubleTime:
    """Two frames for each but the first, which passes unchanged and is no part of the others' history."""

    def __init__(self, stock: Any, storage: Storage) -> None:
        self.convolve = CausalConvolution(stock, storage)

    def __call__(self, frames: Frames) -> Frames:
        history: list[Tensor] = []
        for index, frame in enumerate(frames):
            yield from self.convolve(frame, history).chunk(2, dim=1) if index else [frame]


class DoubleSize:
    def __init__(self, stock: Any, storage: Storage) -> None:
        self.convolve, self.storage = UpsamplingConvolution(stock, storage), storage

    def __call__(self, frames: Frames) -> Frames:
        out = None
        for frame in frames:
            if out is None:
                out = self.storage.frame(self.convolve.channels, 2 * frame.shape[2], 2 * frame.shape[3])
            yield self.convolve(frame, out)


class Bypassed:
    """Wan2.2's shortcut around a whole level: the input's channels, spread over the new pixels and frames."""

    def __init__(self, layers: list[Layer], stock: Any, storage: Storage) -> None:
        self.layers = layers
        channels = torch.arange(stock.in_channels).repeat_interleave(stock.repeats)
        # For each frame that an input becomes, the source of each output channel's four pixels.
        self.sources = channels.view(-1, stock.factor_t, 4).transpose(0, 1).flatten(1).to(storage.device).unbind()

    def __call__(self, frames: Frames) -> Frames:
        waiting: deque[tuple[Tensor, Tensor]] = deque()

        def remembered() -> Frames:
            for index, frame in enumerate(frames):
                kept = frame.clone()
                waiting.extend((kept, source) for source in (self.sources if index else self.sources[-1:]))
                yield frame

        for frame in through(self.layers, remembered()):
            kept, source = waiting.popleft()
            yield frame.add_(F.pixel_shuffle(kept[:, source], 2))


class Head:
    def __init__(self, norm_out: Any, conv_out: Any, storage: Storage) -> None:
        self.norm = Norm(norm_out, storage)
        self.convolve = NarrowCausalConvolution(conv_out, storage)

    def __call__(self, frames: Frames) -> Frames:
        return self.convolve(self.norm(frame, frame) for frame in frames)
