"""A record of the kernels that really ran, for the run's report."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from anyreel.kernels.registry import AttentionProblem, KernelChoice


@dataclass
class _Tally:
    passed_over: dict[str, str]
    calls: int = 0
    pairs: int = 0
    dense_pairs: int = 0


class Usage:
    """Calls, grouped by method, kernel, variant, precision and dtype."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, ...], _Tally] = {}

    def add(self, method: str, problem: AttentionProblem, choice: KernelChoice, pairs: int | None) -> None:
        """Count one call. `pairs` is the number of query-key products computed; None means all."""
        group = (method, choice.name, choice.variant, problem.precision, problem.dtype)
        if (tally := self._tallies.get(group)) is None:
            tally = self._tallies[group] = _Tally({})
        dense_pairs = problem.batch * problem.heads * problem.queries * problem.keys
        tally.passed_over.update(choice.passed_over)
        tally.calls += 1
        tally.pairs += dense_pairs if pairs is None else pairs
        tally.dense_pairs += dense_pairs

    def summary(self) -> list[dict[str, Any]]:
        """JSON-able, the most work first. `keys_skipped` is the share of query-key products that were left out."""
        return [
            dict(
                zip(("method", "kernel", "variant", "precision", "dtype"), group, strict=True),
                calls=tally.calls,
                passed_over=dict(tally.passed_over),
                keys_skipped=1 - tally.pairs / tally.dense_pairs,
            )
            for group, tally in sorted(self._tallies.items(), key=lambda item: -item[1].dense_pairs)
        ]


ACTIVE: ContextVar[tuple[Usage, ...]] = ContextVar("anyreel_kernel_usage", default=())


@contextmanager
def recording() -> Iterator[Usage]:
    """Collect the attention calls of this thread or task. Recordings may nest; each sees every call inside it."""
    usage = Usage()
    token = ACTIVE.set((*ACTIVE.get(), usage))
    try:
        yield usage
    finally:
        ACTIVE.reset(token)
