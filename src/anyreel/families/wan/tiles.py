"""Decode overlapping tiles as if each were a video of its own, and blend them. Unlike strips, this is not exact."""

from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor

from anyreel.families.wan.shelf import Shelf
from anyreel.families.wan.vae_shape import tile_starts


def in_tiles(
    decode: Callable[[Tensor], Iterator[Tensor]], latents: Tensor, tile: int, shelf: Shelf
) -> Iterator[Tensor]:
    """Frames [1, channels, height, width] of `latents` [channels, frames, h, w], during the last tile."""
    height, width = latents.shape[2:]
    *earlier, last = product(tile_starts(height, tile), tile_starts(width, tile))

    def frames_at(top: int, left: int) -> Iterator[Tensor]:
        return decode(latents[:, :, top : top + tile, left : left + tile])

    for corner in earlier:
        for index, part in enumerate(frames_at(*corner)):
            shelf.put((corner, index), part)
    for index, part in enumerate(frames_at(*last)):
        rows, columns = part.shape[2:]
        scale = rows // min(tile, height)
        weight = _ramps(rows, scale * (tile // 4), part)[:, None] * _ramps(columns, scale * (tile // 4), part)
        frame = part.new_zeros(1, part.shape[1], height * scale, width * scale)
        total = part.new_zeros(frame.shape[2:])
        for corner in (*earlier, last):
            top, left = corner[0] * scale, corner[1] * scale
            pixels = part if corner == last else shelf.get((corner, index))
            frame[:, :, top : top + rows, left : left + columns].addcmul_(pixels, weight)
            total[top : top + rows, left : left + columns] += weight
        yield frame.div_(total)


def _ramps(length: int, ramp: int, like: Tensor) -> Tensor:
    """Rising from each end to 1, and nowhere 0: at the picture's edge a tile has no other to give way to."""
    centres = torch.arange(length, dtype=like.dtype, device=like.device) + 0.5
    return (torch.minimum(centres, length - centres) / ramp).clamp(max=1)
