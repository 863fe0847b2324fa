"""The prompts and seeds to measure on. The search and the check share neither."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyreel.errors import SettingsError

MOST_SEARCH, MOST_CHECK = 4, 12
# Away from the small seeds that people try first, so that their own trials are unseen ones.
FIRST_SEED = 1_000_000

_PROMPTS = (
    "A red fox trots across a frozen lake at dawn, its breath steaming",
    "Close-up of an old woman laughing in a sunlit kitchen",
    "Aerial view of waves breaking on a black sand beach",
    "A crowded night market in the rain, neon signs reflected in puddles",
    "A paper boat drifts down a gutter, seen from water level",
    "Two children fly a kite on a windy hill covered in tall grass",
    "A steam train crosses a stone viaduct in autumn",
    "Honey pours slowly over a stack of pancakes",
    "A cartoon robot waters plants on a balcony, flat colours",
    "A skateboarder jumps a flight of stairs as the camera follows",
    "Jellyfish pulse through dark blue water",
    "A potter's hands shape a bowl on a spinning wheel",
    "Snow falls on an empty village street lit by one lamp",
    "A herd of horses gallops through dust at sunset",
    "An astronaut floats past a window with the Earth behind",
    "A watercolour painting of a harbour, boats rocking gently",
)


class Case(NamedTuple):
    prompt: str | None  # None for a model that takes none
    seed: int


@dataclass(frozen=True)
class Cases:
    search: tuple[Case, ...]
    check: tuple[Case, ...]

    def first(self, search: int, check: int) -> "Cases":
        return Cases(self.search[:search], self.check[:check])


def make_cases(prompts: Sequence[str] | None, first_seed: int) -> Cases:
    """The most that a tuning uses. With too few prompts, each comes again with other seeds."""
    search: Sequence[str | None] = [None]
    check: Sequence[str | None] = [None]
    if prompts is not None:
        distinct = list(dict.fromkeys(prompts))
        if len(distinct) < 2:
            raise SettingsError(
                "Tuning needs at least two different prompts, since it checks the winner on prompts that the search "
                f"did not use. Give more; it can use {MOST_SEARCH + MOST_CHECK}."
            )
        random.Random(0).shuffle(distinct)  # A file is often sorted by subject.
        cut = max(1, min(MOST_SEARCH, len(distinct) // 3))
        search, check = distinct[:cut], distinct[cut:]
    return Cases(
        tuple(Case(search[i % len(search)], first_seed + i) for i in range(MOST_SEARCH)),
        tuple(Case(check[i % len(check)], first_seed + MOST_SEARCH + i) for i in range(MOST_CHECK)),
    )


def stock_prompts(vocabulary: Mapping[str, Sequence[str]]) -> Sequence[str]:
    """Varied scenes; for a model that knows few words, one word of each kind that it lists."""
    kinds = [words for kind, words in vocabulary.items() if kind != "other" and words]
    if not kinds:
        return _PROMPTS
    chooser = random.Random(0)
    drawn = (" ".join(chooser.choice(words) for words in kinds) for _ in range(4 * len(_PROMPTS)))
    return list(dict.fromkeys(drawn))[: len(_PROMPTS)]
