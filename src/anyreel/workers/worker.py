"""The worker's end: runs tasks one at a time, and keeps its supervisor informed. It knows nothing of models."""

import logging
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from anyreel.workers.messages import Cancel, Done, Event, Failed, Log, Pulse, Resume, Task, pack, unpack

PULSE_SECONDS = 1.0
# Of one core. Pulses and the polling of idle libraries stay well below it.
_ACTIVE_SHARE = 0.02
_DEBUGGERS = ("bdb", "pdb", "pydevd")


class Worker:
    """What a task is called with."""

    def __init__(self, name: str, send: Callable[[bytes], None], receive: Callable[[], bytes]) -> None:
        self.name = name
        self.cancelled = threading.Event()
        self.state: Any = None  # For one task to leave to the next.
        self.patient = False  # Set while the task may rightly sit idle, as behind another process's download.
        self._send_bytes, self._receive = send, receive
        self._sending, self._telling = threading.RLock(), threading.Lock()
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._resumed = threading.Semaphore(0)

    def tell(self, value: object) -> None:
        """Hand a value to the supervisor, and wait until it has dealt with it."""
        with self._telling:
            self._send(Event(pack(value)))
            self._resumed.acquire()

    def serve(self, supervisor_lives: Callable[[], bool] = lambda: True) -> NoReturn:
        """Take over the process, until the supervisor goes."""
        _forward_logs(self.name, self._send)
        _in_background(self._listen)
        _in_background(self._beat, threading.get_ident(), supervisor_lives)
        while True:
            self._send(self._perform(self._tasks.get()))

    def _perform(self, task: Task) -> Done | Failed:
        logging.getLogger("anyreel").setLevel(task.log_level)
        try:
            return Done(pack(unpack(task.function)(self)))
        except BaseException as error:
            return Failed.of(error)

    def _send(self, message: object) -> None:
        try:
            with self._sending:
                self._send_bytes(pickle.dumps(message))
        except OSError:
            _leave()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                match pickle.loads(self._receive()):
                    case Task() as task:
                        self.cancelled.clear()
                        self._tasks.put(task)
                    case Cancel():
                        self.cancelled.set()
                    case Resume():
                        self._resumed.release()
        _leave()

    def _beat(self, task_thread: int, supervisor_lives: Callable[[], bool]) -> None:
        computed = 0.0
        while supervisor_lives():
            before, computed = computed, time.process_time()
            busy = computed - before > _ACTIVE_SHARE * PULSE_SECONDS
            self._send(Pulse(os.getpid(), busy or self.patient or _in_debugger(task_thread)))
            time.sleep(PULSE_SECONDS)
        _leave()


def _leave() -> NoReturn:
    """At once: the task may be inside a collective that will never return, and a worker holds nothing unsaved."""
    os._exit(0)


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    thread = threading.Thread(target=function, args=arguments, name=f"anyreel{function.__name__}", daemon=True)
    # At a breakpoint, debugpy and PyCharm suspend every thread that does not say this.
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    thread.start()


def _in_debugger(thread: int) -> bool:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return any(frame.f_globals.get("__name__") in _DEBUGGERS for frame, _ in frames)


def _forward_logs(name: str, send: Callable[[Log], None]) -> None:
    """Label every line, also those of libraries that print for themselves, and send the others to the supervisor."""
    make_record = logging.getLogRecordFactory()

    def labelled(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        record.msg = f"[{name}] {record.msg}"
        return record

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            try:
                plain = {key: value for key, value in vars(record).items() if isinstance(value, str | int | float)}
                send(Log(plain | {"msg": self.format(record), "exc_text": None, "stack_info": None}))
            except Exception:
                self.handleError(record)

    logging.setLogRecordFactory(labelled)
    logging.getLogger().addHandler(Forwarder())
