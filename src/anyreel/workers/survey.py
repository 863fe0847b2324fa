"""From what supervised workers find on their machines to the hardware that a plan is made for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from anyreel.engine.hardware import Hardware, RankHardware
from anyreel.platforms import Device

# NCCL and its like take buffers outside torch's allocator, as ranks first exchange. An allowance, not a measurement.
COLLECTIVE_BYTES = 10**9


def to_plan_for(replicas: Sequence[Hardware]) -> Hardware:
    """The replica with the least memory, since any of them may get a request."""
    ranks = min(replicas, key=lambda hardware: hardware.available).ranks
    if len(ranks) > 1:
        ranks = tuple(
            rank if rank.platform == "cpu" else replace(rank, available=max(0, rank.available - COLLECTIVE_BYTES))
            for rank in ranks
        )
    return Hardware(ranks, in_workers=True)


def on_cluster(found: Sequence[Sequence[RankHardware]], own: Device) -> list[Hardware]:
    """`found` has each replica's ranks, each measured as if it had its machine to itself. `own` is this machine's."""
    neighbours = Counter(rank.host for ranks in found for rank in ranks)
    # Ray shows a rank no device but its own, and so no links. Machines with the same devices are taken to be alike.
    here = [device.index for device in own.platform.devices()]
    is_linked = len(here) > 1 and own.platform.fully_linked(here)

    def share(rank: RankHardware) -> RankHardware:
        linked = frozenset([rank.device]) if is_linked and rank.name == own.name else rank.linked
        return replace(rank.shared_by(neighbours[rank.host]), threads=rank.threads, linked=linked)

    return [Hardware(tuple(map(share, ranks))) for ranks in found]
