"""One progress bar over the loading of several components."""

from collections.abc import Callable
from itertools import accumulate

from anyreel.checkpoints import Checkpoint, Component
from anyreel.families.base import Monitor


class LoadProgress:
    def __init__(self, checkpoint: Checkpoint, order: list[str], monitor: Monitor) -> None:
        *starts, self._total = accumulate((checkpoint.components[name].stored_bytes for name in order), initial=0)
        self._starts = dict(zip(order, starts, strict=True))
        self._monitor = monitor
        monitor.advance("load", 0, self._total)

    def of(self, component: Component) -> Callable[[int, int], None]:
        """The callback for one component's bytes."""
        start, size = self._starts[component.name], component.stored_bytes
        return lambda done, total: self._monitor.advance("load", start + size * done // max(total, 1), self._total)
