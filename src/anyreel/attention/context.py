"""Where in a run one call of `attend` stands."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class AttentionContext:
    """What a method may know besides the tensors. Without a step or layer, no step or layer is kept dense.

    Make one for each request and derive the rest with `dataclasses.replace`, which shares `state`.
    """

    step: int | None = None  # from 0
    steps: int | None = None
    layer: int | None = None  # from 0
    layers: int | None = None
    branch: Hashable = 0  # the guidance branch, or anything else that must not share state
    head_offset: int = 0  # the model's index of q's first head, where heads are split across ranks
    # (start, stop) of the tokens outside the grid, which come first or last. Further values in between cut them into
    # segments (text, audio, ...) that share no block.
    text: tuple[int, ...] = ()
    state: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)
