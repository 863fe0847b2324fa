"""One video on many ranks. Names load on first use, so planning needs no torch."""

from typing import TYPE_CHECKING

from anyreel.lazy import lazy_names

if TYPE_CHECKING:
    from anyreel.parallel.attention import attend
    from anyreel.parallel.cost import Topology, Workload
    from anyreel.parallel.layout import Layout, share_of
    from anyreel.parallel.planning import LayoutPlan, plan_layout
    from anyreel.parallel.points import SplitPoints, split_tokens
    from anyreel.parallel.split import Split
    from anyreel.parallel.team import Team
    from anyreel.parallel.together import agree, run_branches, working_together
    from anyreel.parallel.weights import ShardedSource

__all__ = [
    "Layout",
    "LayoutPlan",
    "ShardedSource",
    "Split",
    "SplitPoints",
    "Team",
    "Topology",
    "Workload",
    "agree",
    "attend",
    "plan_layout",
    "run_branches",
    "share_of",
    "split_tokens",
    "working_together",
]

_HOMES = {
    "Layout": "layout",
    "LayoutPlan": "planning",
    "ShardedSource": "weights",
    "Split": "split",
    "SplitPoints": "points",
    "Team": "team",
    "Topology": "cost",
    "Workload": "cost",
    "agree": "together",
    "attend": "attention",
    "plan_layout": "planning",
    "run_branches": "together",
    "share_of": "layout",
    "split_tokens": "points",
    "working_together": "together",
}

__getattr__ = lazy_names(__name__, _HOMES)
