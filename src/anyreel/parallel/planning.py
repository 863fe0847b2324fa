"""Chooses a layout, within what the `parallel` setting fixes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anyreel.errors import SettingsError, UnsupportedError, suggest
from anyreel.parallel.cost import Cost, Topology, Workload, estimate
from anyreel.parallel.layout import Layout

_DEGREES = ("ulysses", "ring", "guidance")
# A ring rounds differently and needs more of its kernel, so it must promise to be this much faster.
_RING_MARGIN = 1.02
_POOR_EFFICIENCY = 0.5


@dataclass(frozen=True)
class LayoutPlan:
    layout: Layout = field(default_factory=Layout)
    reason: str = "there is one worker"
    cost: Cost | None = None
    warnings: tuple[str, ...] = ()

    def describe(self) -> dict[str, Any]:
        described = self.layout.describe() | {"reason": self.reason}
        if (cost := self.cost) is not None:
            sent = {"ulysses": cost.ulysses_bytes, "ring": cost.ring_bytes, "weights": cost.weight_bytes}
            described["calculated"] = {"efficiency": round(cost.efficiency, 3), "bytes_per_block": sent}
        return described


def plan_layout(
    work: Workload | None,
    topology: Topology,
    options: Mapping[str, Any],
    *,
    room: int | None = None,
    ring_obstacle: str | None = None,
) -> LayoutPlan:
    """The layout with the least calculated time for the ranks of `topology`.

    Args:
        work: None for a model whose tokens cannot be split.
        options: The `parallel` setting.
        room: The bytes that the rank with the least free memory has for the blocks' weights, if that is known.
        ring_obstacle: Why the attention kernel cannot give the log-sum-exp that a ring needs, if it cannot.
    """
    workers = len(topology.hosts)
    check_options(options, workers)
    if workers == 1:
        return LayoutPlan()
    if work is None:
        raise UnsupportedError(
            f"anyreel does not know where to split this model's tokens, so {workers} workers cannot share a video. "
            f"Use workers=1; replicas={workers} runs that many prompts at once."
        )
    if work.method is not None:
        ring_obstacle = f"attention method {work.method} needs all tokens of a head on one rank"
    shard, why_shard = _sharding(options, work, workers, room)
    allowed = [replace(layout, shard=shard) for layout in _layouts(options, workers)]
    obstacles = {layout: _obstacle(layout, work, ring_obstacle) for layout in allowed}
    costs = {layout: estimate(layout, work, topology) for layout in allowed if not obstacles[layout]}
    if not costs:
        raise UnsupportedError(
            f"parallel {_spelled(options)} cannot work on {workers} workers: {obstacles[allowed[0]]}. "
            f"Leave it out, or use ulysses={workers}."
        )
    # On a tie, guidance comes first: it sends the least.
    best = min(costs, key=lambda x: (costs[x].seconds * (_RING_MARGIN if x.ring > 1 else 1), -x.guidance, x.ring))
    if len(allowed) == 1:
        reason = "set by parallel"
    else:
        reason = f"the least calculated time for {work.tokens} tokens and {work.heads} heads"
    return LayoutPlan(best, reason + why_shard, costs[best], _cautions(best, work, costs[best]))


def check_options(options: Mapping[str, Any], workers: int) -> None:
    """Refuse a `parallel` setting that no model could run on this many workers."""
    for name, value in options.items():
        if name == "shard":
            if not isinstance(value, bool):
                raise SettingsError(f"Invalid parallel shard {value!r}: it should be true or false.")
        elif name not in _DEGREES:
            raise SettingsError(f"parallel has no option {name!r}. {suggest(name, [*_DEGREES, 'shard'])}")
        elif type(value) is not int or value < 1:
            raise SettingsError(f"Invalid parallel {name} {value!r}: it should be a whole number of workers, from 1.")
    if not _layouts(options, workers):
        raise SettingsError(
            f"parallel {_spelled(options)} does not fit workers={workers}: ulysses × ring × guidance must equal "
            "workers. Change workers, or leave parallel out."
        )
    if options.get("shard") and workers == 1:
        raise SettingsError("parallel shard spreads weights over workers, but there is one. Add some, or use offload.")


def _layouts(options: Mapping[str, Any], workers: int) -> list[Layout]:
    divisors = [count for count in range(1, workers + 1) if workers % count == 0]
    layouts = (Layout(workers // (r * g), r, g) for g in divisors for r in divisors if workers % (r * g) == 0)
    return [x for x in layouts if all(options.get(name, getattr(x, name)) == getattr(x, name) for name in _DEGREES)]


def _obstacle(layout: Layout, work: Workload, ring_obstacle: str | None) -> str | None:
    if work.branches % layout.guidance:
        passes = "one pass" if work.branches == 1 else f"{work.branches} passes"
        return f"a step has {passes} to run side by side, which guidance={layout.guidance} does not divide"
    return f"it needs ring={layout.ring}, but {ring_obstacle}" if layout.ring > 1 and ring_obstacle else None


def sharded_bytes(weight_bytes: int, layers: int, workers: int) -> int:
    """What a rank holds of sharded blocks: its share, the block that runs and the one that is arriving."""
    return weight_bytes // workers + 2 * weight_bytes // layers


def _sharding(options: Mapping[str, Any], work: Workload, workers: int, room: int | None) -> tuple[bool, str]:
    if "shard" in options:
        return options["shard"], ""
    # Where even a share does not fit, the weights must wait elsewhere, and sharding would only add traffic.
    if room is not None and sharded_bytes(work.weight_bytes, work.layers, workers) <= room < work.weight_bytes:
        return True, f"; sharded, as {work.weight_bytes / 1e9:.3g} GB of weights exceed the {room / 1e9:.3g} GB free"
    return False, ""


def _cautions(layout: Layout, work: Workload, cost: Cost) -> tuple[str, ...]:
    if layout.ulysses > work.heads:
        return (
            f"The model has {work.heads} heads, so {layout.ulysses - work.heads} of every {layout.ulysses} workers "
            "are idle in attention. Fewer workers and more replicas would get more done.",
        )
    if cost.efficiency < _POOR_EFFICIENCY:
        return (
            f"With {work.tokens} tokens, {layout.size} workers are calculated to spend most of their time waiting "
            "for each other. Fewer workers and more replicas would get more done.",
        )
    return ()


def _spelled(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={options[name]}" for name in _DEGREES if name in options)
