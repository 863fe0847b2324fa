"""Scopes for torch's process-wide settings."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

State = TypeVar("State")


class Switch(Generic[State]):
    """A setting whose scopes may overlap across threads. The newest decides, and the last to end restores."""

    def __init__(self, read: Callable[[], State], restore: Callable[[State], None], turn: Callable[[bool], None]):
        self._read, self._restore, self._turn = read, restore, turn
        self._lock = threading.Lock()
        self._earlier: dict[object, State] = {}  # What each open scope has to put back, oldest first.

    @contextmanager
    def scope(self, enabled: bool) -> Iterator[None]:
        key = object()
        try:
            with self._lock:
                self._earlier[key] = self._read()
                self._turn(enabled)
            yield
        finally:
            with self._lock:
                if key in self._earlier:
                    self._leave(key)

    def _leave(self, key: object) -> None:
        keys = list(self._earlier)
        state = self._earlier.pop(key)
        if newer := keys[keys.index(key) + 1 :]:
            self._earlier[newer[0]] = state
        else:
            self._restore(state)
