"""Times the settings that change what a step costs, in such a way that noise does not make one look fast."""

import math
from collections.abc import Callable, Mapping, Sequence

from anyreel.tuning.knobs import Settings
from anyreel.tuning.search import FailedError

_GRAIN = 0.05
_ROUNDS = 3


def coarse(step_cost: float) -> float:
    """Rounded up to a twentieth and at most 1, so that a gain too small to measure counts as none."""
    return min(1.0, round(math.ceil(round(step_cost / _GRAIN, 6)) * _GRAIN, 2))


def race(options: Mapping[str, Settings], pace: Callable[[Settings], float]) -> dict[str, float | str]:
    """Each option's step cost, or why it cannot run. `pace` gives the seconds of the fastest of a few steps.

    Options take turns with the exact settings, in alternating order. Other work on the machine only ever adds time,
    so each is judged by its best, and it must also be ahead in most rounds.
    """
    outcomes: dict[str, float | str] = {}
    exact: list[float] = []
    times: dict[str, list[float]] = {name: [] for name in options}
    for turn in range(_ROUNDS):
        order: Sequence[str | None] = [None, *times] if times else []
        for name in order[:: -1 if turn % 2 else 1]:
            if name is None:
                exact.append(pace({}))
                continue
            try:
                times[name].append(pace(options[name]))
            except FailedError as error:
                outcomes[name] = str(error)
                del times[name]
        for name, own in list(times.items()) if turn else ():
            ratios = sorted(ours / theirs for ours, theirs in zip(own, exact, strict=True))
            outcomes[name] = coarse(max(min(own) / min(exact), ratios[(len(ratios) - 1) // 2]))
            if outcomes[name] == 1:
                del times[name]
    return outcomes
