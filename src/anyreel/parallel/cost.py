"""What a layout costs, calculated from a model's shape and nominal rates. Nothing here is measured."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from anyreel.parallel.layout import WAVES, Layout

Link = Literal["cpu", "pcie", "nvlink"]


class Rates(NamedTuple):
    """For one rank. The planner only ranks layouts, so the ratios matter more than the values."""

    flops: float  # sustained, per second
    memory: float  # bytes per second to and from its own memory
    local: float  # bytes per second that it can send to ranks on its own host
    network: float  # and to those on others
    latency: float  # seconds for one exchange, however small
    overlaps: bool = True  # On a CPU, the cores that compute also do the sending.


RATES: dict[Link, Rates] = {
    "cpu": Rates(150e9, 10e9, 2e9, 1e9, 200e-6, overlaps=False),
    "pcie": Rates(150e12, 800e9, 20e9, 3e9, 30e-6),
    "nvlink": Rates(500e12, 2500e9, 300e9, 40e9, 30e-6),
}
# Merging one value of a ring's partial output: it is widened to float32, and then read with the sum and written.
_MERGE_BYTES = 18


@dataclass(frozen=True)
class Topology:
    hosts: tuple[str, ...]  # of each rank
    link: Link = "cpu"  # what joins the ranks of one host

    def bandwidth(self, group: int, stride: int = 1) -> float:
        """Of the slowest among the groups of `group` ranks that lie `stride` apart."""
        span = group * stride
        together = all(
            len(set(self.hosts[first + offset : first + span : stride])) == 1
            for first in range(0, len(self.hosts), span)
            for offset in range(stride)
        )
        return RATES[self.link].local if together else RATES[self.link].network


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One denoising step."""

    tokens: int  # that attend to each other, with any joint text
    heads: int
    head_dim: int
    layers: int
    branches: int = 1  # the guidance passes that can run side by side
    method: str | None = None  # the sparse attention method
    value_bytes: int = 2  # of one activation
    weight_bytes: int = 0  # of the blocks in memory, as they are stored there
    #: The weights that one token meets in one block. By default, those of a plain transformer.
    token_weights: int | None = None

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class Cost:
    """Bytes are what the busiest rank sends in one block of one pass."""

    ulysses_bytes: int
    ring_bytes: int
    weight_bytes: int
    seconds: float  # of one step
    efficiency: float  # one rank's time, over that of all these ranks together


def estimate(layout: Layout, work: Workload, topology: Topology) -> Cost:
    """Sparse attention is costed as dense, since how much it skips is not known beforehand."""
    rates, ulysses, ring = RATES[topology.link], layout.ulysses, layout.ring
    tokens, heads = _most(work.tokens, layout.sequence), _most(work.heads, ulysses)
    visiting = _most(work.tokens, ring)  # the tokens at one place in the ring
    head_bytes = work.head_dim * work.value_bytes
    # Queries, keys and values go to the other ranks' heads, and outputs go back to their tokens.
    ulysses_bytes = (3 * tokens * (work.heads - heads) + (visiting - tokens) * heads) * head_bytes
    ring_bytes = 2 * (ring - 1) * visiting * heads * head_bytes
    weight_bytes = work.weight_bytes * (layout.size - 1) // (layout.size * work.layers) if layout.shard else 0

    linear, attention = (flops / rates.flops for flops in _flops(work, tokens, visiting, heads))
    waves = min(WAVES, heads) if ulysses > 1 else 1
    trading = ulysses_bytes / topology.bandwidth(ulysses)
    passing = ring_bytes / topology.bandwidth(ring, ulysses)
    fetching = weight_bytes / topology.bandwidth(layout.size)
    merging = (ring - 1) * visiting * heads * work.head_dim * _MERGE_BYTES / rates.memory
    fixed = linear + merging + (2 * (ulysses > 1) + ring - 1) * rates.latency
    if rates.overlaps:
        # Each turn of the ring but the last hides one transfer. Waves hide all but the first arrival and last return.
        attention = attention / ring + max(attention * (ring - 1) / ring, passing)
        attention = trading / waves + max(attention, trading * (waves - 1) / waves)
        # The next block's weights arrive during this one, over the same links.
        block = max(fixed + attention, trading + passing + fetching)
    else:
        block = fixed + attention + trading + passing + fetching

    passes = _most(work.branches, layout.guidance)
    alone = sum(flops / rates.flops for flops in _flops(work, work.tokens, work.tokens, work.heads))
    efficiency = alone * work.branches / (block * (passes * layout.size))
    return Cost(ulysses_bytes, ring_bytes, weight_bytes, block * work.layers * passes, efficiency)


def _flops(work: Workload, tokens: int, queries: int, heads: int) -> tuple[int, int]:
    """Of one block: its linear layers on `tokens`, and the attention of `queries` to all keys."""
    return 2 * tokens * (work.token_weights or 12 * work.width**2), 4 * queries * work.tokens * heads * work.head_dim


def _most(count: int, parts: int) -> int:
    return -(-count // parts)
