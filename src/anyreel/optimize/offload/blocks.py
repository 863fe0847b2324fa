"""A model's blocks, which are either all on the device, or visit it one at a time, or are not loaded at all."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor

from anyreel.checkpoints.source import Progress
from anyreel.optimize.offload.layout import BlockLayout
from anyreel.optimize.offload.sources import BlockSource, BlockStore, FromDisk, MakeSource, Wait, landing_place
from anyreel.platforms import Device

# Given whether the blocks will be read more than once, and where to report any work done beforehand.
OpenStore = Callable[[bool, Progress], BlockStore]

# A smaller block leaves less in the heap than handing it back is worth.
_LEAST_TRIMMED = 32 << 20


class Blocks:
    """Every placement computes with the same bytes and the same kernels, and so gives the same result."""

    def __init__(self, layouts: Sequence[BlockLayout], open_store: OpenStore, device: Device) -> None:
        self._layouts, self._open_store, self._device = layouts, open_store, device
        self.channels_last = False  # the layout of the blocks' convolution kernels
        self._largest = max((layout.size for layout in layouts), default=0)
        self._held = False
        self._make_source: MakeSource | None = None
        self._streaming = ExitStack()
        self._source: BlockSource | None = None
        self._landing: Tensor | None = None
        self._coming: tuple[int, Wait] | None = None
        # Blocks need not run in the order of their names, as in a UNet, so the order of the last pass is remembered.
        self._follows = {index: (index + 1) % len(layouts) for index in range(len(layouts))}
        self._last: int | None = None

    def place(self, make_source: MakeSource | None, on_progress: Progress = lambda done, total: None) -> None:
        """Stream the blocks from that kind of source, or with None hold them all. Does nothing if that is so now."""
        if self.is_placed(make_source):
            return
        self.release()
        try:
            with torch.inference_mode(False), torch.no_grad():
                if make_source is None:
                    self._hold(on_progress)
                else:
                    self._stream(make_source, on_progress)
        except BaseException:
            self.release()
            raise

    def is_placed(self, make_source: MakeSource | None) -> bool:
        return not self._layouts or (self._held if make_source is None else make_source == self._make_source)

    def rest(self) -> None:
        """Free the device memory that streaming takes, until the next block is called."""
        with suppress(Exception):  # Nobody wants that block now.
            self._await()
        self._landing = self._last = None

    def release(self) -> None:
        """Free all of the blocks' weights, wherever they are."""
        self.rest()
        self._streaming.close()
        self._held, self._make_source, self._source = False, None, None
        for layout in self._layouts:
            layout.empty()

    def _hold(self, on_progress: Progress) -> None:
        store, report = self._store(False, on_progress)
        self._source = FromDisk(store, self._device)
        self._streaming.callback(self._source.close)
        for index in range(len(self._layouts)):
            self._fill(index, index + 1 if index + 1 < len(self._layouts) else None)
            report(index)
        self.rest()
        self._streaming.close()
        self._held, self._source = True, None
        self._trim()

    def _stream(self, make_source: MakeSource, on_progress: Progress) -> None:
        store, report = self._store(make_source is FromDisk, on_progress)
        self._source = make_source(store if make_source is FromDisk else _Reporting(store, report), self._device)
        self._streaming.callback(self._source.close)
        for index, layout in enumerate(self._layouts):
            arrive = layout.block.register_forward_pre_hook(partial(_uncompiled, self._arrive, index))
            self._streaming.enter_context(arrive)
            leave = layout.block.register_forward_hook(partial(_uncompiled, self._leave, index), always_call=True)
            self._streaming.enter_context(leave)
        self._make_source = make_source
        report(len(self._layouts) - 1)
        self._trim()

    def _store(self, rereads: bool, on_progress: Progress) -> tuple[BlockStore, Callable[[int], None]]:
        """The store, and what to call after each block that is taken from it. Progress never runs backwards."""
        total, reached = sum(layout.size for layout in self._layouts), 0

        def advance(done: int, _: int = total) -> None:
            nonlocal reached
            on_progress(reached := max(reached, done), total)

        store = self._open_store(rereads, advance)
        return store, lambda index: advance(sum(store.sizes[: index + 1]))

    def _arrive(self, index: int) -> None:
        if self._last is not None:
            self._follows[self._last] = index
        self._last = index
        self._fill(index, self._follows[index])

    def _leave(self, index: int) -> None:
        self._layouts[index].empty()
        self._trim()

    def _fill(self, index: int, following: int | None) -> None:
        if self._await() != index:
            self._start(index)
            self._await()
        assert self._landing is not None
        self._layouts[index].fill(self._landing, channels_last=self.channels_last)
        if following is not None:
            self._start(following)

    def _start(self, index: int) -> None:
        assert self._source is not None
        if self._landing is None:
            with torch.inference_mode(False):  # Other threads write to it.
                self._landing = torch.empty(self._largest, dtype=torch.uint8, device=landing_place(self._device))
        self._coming = index, self._source.start(index, self._landing[: self._layouts[index].size])

    def _await(self) -> int | None:
        """The block that has landed, if one was on its way."""
        if self._coming is None:
            return None
        (index, wait), self._coming = self._coming, None
        wait()
        return index

    def _trim(self) -> None:
        # Weights and activations take turns in the heap, and its holes would count as resident memory.
        if self._device.torch_device.type == "cpu" and self._largest >= _LEAST_TRIMMED:
            self._device.release_memory()


def _uncompiled(hook: Callable[[int], None], index: int, *_: object) -> None:
    """A block can lie inside a compiled module, as in HunyuanVideo's token refiner, which would trace its hooks."""
    (torch.compiler.disable(hook) if torch.compiler.is_compiling() else hook)(index)


class _Reporting:
    """For a source that reads every block as it is made."""

    def __init__(self, store: BlockStore, report: Callable[[int], None]) -> None:
        self.sizes, self._store, self._report = store.sizes, store, report

    def read(self, index: int, into: Tensor) -> None:
        self._store.read(index, into)
        self._report(index)
