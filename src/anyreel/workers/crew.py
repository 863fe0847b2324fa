"""Supervises the workers of one video. They stand or fall together: after a fault, all are stopped."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from anyreel import env
from anyreel.errors import CancelledError, SettingsError, WorkerError
from anyreel.workers.link import Channel, Gone, Link
from anyreel.workers.messages import Cancel, Done, Event, Failed, Resume, Task, pack, unpack
from anyreel.workers.worker import PULSE_SECONDS, Worker

_TICK_SECONDS = 0.05
_DEFAULT_TIMEOUT = 60.0
# Idleness is weaker evidence than silence: a device may compute while its host sleeps.
_IDLE_TIMEOUTS = 10
# When a worker dies, the others fail in their collectives. Its death may be the later news, and is the cause.
_SECONDS_FOR_THE_CAUSE = 3.0


def worker_timeout() -> float:
    """How many seconds a worker may stay silent."""
    text = env.read("ANYREEL_WORKER_TIMEOUT")
    try:
        seconds = _DEFAULT_TIMEOUT if text is None else float(text)
    except ValueError:
        seconds = math.nan
    if not (seconds == 0 or seconds >= 2 * PULSE_SECONDS):
        raise SettingsError(f"ANYREEL_WORKER_TIMEOUT={text} is invalid. Give 2 seconds or more, or 0 for no limit.")
    return seconds or math.inf


class Crew:
    """One thread at a time may `perform`; any thread may `stop`."""

    def __init__(self, channels: Sequence[Channel], timeout: float) -> None:
        self._inbox: queue.SimpleQueue[tuple[Link, object]] = queue.SimpleQueue()
        self._links = [Link(channel, self._inbox) for channel in channels]
        self._timeout = timeout
        self._stopping = threading.RLock()
        self._stopped = False

    @property
    def is_whole(self) -> bool:
        return not any(link.gone for link in self._links)

    @property
    def pids(self) -> list[int]:
        return [link.pid for link in self._links if link.pid is not None and not link.gone]

    def perform(
        self,
        tasks: Callable[[Worker], object] | Sequence[Callable[[Worker], object]],
        on_event: Callable[[Any], object] = lambda _: None,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> list[Any]:
        """Run one task on all workers, or one on each, and return their values.

        `on_event` gets what they `tell`, in this thread. Once `cancelled()` is true, the workers are asked to stop.
        If either raises, they are killed.
        """
        packed = [pack(tasks)] * len(self._links) if callable(tasks) else [pack(task) for task in tasks]
        level = logging.getLogger("anyreel").getEffectiveLevel()
        try:
            for link, function in zip(self._links, packed, strict=True):
                link.silent_seconds = link.idle_seconds = 0.0
                link.send(Task(function, level))
            values, failures = self._follow(on_event, cancelled)
        except BaseException:
            self.stop()
            raise
        if failures:
            errors = [failure.rebuild(str(link)) for link, failure in failures.items()]
            # A rank that fails alone leaves the others inside a collective, and a surprise may have spoilt a device.
            together = len(errors) == len(self._links) and all(isinstance(error, CancelledError) for error in errors)
            if not (together or (len(self._links) == 1 and failures[self._links[0]].deliberate)):
                self.stop()
            raise errors[0]
        return [unpack(values[link]) for link in self._links]

    def stop(self) -> None:
        with self._stopping:
            if not self._stopped:
                self._stopped = True
                for link in self._links:
                    link.kill()
                for link in self._links:
                    link.close()

    def _follow(
        self, on_event: Callable[[Any], object], cancelled: Callable[[], bool]
    ) -> tuple[dict[Link, bytes], dict[Link, Failed]]:
        values: dict[Link, bytes] = {}
        failures: dict[Link, Failed] = {}
        working, asked_to_stop, deadline = set(self._links), False, math.inf
        while working and time.monotonic() < deadline:
            link, message = self._next(working)
            match message:
                case Event(value):
                    on_event(unpack(value))
                case Done(value):
                    values[link] = value
                    working.remove(link)
                case Failed():
                    failures[link] = message
                    working.remove(link)
                    deadline = min(deadline, time.monotonic() + _SECONDS_FOR_THE_CAUSE)
                case Gone(cause):
                    raise WorkerError(f"Worker {link} {cause}. The next request starts fresh workers.")
            # Before `Resume`, so that a worker sees at once what its event has set off.
            if not asked_to_stop and cancelled():
                asked_to_stop = True
                for other in working:
                    other.send(Cancel())
            if isinstance(message, Event):
                link.send(Resume())
        return values, failures

    def _next(self, working: set[Link]) -> tuple[Link, object]:
        """The next message, or None for one after a short wait."""
        try:
            news = self._inbox.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            news = self._links[0], None
        if self._stopped:
            raise CancelledError("Cancelled, because the Generator was closed.")
        if news[1] is None:
            self._count_wait(working)
        return news

    def _count_wait(self, working: set[Link]) -> None:
        # Ticks are counted and the clock is not read, so time spent suspended, as by Ctrl-Z, is held against nobody.
        fix = "The next request starts fresh workers. If it was only slow, raise ANYREEL_WORKER_TIMEOUT."
        for link in working:
            link.silent_seconds += _TICK_SECONDS
            link.idle_seconds += _TICK_SECONDS
            if link.silent_seconds > 2 * PULSE_SECONDS and link.channel.is_held():
                link.silent_seconds = link.idle_seconds = 0.0
            # Before its first pulse, Python itself is starting, perhaps from a slow disk.
            if link.silent_seconds > (self._timeout if link.pid else max(self._timeout, _DEFAULT_TIMEOUT)):
                raise WorkerError(f"Worker {link} has not answered for {link.silent_seconds:.0f} s. {fix}")
        if (idle := min(link.idle_seconds for link in working)) > _IDLE_TIMEOUTS * self._timeout:
            stuck = ", ".join(str(link) for link in self._links if link in working)
            raise WorkerError(f"No worker has done anything for {idle:.0f} s; stuck: {stuck}. {fix}")
