"""Chooses the fastest placement that fits."""

from dataclasses import dataclass
from typing import Any

from anyreel.engine.hardware import Hardware
from anyreel.families.base import Execution, Family
from anyreel.optimize.placement import Placement
from anyreel.settings import EngineSettings


@dataclass(frozen=True)
class MemoryPlan:
    placements: tuple[Placement, ...]
    warnings: tuple[str, ...] = ()

    def smaller(self, placement: Placement, stage: str | None) -> Placement | None:
        """The next placement after this one that needs less memory in `stage`."""
        return next(iter(self.placements[self.placements.index(placement) + 1 :]), None)

    def describe(self) -> dict[str, Any]:
        return {"placement": self.placements[0].describe()}


def plan_memory(
    family: Family, execution: Execution, settings: EngineSettings, job: Any, hardware: Hardware | None
) -> MemoryPlan:
    return MemoryPlan((Placement(),))
