"""Predicts a run's memory and time, chooses the fastest placement that fits, and holds the run to its limit."""

from anyreel.engine.memory.limit import holding_to
from anyreel.engine.memory.planner import MemoryPlan, plan_memory, room_for_blocks
from anyreel.engine.memory.speed import measuring_afresh

__all__ = ["MemoryPlan", "holding_to", "measuring_afresh", "plan_memory", "room_for_blocks"]
