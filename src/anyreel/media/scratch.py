"""Temporary files for what should not take up memory."""

import io
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

import psutil

from anyreel.errors import OutputError

logger = logging.getLogger(__name__)

IN_MEMORY_BYTES = 32 * 2**20


def scratch_file(size: int, contents: str) -> IO[bytes]:
    """Room for `size` bytes: a file without a name on a real disk, or a `BytesIO` if they are few or no disk will do.

    `contents` names them for messages, as in "The frames".
    """
    if size <= IN_MEMORY_BYTES:
        return io.BytesIO()
    refusals = []
    for folder in _scratch_folders():
        try:
            if _is_in_memory(folder):
                refusals.append(f"{folder} is held in memory")
            elif (free := shutil.disk_usage(folder).free) < size:
                refusals.append(f"{folder} has {free / 1e9:.1f} GB free")
            else:
                return _reserve(folder, size)
        except OSError as error:
            refusals.append(f"{folder}: {error.strerror}")
    problem = f"{contents} need {size / 1e9:.1f} GB and no disk has room ({'; '.join(refusals)})"
    # The other half is for the model that is about to fill it.
    if size > psutil.virtual_memory().available // 2:
        raise OutputError(f"{problem}. Set TMPDIR to a folder on a larger disk, or ask for fewer frames.")
    logger.warning("%s, so they stay in memory. Set TMPDIR to a folder on a larger disk.", problem)
    return io.BytesIO()


def _scratch_folders() -> list[Path]:
    # Many systems keep /tmp in memory, and /var/tmp on disk for this very purpose.
    folders = [Path(tempfile.gettempdir()), Path("/var/tmp")]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def _is_in_memory(folder: Path) -> bool:
    real = folder.resolve()
    # Of two mounts at one place the later one counts, which is the one a dict keeps.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[place] for place in (real, *real.parents) if place in kinds), None) in ("tmpfs", "ramfs")


def _reserve(folder: Path, size: int) -> IO[bytes]:
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        if sys.platform == "linux":
            # So that a disk that fills later takes nothing away. Writing to a sparse mapping would then be SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
    except OSError:
        file.close()
        raise
    return file
