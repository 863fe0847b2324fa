"""Tells code that runs on meta tensors which device they stand for, since each takes other kernels and chunks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

#: "triton" is an accelerator that runs our Triton kernels, and "torch" one that has only torch's operations.
Target = Literal["cpu", "triton", "torch"]


class _Meta(threading.local):
    target: Target = "torch"


_meta = _Meta()


@contextmanager
def standing_for(target: Target) -> Iterator[None]:
    before, _meta.target = _meta.target, target
    try:
        yield
    finally:
        _meta.target = before


def stands_for(x: Tensor, target: Target) -> bool:
    return x.is_meta and _meta.target == target


def counts_as_cpu(x: Tensor) -> bool:
    """Whether `x` is on the CPU, or stands for a tensor that is. Only `x.is_cpu` says that it has memory to read."""
    return x.is_cpu or stands_for(x, "cpu")


def is_traced() -> bool:
    """Whether a compiler, a tracer or forward-mode autograd needs to see every operation."""
    return torch.compiler.is_compiling() or torch._C._is_tracing() or forward_ad._current_level >= 0
