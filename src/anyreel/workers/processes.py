"""Workers as children of this process.

They start from a fresh interpreter that never imports `__main__`, so scripts need no guard and notebooks work. Each
inherits one end of a pipe. Nothing listens, and when the parent dies the pipe closes, on any system.
"""

import faulthandler
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import connection
from typing import NoReturn

import psutil

from anyreel import env
from anyreel.errors import WorkerError
from anyreel.workers.worker import Worker

# A terminal or a service manager sends these to the whole process group. The parent decides what they mean.
_PARENTS_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from anyreel.workers.processes import main; main(*sys.argv[1:])"
)


class LocalProcess:
    def __init__(self, name: str, variables: Mapping[str, str]) -> None:
        self.name = name
        self._pipe, theirs = multiprocessing.Pipe()
        paths = json.dumps([os.fspath(path) for path in sys.path])
        command = [sys.executable, "-P", "-c", _START, name, str(theirs.fileno()), str(os.getpid()), paths]
        try:
            with theirs:
                self._process = _spawn(command, env.for_child(variables), theirs.fileno())
        except OSError as error:
            raise WorkerError(f"Worker {name} cannot be started: {error}.") from error

    def send(self, data: bytes) -> None:
        self._pipe.send_bytes(data)

    def receive(self) -> bytes:
        with suppress(EOFError, OSError):
            return self._pipe.recv_bytes()
        try:
            # A process closes its files before it has given back its memory.
            raise EOFError(_ending(self._process.wait(5)))
        except subprocess.TimeoutExpired:
            raise EOFError("closed its pipe") from None

    def is_held(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_TRACING_STOP
        return False

    def kill(self) -> None:
        if self._process.poll() is not None:
            return
        helpers = []  # Such as the compilers of torch.compile.
        with suppress(psutil.Error):
            helpers = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for helper in helpers:
            with suppress(psutil.Error):
                helper.kill()

    def close(self) -> None:
        self._pipe.close()


def _spawn(command: list[str], variables: Mapping[str, str], handle: int) -> "subprocess.Popen[bytes]":
    # Standard input is inherited, for a debugger.
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        return subprocess.Popen(command, env=variables, startupinfo=inherited)
    with _signals_held_back():
        return subprocess.Popen(command, env=variables, pass_fds=[handle])


@contextmanager
def _signals_held_back() -> Iterator[None]:
    """A child inherits the mask, which covers the time until it can ignore them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENTS_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}" + (", which often means that memory ran out" if name == "SIGKILL" else "")


def main(name: str, handle: str, parent_id: str) -> NoReturn:
    for number in _PARENTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "win32":
        pipe = connection.PipeConnection(int(handle))
        os.set_handle_inheritable(int(handle), False)
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PARENTS_SIGNALS)
        pipe = connection.Connection(int(handle))
        os.set_inheritable(int(handle), False)
    if sys.stderr is not None:
        faulthandler.enable()
        os.dup2(2, 1)  # Standard output is for results.
        sys.stdout = sys.stderr

    def parent_lives() -> bool:
        """The pipe stays open if the parent has forked, as a data loader does. Windows has no fork."""
        return sys.platform == "win32" or os.getppid() == int(parent_id)

    Worker(name, pipe.send_bytes, pipe.recv_bytes).serve(parent_lives)
