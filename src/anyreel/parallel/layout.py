"""How the ranks of a team divide one video."""

from dataclasses import asdict, dataclass, replace
from typing import Any

# Ulysses sends a rank's heads in up to this many waves, and attends to one while the others travel.
WAVES = 3


@dataclass(frozen=True)
class Layout:
    """Ranks count through `ulysses` first, then `ring`, then `guidance`: neighbours exchange the most."""

    ulysses: int = 1  # ranks that split the tokens, and trade them for heads around attention
    ring: int = 1  # such groups, which pass keys and values around
    guidance: int = 1  # groups of those, each on a guidance branch of its own
    shard: bool = False  # each rank stores its share of every block's weights

    @property
    def sequence(self) -> int:
        """The ranks that share the tokens of one pass."""
        return self.ulysses * self.ring

    @property
    def size(self) -> int:
        return self.sequence * self.guidance

    def for_one_branch(self) -> "Layout":
        """The layout of a pass that has no other to run beside it, and so takes all ranks."""
        return replace(self, ulysses=self.ulysses * self.guidance, guidance=1)

    def passes(self, branches: int) -> int:
        """How many passes each rank takes part in, in a step with this many guidance branches."""
        return sum(divmod(branches, self.guidance))

    def describe(self) -> dict[str, Any]:
        return asdict(self)


def share_of(count: int, parts: int, index: int) -> range:
    """Part `index` of range(count). Parts differ by at most one, the longer come first, and some may be empty."""
    each, extra = divmod(count, parts)
    start = index * each + min(index, extra)
    return range(start, start + each + (index < extra))
