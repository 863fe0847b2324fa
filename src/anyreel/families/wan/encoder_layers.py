"""The layers that Wan's encoder has and its decoder has not, under the rules of `decoder_layers`."""

from collections import deque
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyreel.families.wan.bands import Bands, Storage
from anyreel.families.wan.convolutions import Convolution
from anyreel.families.wan.decoder_layers import Layer, through


def prolonged(given: int, wanted: int, bands: Bands) -> Bands:
    """The last of `given` frames, repeated until there are `wanted`."""
    for index, band in enumerate(bands):
        if index == given - 1:
            yield from (band.holding(band.pixels.clone()) for _ in range(wanted - given))
        yield band


class HalveSize:
    def __init__(self, stock: Any, storage: Storage) -> None:
        self.weight, self.bias = storage.copy(stock.weight), storage.copy(stock.bias)

    def __call__(self, bands: Bands) -> Bands:
        return (band.halved(self._convolve(band.strided_window())) for band in bands)

    def _convolve(self, window: Tensor) -> Tensor:
        if window.shape[2] == 1:  # The band lies outside the frame.
            return window.new_empty(1, len(self.weight), 0, window.shape[3] // 2)
        return F.conv2d(window, self.weight, self.bias, stride=2)


class HalveTime:
    """The first frame unchanged, then one for each further two, which also sees the frame before those."""

    def __init__(self, stock: Any, storage: Storage) -> None:
        first, second, third = stock.weight.unbind(2)
        self.first, self.second = Convolution(first, stock.bias, storage), Convolution(second, None, storage)
        self.third = Convolution(third, None, storage)

    def __call__(self, bands: Bands) -> Bands:
        total = None
        for index, band in enumerate(bands):
            if index % 2:
                total = self.second(band.pixels, total)
                continue
            finished = band.holding(self.third(band.pixels, total)) if index else band
            total = self.first(band.pixels)
            yield finished


class Pooled:
    """Wan2.2's shortcut around a whole level: means over the input's channels, pixels and frames."""

    def __init__(self, layers: list[Layer], lag: int, stock: Any) -> None:
        """`lag` is the number of 3×3 convolutions in `layers` before the size changes."""
        self.layers, self.lag = layers, lag
        self.frames, self.side = stock.factor_t, stock.factor_s

    def __call__(self, bands: Bands) -> Bands:
        recent: deque[Tensor] = deque(maxlen=self.frames)

        def remembered() -> Bands:
            for band in bands:
                kept = band.delayed(self.lag)
                recent.append(kept.strided_window()[:, :, :-1, :-1] if self.side > 1 else kept.pixels.clone())
                yield band

        for band in through(self.layers, remembered()):
            if band.pixels.numel():
                band.pixels.add_(self._means(list(recent), band.pixels.shape))
            yield band

    def _means(self, frames: list[Tensor], shape: torch.Size) -> Tensor:
        channels, rows, columns = shape[1:]
        frames = [torch.zeros_like(frames[0]) for _ in range(self.frames - len(frames))] + frames
        cells = [frame[0].unflatten(2, (columns, self.side)).unflatten(1, (rows, self.side)) for frame in frames]
        # [rows, columns, channels, frames, row in the cell, column in the cell]
        values = torch.stack([cell.permute(1, 3, 0, 2, 4) for cell in cells], dim=3)
        return values.reshape(rows, columns, channels, -1).mean(-1).permute(2, 0, 1)
