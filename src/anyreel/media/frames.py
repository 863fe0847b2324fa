"""Room for decoded frames."""

import logging
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
import psutil

from anyreel.errors import OutputError

logger = logging.getLogger(__name__)

Pixels = npt.NDArray[np.uint8]

# Five seconds of 720p fit.
IN_MEMORY_BYTES = 256 * 2**20


def allocate_frames(shape: Sequence[int]) -> Pixels:
    """A zeroed uint8 array. A large one is backed by a file without a name, which goes when the array does."""
    size = math.prod(shape)
    if size <= IN_MEMORY_BYTES:
        return np.zeros(shape, np.uint8)
    refusals = []
    for folder in _scratch_folders():
        try:
            if _is_in_memory(folder):
                refusals.append(f"{folder} is held in memory")
            elif (free := shutil.disk_usage(folder).free) < size:
                refusals.append(f"{folder} has {free / 1e9:.1f} GB free")
            else:
                return _map_file(folder, tuple(shape))
        except OSError as error:
            refusals.append(f"{folder}: {error.strerror}")
    problem = f"The frames need {size / 1e9:.1f} GB and no disk has room ({'; '.join(refusals)})"
    # The other half is for the model that is about to fill the array.
    if size > psutil.virtual_memory().available // 2:
        raise OutputError(f"{problem}. Set TMPDIR to a folder on a larger disk, or ask for fewer frames.")
    logger.warning("%s, so they stay in memory. Set TMPDIR to a folder on a larger disk.", problem)
    return np.zeros(shape, np.uint8)


def _scratch_folders() -> list[Path]:
    # Many systems keep /tmp in memory, and /var/tmp on disk for this very purpose.
    folders = [Path(tempfile.gettempdir()), Path("/var/tmp")]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def _is_in_memory(folder: Path) -> bool:
    real = folder.resolve()
    # Of two mounts at one place the later one counts, which is the one a dict keeps.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[place] for place in (real, *real.parents) if place in kinds), None) in ("tmpfs", "ramfs")


def _map_file(folder: Path, shape: tuple[int, ...]) -> Pixels:
    with tempfile.TemporaryFile(dir=folder) as file:
        if sys.platform == "linux":
            # Writing to a sparse mapping once the disk has filled would kill the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, math.prod(shape))
        return np.memmap(file, np.uint8, "w+", shape=shape)
