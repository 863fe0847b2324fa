"""Recognising an allocation failure, which only some backends report with a type of its own."""

import errno
import re

import torch

_MESSAGES = re.compile(
    r"out[ _]of[ _](device_|host_)?memory"  # Most vendors; Level Zero spells it as a constant.
    r"|can't allocate memory|not enough memory|cannot allocate memory|bad_alloc"  # The CPU allocator, mmap, C++.
    r"|_STATUS_ALLOC_FAILED"  # cuBLAS, cuDNN, hipBLAS.
    r"|invalid buffer size"  # Metal, for one buffer above its limit.
    r"|PT_DEVMEM Allocation failed",  # Gaudi.
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error, or one that it was raised from, says that device or host memory ran out."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError) and _MESSAGES.search(str(error)):
        return True
    if "RESOURCE_EXHAUSTED" in str(error):  # XLA, whose bindings also raise it as a ValueError.
        return True
    cause = error.__cause__
    return cause is not None and cause is not error and is_out_of_memory(cause)
