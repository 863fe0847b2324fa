"""Whose threads the compiled kernels run on.

Torch's OpenMP workers spin for a while after each operation, so threads of our own would compete with them for cores.
Where possible the kernels run on those very workers instead.
"""

import ctypes
import os
from functools import cache
from pathlib import Path

import torch

_IMPORTED_BY = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def openmp_entry() -> int | None:
    """The address of `GOMP_parallel` in torch's OpenMP runtime, or None where the kernels must start threads."""
    return _find_entry(os.getpid())


@cache
def _find_entry(pid: int) -> int | None:
    if pid != _IMPORTED_BY or _was_forked():  # libgomp would wait for ever on workers that stayed in the parent
        return None
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        try:  # The lookup covers the library's dependencies. LLVM's and Intel's runtimes have this entry too.
            return ctypes.cast(ctypes.CDLL(str(path)).GOMP_parallel, ctypes.c_void_p).value
        except (OSError, AttributeError):
            continue
    return None


def _was_forked() -> bool:
    """Sees a fork that came before this module's import."""
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(after_name[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False
