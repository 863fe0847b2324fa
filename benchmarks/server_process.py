"""`anyreel serve` in a process of its own, on a free loopback port."""

import http.client
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Self, TypeVar

import psutil

_PATIENCE_SECONDS = 600

Found = TypeVar("Found")


def wait_for(look: Callable[[], Found], what: str = "it", pause: float = 0.02) -> Found:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(pause)
    return found


class ServerProcess:
    """Its data and its log go in `folder`. It can be started again after it ends, and then has another `url`."""

    def __init__(self, folder: Path, *flags: str) -> None:
        self.data, self.log = folder / "data", folder / "server.log"
        self.command = [sys.executable, "-m", "anyreel", "serve", "--port", "0", "--data-dir", str(self.data), *flags]

    def start(self) -> Self:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE, stderr=log, text=True)
        with self.process.stdout as output:
            if not (url := output.readline().strip()):
                raise RuntimeError(f"The server did not start:\n{self.log.read_text()}")
        self.url = url
        return self

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"The server has exited:\n{self.log.read_text()}")
        with closing(http.client.HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("GET", "/ready")
            return connection.getresponse().status == 200

    def wait_until_ready(self) -> Self:
        wait_for(self.is_ready, "the warm-up", pause=0.2)
        return self

    def workers(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill_worker(self, number: int = 0) -> None:
        with suppress(psutil.NoSuchProcess):
            if workers := self.workers():
                workers[number % len(workers)].kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(_PATIENCE_SECONDS)
        finally:
            self.kill()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
