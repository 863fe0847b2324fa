"""Reuses the memory of a CPU's large activations from block to block, as an accelerator's caching allocator does.

glibc gives large blocks back to the system at once, and faulting in new pages takes several times as long as filling
them. The pool has a buffer only for what was alive at once, but code that allocates without it adds to that.
"""

import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from anyreel.kernels.meta import is_traced

SMALLEST_BYTES = 32 << 20  # Below this, glibc reuses memory itself.
_MOST_WASTE = 1.25  # One buffer serves a picture's tokens, with or without the text's.


class Pool:
    """For one thread. A buffer is idle once every tensor on it has died. Idle ones are freed before another is made."""

    def __init__(self) -> None:
        self.buffers: list[tuple[Tensor, weakref.ref[object]]] = []

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Inside, and on this thread, `borrow` takes from here."""
        before, _current.pool = _current.pool, self
        try:
            yield
        finally:
            _current.pool = before

    def free_idle(self) -> None:
        self.buffers = [(buffer, lease) for buffer, lease in self.buffers if lease() is not None]

    def lend(self, size: int) -> Tensor:
        idle = {index: len(buffer) for index, (buffer, lease) in enumerate(self.buffers) if lease() is None}
        if fitting := [index for index, length in idle.items() if size <= length <= size * _MOST_WASTE]:
            buffer, _ = self.buffers.pop(fitting[0])
        else:
            self.free_idle()
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        lease = buffer.numpy()[:size]  # It lives as long as the storage that is made of it, with all its views.
        self.buffers.append((buffer, weakref.ref(lease)))
        return torch.from_numpy(lease)


class _Current(threading.local):
    pool: Pool | None = None


_current = _Current()


def _pool_for(like: Tensor, shape: Sequence[int]) -> Pool | None:
    if is_traced() or _current.pool is None or torch.is_grad_enabled():
        return None
    is_large = math.prod(shape) * like.element_size() >= SMALLEST_BYTES
    return _current.pool if like.is_cpu and type(like) is Tensor and is_large else None


def borrow(like: Tensor, shape: Sequence[int]) -> Tensor | None:
    """`like.new_empty(shape)` from the current pool. None, which an `out=` argument takes too, where none serves."""
    if (pool := _pool_for(like, shape)) is None:
        return None
    return pool.lend(math.prod(shape) * like.element_size()).view(like.dtype).view(*shape)


def empty(like: Tensor, *shape: int) -> Tensor:
    borrowed = borrow(like, shape)
    return like.new_empty(shape) if borrowed is None else borrowed


def make_room(like: Tensor) -> None:
    """Call before code that makes such a tensor without the pool, so that idle buffers do not add to the peak."""
    if (pool := _pool_for(like, like.shape)) is not None:
        pool.free_idle()


def clear() -> None:
    """Frees the idle buffers now, and the others with their last tensor."""
    if not is_traced() and _current.pool is not None:
        _current.pool.buffers.clear()
