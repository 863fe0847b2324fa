"""Frames put aside until a later pass, on disk if they are many."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor

from anyreel.errors import OutputError
from anyreel.media import scratch_file


class Shelf:
    """Holds tensors [1, channels, rows, width] by key. `size` is the bytes to expect."""

    def __init__(self, size: int) -> None:
        self._file = scratch_file(size, "The VAE's strips")
        self._places: dict[Hashable, tuple[int, torch.Size, torch.dtype, torch.device]] = {}
        self._end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def put(self, key: Hashable, frame: Tensor) -> None:
        """A key that is used again takes a tensor of the same shape and dtype."""
        pixels = frame.permute(0, 2, 3, 1).contiguous()
        if key not in self._places:
            self._places[key] = self._end, pixels.shape, pixels.dtype, pixels.device
            self._end += pixels.nbytes
        try:
            self._file.seek(self._places[key][0])
            self._file.write(_bytes(pixels.cpu()))
            self._file.flush()
        except OSError as error:
            raise OutputError(
                f"Cannot put the VAE's strips on disk: {error.strerror}. Set TMPDIR to a folder on a larger disk."
            ) from error

    def get(self, key: Hashable) -> Tensor:
        offset, shape, dtype, device = self._places[key]
        pixels = torch.empty(shape, dtype=dtype, device="cpu")
        self._file.seek(offset)
        self._file.readinto(_bytes(pixels))  # type: ignore[attr-defined]
        return pixels.to(device).permute(0, 3, 1, 2)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
