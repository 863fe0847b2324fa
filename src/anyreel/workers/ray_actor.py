"""A `Worker` inside a Ray actor. Ray ends the actor when the program that made it ends, however that happens."""

import queue
import threading

from anyreel import env
from anyreel.workers.worker import Worker


class Actor:
    def __init__(self, name: str, variables: dict[str, str]) -> None:
        env.export(variables)
        self._incoming: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        worker = Worker(name, self._outgoing.put, self._incoming.get)
        threading.Thread(target=worker.serve, name="anyreel worker", daemon=True).start()

    def put(self, data: bytes) -> None:
        self._incoming.put(data)

    def take(self) -> bytes:
        return self._outgoing.get()
