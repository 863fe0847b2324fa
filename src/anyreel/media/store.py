"""Keep a run's frames as they are decoded, and write them to its files meanwhile."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from anyreel.errors import OutputError
from anyreel.media.frames import FrameFile, Pixels
from anyreel.media.output import OutputPlan, OutputWriter
from anyreel.settings import DEFAULT_FPS


class FrameStore:
    """Call `begin`, `put` for each frame, then `frames` and `save`. Files not saved by `close` never appear."""

    def __init__(
        self, target: OutputPlan | None = None, *, fps: float = DEFAULT_FPS, metadata: Mapping[str, Any] | None = None
    ) -> None:
        self._target, self._fps, self._metadata = target, fps, metadata or {}
        self._file: FrameFile | None = None
        self._writer: OutputWriter | None = None
        self._failure: OutputError | None = None
        self._drafts = ExitStack()
        self._count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin(self, shape: Sequence[int]) -> None:
        """Make room for uint8 [outputs, frames, height, width, 3], dropping the frames of an earlier attempt."""
        self.close()
        self._file, self._count, self._failure = FrameFile(shape), 0, None

    def put(self, output: int, index: int, pixels: Pixels) -> None:
        """Take the next frame, by output and then by index. A failure to write the files waits for `save`."""
        file = self._begun()
        if (output, index) != divmod(self._count, file.shape[1]) or output >= file.shape[0]:
            raise ValueError(f"Frame {index} of output {output} is out of turn after {self._count} of {file.shape}.")
        if pixels.dtype != np.uint8 or pixels.shape != file.shape[2:]:
            raise ValueError(f"Expected a frame of uint8 {file.shape[2:]}, got {pixels.dtype} {pixels.shape}.")
        file.write(output, index, pixels)
        self._count += 1
        if self._target is None or self._failure is not None:
            return
        try:
            self._encode(self._target, output, index, pixels)
        except OutputError as error:
            self._failure = error
            self._drafts.close()

    def frames(self) -> Pixels:
        """Every frame, lossless, whatever became of the files. The array outlives the store."""
        return self._whole().array()

    def save(self) -> list[Path]:
        """Complete the files and give them their names, or raise the `OutputError` that stopped them."""
        self._whole()
        if self._failure is not None:
            raise self._failure
        with self._drafts:
            return [] if self._writer is None else self._writer.commit()

    def close(self) -> None:
        self._drafts.close()
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
        self._file = self._writer = None

    def _encode(self, target: OutputPlan, output: int, index: int, pixels: Pixels) -> None:
        file = self._begun()
        outputs, length = file.shape[:2]
        if self._writer is None:
            self._writer = OutputWriter(target, self._fps, self._metadata, self._drafts)
        last = index == length - 1
        if not target.grid:
            self._writer.add(output, pixels, last=last)
        elif output == outputs - 1:
            self._writer.append(np.stack([file.read(cell, index) for cell in range(outputs)])[:, None], last=last)

    def _begun(self) -> FrameFile:
        if self._file is None:
            raise ValueError("No frames have begun.")
        return self._file

    def _whole(self) -> FrameFile:
        file = self._begun()
        if self._count != (expected := math.prod(file.shape[:2])):
            raise ValueError(f"Only {self._count} of {expected} frames have arrived.")
        return file
