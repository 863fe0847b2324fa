"""The time that a tuning may take."""

import math
import time


class Budget:
    """Also a `cancel` event for the Generator, which is set when the time is up."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()

    def spent(self) -> float:
        return time.monotonic() - self._started

    def left(self) -> float:
        return self.seconds - self.spent()

    def is_set(self) -> bool:
        return self.left() <= 0


def duration(seconds: float) -> str:
    """As `--time-budget` takes it, rounded up."""
    if seconds < 10:
        return f"{math.ceil(seconds * 1000) / 1000:.3g}s"
    if seconds < 120:
        return f"{math.ceil(seconds)}s"
    return f"{math.ceil(seconds / 60)}m" if seconds < 7200 else f"{math.ceil(seconds / 360) / 10:g}h"
