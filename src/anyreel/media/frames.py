"""Room for decoded frames."""

import io
import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from anyreel.media.scratch import scratch_file

Pixels = npt.NDArray[np.uint8]


class FrameFile:
    """Frames [outputs, frames, height, width, 3], on disk if they are large.

    They are written and read as a file, since every page touched through a mapping would count as resident memory.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self._file = scratch_file(math.prod(shape), "The frames")
        self._memory = np.zeros(shape, np.uint8) if isinstance(self._file, io.BytesIO) else None

    def write(self, output: int, index: int, pixels: Pixels) -> None:
        if self._memory is None:
            self._seek(output, index)
            self._file.write(pixels.tobytes())
        else:
            self._memory[output, index] = pixels

    def read(self, output: int, index: int) -> Pixels:
        if self._memory is not None:
            return np.asarray(self._memory[output, index])
        self._seek(output, index)
        return np.frombuffer(self._file.read(math.prod(self.shape[2:])), np.uint8).reshape(self.shape[2:])

    def array(self) -> Pixels:
        """All of them. The array outlives `close`, and the file goes when the array does."""
        if self._memory is not None:
            return self._memory
        self._file.flush()
        return np.memmap(self._file, np.uint8, "r+", shape=self.shape)

    def close(self) -> None:
        self._file.close()

    def _seek(self, output: int, index: int) -> None:
        self._file.seek((output * self.shape[1] + index) * math.prod(self.shape[2:]))
