"""Where supervised workers are started."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from anyreel.workers.link import Channel


@dataclass(frozen=True)
class Seat:
    """What one rank is given."""

    device: str
    threads: int
    node: str | None = None  # A cluster's address for its machine.
    spread: bool = False  # Whether the ranks are on several machines.


class Site(Protocol):
    def launch(self, replica: int, names: Sequence[str], check: Callable[[], object]) -> list[tuple[Channel, Seat]]:
        """Start a worker for each name, without waiting for it. `check` raises once they are no longer wanted."""

    def close(self) -> None:
        """Give up whatever is held for all replicas together. The next `launch` takes it again."""


def thread_variables(threads: int) -> dict[str, str]:
    """Libraries size their thread pools when they load."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
