"""Lends each replica to one thread at a time, in the order of asking."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from anyreel.errors import CancelledError, SettingsError

T = TypeVar("T")
_POLL_SECONDS = 0.05


class Replicas(Generic[T]):
    def __init__(self, members: Sequence[T]) -> None:
        self._count = len(members)
        self._free = list(reversed(members))  # The last to come back goes out first, as its weights are loaded.
        self._line: deque[object] = deque()
        self._holders: set[int] = set()
        self._changed = threading.Condition()
        self._preferred = threading.local()

    def prefer(self, member: T) -> None:
        """From now on this thread gets that one, whenever it is free."""
        self._preferred.member = member

    def held_here(self) -> bool:
        """Whether this thread has a replica or is in line for one, and so would wait for itself."""
        return threading.get_ident() in self._holders

    @contextmanager
    def one(self, cancelled: Callable[[], bool]) -> Iterator[T]:
        with self._lent(1, cancelled) as (member,):
            yield member

    @contextmanager
    def every(self, cancelled: Callable[[], bool] = lambda: False) -> Iterator[None]:
        with self._lent(self._count, cancelled):
            yield

    @contextmanager
    def _lent(self, count: int, cancelled: Callable[[], bool]) -> Iterator[list[T]]:
        if self.held_here():
            raise SettingsError("A Generator cannot be used from its own on_progress. Use it once the run has ended.")
        ticket, taken = object(), []
        try:
            with self._changed:
                self._holders.add(threading.get_ident())
                self._line.append(ticket)
                while self._line[0] is not ticket or len(self._free) < count:
                    if cancelled():
                        raise CancelledError("Cancelled while waiting for its turn.")
                    self._changed.wait(_POLL_SECONDS)
                self._free.sort(key=lambda member: member is getattr(self._preferred, "member", None))
                taken, self._free[-count:] = self._free[-count:], []
                self._line.popleft()
                self._changed.notify_all()
            yield taken
        finally:
            with self._changed:
                if ticket in self._line:
                    self._line.remove(ticket)
                self._holders.discard(threading.get_ident())
                self._free += taken
                self._changed.notify_all()
