"""Reuses the memory of a CPU's large activations from block to block, as an accelerator's caching allocator does.

glibc gives large blocks back to the system at once, and faulting in new pages takes ten times as long as filling them.
"""

import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

_SMALLEST_BYTES = 32 << 20  # Below this, glibc reuses memory itself.
_MOST_WASTE = 1.25  # One buffer serves a picture's tokens, with or without the text's.


class Pool:
    """A buffer is idle once every tensor on it has died. Idle ones are freed before a new one is made."""

    def __init__(self) -> None:
        self._buffers: list[tuple[Tensor, weakref.ref[object]]] = []

    def clear(self) -> None:
        """Frees the idle buffers. The others go with their last tensor."""
        self._buffers.clear()

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Inside, and on this thread, `borrow` takes from here."""
        before, _current.pool = _current.pool, self
        try:
            yield
        finally:
            _current.pool = before

    def free_idle(self) -> None:
        self._buffers = [(buffer, lease) for buffer, lease in self._buffers if lease() is not None]

    def lend(self, size: int) -> Tensor:
        idle = {index: len(buffer) for index, (buffer, lease) in enumerate(self._buffers) if lease() is None}
        if fitting := [index for index, length in idle.items() if size <= length <= size * _MOST_WASTE]:
            buffer, _ = self._buffers.pop(fitting[0])
        else:
            self.free_idle()
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        lease = buffer.numpy()[:size]  # It lives as long as the storage that is made of it, with all its views.
        self._buffers.append((buffer, weakref.ref(lease)))
        return torch.from_numpy(lease)


class _Current(threading.local):
    pool: Pool | None = None


_current = _Current()


def _pool_for(like: Tensor, shape: Sequence[int]) -> Pool | None:
    if torch.compiler.is_compiling() or _current.pool is None or torch.is_grad_enabled():
        return None
    is_large = math.prod(shape) * like.element_size() >= _SMALLEST_BYTES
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
