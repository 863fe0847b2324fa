"""Kernels compute block-sparse attention and know no method. Names load on first use, so `registry` needs no torch."""

from typing import TYPE_CHECKING

from anyreel.lazy import lazy_names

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

__getattr__ = lazy_names(__name__, _HOMES)
