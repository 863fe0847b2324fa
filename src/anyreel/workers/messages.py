"""What a supervisor and its workers say to each other. Both ends run one version of anyreel."""

import io
import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle

from anyreel.errors import AnyreelError, GenerationError


@dataclass(frozen=True)
class Task:
    """To a worker: call the packed function with the `Worker`."""

    function: bytes
    log_level: int


@dataclass(frozen=True)
class Cancel:
    """To a worker: stop the task at the next place where that is safe."""


@dataclass(frozen=True)
class Resume:
    """To a worker: its `Event` has been dealt with."""


@dataclass(frozen=True)
class Pulse:
    """From a worker, every second, whatever its task is doing."""

    pid: int
    active: bool  # It has computed since the last pulse, or is waiting for a good reason.


@dataclass(frozen=True)
class Log:
    fields: dict[str, Any]  # Those of a `logging.LogRecord`.


@dataclass(frozen=True)
class Event:
    """From a worker, which then waits for `Resume`. So it can never run far ahead of a slow caller."""

    value: bytes


@dataclass(frozen=True)
class Done:
    value: bytes


@dataclass(frozen=True)
class Failed:
    error: bytes | None
    summary: str
    traceback: str
    deliberate: bool  # It is one of our own errors, so the worker is in a known state.

    @classmethod
    def of(cls, error: BaseException) -> Self:
        packed = None
        # A worker's SystemExit or KeyboardInterrupt must not end its caller.
        if isinstance(error, Exception):
            with suppress(Exception):
                packed = pack(error)
        # A GenerationError may only put another's into words, such as a fault that leaves a GPU unusable.
        deliberate = isinstance(error, AnyreelError) or (isinstance(error, GenerationError) and not error.__cause__)
        return cls(packed, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)), deliberate)

    def rebuild(self, worker: str) -> Exception:
        """The same exception where it survives pickling, with the worker's traceback as its cause."""
        error: Exception = GenerationError(self.summary)
        if self.error is not None:
            with suppress(Exception):
                error = unpack(self.error)
        error.__cause__ = WorkerTraceback(f"in {worker}\n{self.traceback.rstrip()}")
        return error


class WorkerTraceback(Exception):
    """Carries the text of a traceback from another process."""


def pack(value: object, local: type | None = None) -> bytes:
    """Pickle, with functions of a script or a notebook by value. Instances of `local` stay behind."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> str | None:
            return "local" if local is not None and isinstance(item, local) else None

    buffer = io.BytesIO()
    Pickler(buffer, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def unpack(data: bytes, local: object = None) -> Any:
    """The inverse of `pack`, with `local` in the place of whatever stayed behind."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: object) -> object:
            return local

    return Unpickler(io.BytesIO(data)).load()
