"""The supervisor's end of one worker. Threads do the waiting, so that a stopped worker blocks nobody."""

import logging
import pickle
import queue
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from anyreel.workers.messages import Log, Pulse

_SECONDS_TO_END = 5


class Channel(Protocol):
    """A started worker: all that differs between local processes and Ray."""

    name: str

    def send(self, data: bytes) -> None:
        """Raises OSError once the worker is gone."""

    def receive(self) -> bytes:
        """Raises EOFError once the worker is gone, with what happened to it, such as "was killed by SIGKILL"."""

    def is_held(self) -> bool:
        """Whether a debugger has stopped the whole process."""

    def kill(self) -> None: ...

    def close(self) -> None:
        """Free what is left, after `kill` and once nothing sends or receives."""


@dataclass(frozen=True)
class Gone:
    cause: str


class Link:
    def __init__(self, channel: Channel, inbox: "queue.SimpleQueue[tuple[Link, object]]") -> None:
        self.channel, self.name = channel, channel.name
        self.pid: int | None = None
        self.gone = False
        # The supervisor adds the time that it spends waiting, and news from the worker sets these back.
        self.silent_seconds = self.idle_seconds = 0.0
        self._inbox = inbox
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=work, name=f"anyreel {self.name}", daemon=True)
            for work in (self._read, self._write)
        ]
        for thread in self._threads:
            thread.start()

    def __str__(self) -> str:
        return self.name if self.pid is None else f"{self.name} (pid {self.pid})"

    def send(self, message: object) -> None:
        self._outbox.put(pickle.dumps(message))

    def kill(self) -> None:
        self.gone = True
        self._outbox.put(None)
        self.channel.kill()

    def close(self) -> None:
        # The garbage collector may call from one of these very threads.
        others = [thread for thread in self._threads if thread is not threading.current_thread()]
        for thread in others:
            thread.join(_SECONDS_TO_END)
        if not any(thread.is_alive() for thread in self._threads):
            self.channel.close()

    def _write(self) -> None:
        with suppress(OSError):  # The reader reports the loss.
            while (data := self._outbox.get()) is not None:
                self.channel.send(data)

    def _read(self) -> None:
        try:
            while True:
                self._take(pickle.loads(self.channel.receive()))
        except EOFError as error:
            self.gone = True
            self._inbox.put((self, Gone(str(error))))

    def _take(self, message: object) -> None:
        self.silent_seconds = 0.0
        if not isinstance(message, Pulse) or message.active:
            self.idle_seconds = 0.0
        if isinstance(message, Pulse):
            self.pid = message.pid
        elif isinstance(message, Log):
            record = logging.makeLogRecord(message.fields)
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)
        else:
            self._inbox.put((self, message))
