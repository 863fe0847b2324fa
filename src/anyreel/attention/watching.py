"""Lets the tuner look at a model's dense self-attention as it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

from anyreel.attention.context import AttentionContext


class Seen(NamedTuple):
    """The arguments of a dense call that a sparse method could have taken."""

    q: Tensor
    k: Tensor
    v: Tensor
    grid: Sequence[int]
    scale: float | None
    key_bias: Tensor | None
    context: AttentionContext


WATCHER: ContextVar[Callable[[Seen], None] | None] = ContextVar("anyreel_attention_watcher", default=None)


@contextmanager
def watching(watcher: Callable[[Seen], None]) -> Iterator[None]:
    """Show `watcher` each dense call of this thread or task that comes with a grid and a context."""
    token = WATCHER.set(watcher)
    try:
        yield
    finally:
        WATCHER.reset(token)
