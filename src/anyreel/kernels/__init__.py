"""Kernels compute block-sparse attention and know no method. Names load on first use, so `registry` needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anyreel.kernels.diagnosis import kernel_statuses, self_test
    from anyreel.kernels.dispatch import run_kernel
    from anyreel.kernels.registry import AttentionProblem, KernelChoice
    from anyreel.kernels.selection import select_kernel
    from anyreel.kernels.tables import BlockTable
    from anyreel.kernels.usage import recording

__all__ = [
    "AttentionProblem",
    "BlockTable",
    "KernelChoice",
    "kernel_statuses",
    "recording",
    "run_kernel",
    "select_kernel",
    "self_test",
]

_HOMES = {
    "AttentionProblem": "registry",
    "BlockTable": "tables",
    "KernelChoice": "registry",
    "kernel_statuses": "diagnosis",
    "recording": "usage",
    "run_kernel": "dispatch",
    "select_kernel": "selection",
    "self_test": "diagnosis",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
