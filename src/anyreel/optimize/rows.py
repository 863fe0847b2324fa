"""Runs token-wise work a few tokens at a time, so that its temporaries stay small and, on a CPU, in cache."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from anyreel.kernels import pool
from anyreel.kernels.meta import counts_as_cpu
from anyreel.kernels.rowwise import runs_in_triton

# Enough rows for a matrix product to reach full speed. With 1,024, a wide feed-forward makes tensors of over 32 MB,
# for each of which glibc asks the system for fresh pages.
_CPU_ROWS = 768
# In float32, a model of this width passes that size unless it takes half as many.
_WIDE = 3072
# An accelerator pays for each launch and a compiler for each repeat. This bounds the float32 copies of torch's steps.
_OTHER_ROWS = 16384
# When memory is short. Products of this many rows are still near full speed.
_FEWER_CPU_ROWS, _FEWER_OTHER_ROWS = 256, 2048


class _Setting(threading.local):  # A context variable would break a compiled graph.
    chunked = False


_setting = _Setting()


@contextmanager
def chunked_activations(enabled: bool) -> Iterator[None]:
    """Inside, and on this thread, `chunked` takes fewer tokens at a time."""
    before, _setting.chunked = _setting.chunked, enabled
    try:
        yield
    finally:
        _setting.chunked = before


def is_memory_short() -> bool:
    return _setting.chunked


def row_limit(*, eager_cpu: bool, fewer: bool) -> int:
    """The most tokens that `chunked` takes at a time, where it cuts them at all."""
    if fewer:
        return _FEWER_CPU_ROWS if eager_cpu else _FEWER_OTHER_ROWS
    return _CPU_ROWS if eager_cpu else _OTHER_ROWS


def chunked(function: Callable[..., tuple[Tensor, ...]], *inputs: Any, inplace: bool = False) -> tuple[Tensor, ...]:
    """`function(*inputs)` for a function that treats each token alone. Tokens are on axis 1, where 1 broadcasts.

    A later input may be None, or a modulation's pair.
    If the first input is `inplace`, the first output may take its memory: a CPU is slow to fault in fresh pages.
    """
    tokens = inputs[0].shape[1]
    eager_cpu = counts_as_cpu(inputs[0]) and not torch.compiler.is_compiling()
    limit = row_limit(eager_cpu=eager_cpu, fewer=_setting.chunked)
    if eager_cpu and not _setting.chunked and inputs[0].dtype == torch.float32 and inputs[0].shape[-1] >= _WIDE:
        limit //= 2
    # Triton's steps make no temporaries, so chunks would only add launches and copies.
    if tokens <= limit or (not _setting.chunked and runs_in_triton(inputs[0])):
        return function(*inputs)
    size = -(-tokens // -(-tokens // limit))  # Equal chunks leave no sliver at the end.
    outputs: tuple[Tensor, ...] = ()
    for start in range(0, tokens, size):
        rows = slice(start, start + size)
        parts = function(*(_rows_of(x, rows) for x in inputs))
        if not outputs:
            reused = inputs[:1] if inplace and _can_hold(inputs[0], parts[0]) else ()
            fresh = (pool.empty(part, part.shape[0], tokens, *part.shape[2:]) for part in parts[len(reused) :])
            outputs = (*reused, *fresh)
        for output, part in zip(outputs, parts, strict=True):
            output[:, rows] = part
        del parts, part
    return outputs


def _rows_of(x: Any, rows: slice) -> Any:
    if isinstance(x, tuple):
        return _rows_of(x[0], rows), x[1]
    return x if x is None or x.shape[1] == 1 else x[:, rows]


def _can_hold(whole: Tensor, part: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return whole.dtype == part.dtype and whole[:, 0].shape == part[:, 0].shape and whole.is_contiguous()
