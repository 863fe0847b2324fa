"""Where a streamed block's bytes come from, and how they arrive while the block before it computes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from anyreel.platforms import Device

Wait = Callable[[], object]


class BlockStore(Protocol):
    """A model's blocks, each as flat bytes that are merged, cast and quantized. Every rank has the same bytes."""

    sizes: Sequence[int]

    def read(self, index: int, into: Tensor) -> None:
        """Fill `into`, a uint8 tensor of `sizes[index]` on any device."""


class BlockSource(Protocol):
    """One block is under way at a time. Calls come from the thread that runs the model, in its order."""

    def start(self, index: int, into: Tensor) -> Wait:
        """Begin to fill `into`. Work that is queued after the result has been called sees the bytes."""

    def close(self) -> None: ...


MakeSource = Callable[[BlockStore, Device], BlockSource]


def landing_place(device: Device) -> torch.device:
    """Where blocks arrive. A device with one queue cannot take them while it computes, so they wait in the host."""
    return device.torch_device if device.supports.streams else torch.device("cpu")


class FromHost:
    """Holds every block in host memory, pinned where the device can then copy it on a second stream."""

    def __init__(self, store: BlockStore, device: Device) -> None:
        self._device = device
        self._blocks = []
        for index, size in enumerate(store.sizes):
            self._blocks.append(_HostBytes(size, device))
            self._blocks[-1].fill(store, index)

    def start(self, index: int, into: Tensor) -> Wait:
        main, side = self._device.current_stream(), self._device.stream("weights")
        if main is None or side is None:
            return partial(self._blocks[index].copy_to, into)
        side.wait_stream(main)  # The last block may still be on its way out of `into`.
        with self._device.use_stream(side):
            self._blocks[index].copy_to(into)
        return partial(main.wait_stream, side)

    def close(self) -> None:
        self._device.synchronize()
        self._blocks.clear()
        self._device.release_memory()


class FromDisk:
    """Reads each block as it is needed, on a second thread."""

    def __init__(self, store: BlockStore, device: Device) -> None:
        self._store, self._device = store, device
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="anyreel-weights")

    def start(self, index: int, into: Tensor) -> Wait:
        main, side = self._device.current_stream(), self._device.stream("weights")
        if main is not None and side is not None:
            side.wait_stream(main)

        def read() -> None:
            with torch.inference_mode(), ExitStack() as on_device:
                if side is not None:
                    on_device.enter_context(self._device.activated())
                    on_device.enter_context(self._device.use_stream(side))
                    on_device.callback(side.synchronize)
                self._store.read(index, into)

        return self._reader.submit(read).result

    def close(self) -> None:
        self._reader.shutdown()


class _HostBytes:
    """Bytes in pieces whose sizes are powers of two, because torch rounds each pinned allocation up to one."""

    _LEAST_PIECE = 1 << 20

    def __init__(self, size: int, device: Device) -> None:
        self._sizes: list[int] = []
        while rest := size - sum(self._sizes):
            self._sizes.append(rest if rest <= self._LEAST_PIECE else 1 << rest.bit_length() - 1)
        self._pieces = [device.host_buffer(piece) for piece in self._sizes]

    def fill(self, store: BlockStore, index: int) -> None:
        whole = torch.empty(sum(self._sizes), dtype=torch.uint8, device="cpu")
        store.read(index, whole)
        for piece, part in zip(self._pieces, whole.split(self._sizes), strict=True):
            piece.copy_(part)

    def copy_to(self, into: Tensor) -> None:
        for piece, part in zip(self._pieces, into.split(self._sizes), strict=True):
            part.copy_(piece, non_blocking=True)
