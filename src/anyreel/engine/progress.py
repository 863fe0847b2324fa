"""Where a run is, as its caller sees it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Progress:
    """Where a run is. `done` and `total` count bytes in download and load, steps in denoise, and frames in decode."""

    stage: str  # download, load, encode, denoise or decode
    done: float
    total: int
    elapsed_seconds: float
    remaining_seconds: float | None  # in this stage; None until there is a pace to go by
    # With `previews=True`, at the end of a step: a small, rough uint8 picture [height, width, 3].
    preview: "np.ndarray | None" = field(default=None, repr=False, compare=False)


class Event(Protocol):
    def is_set(self) -> bool: ...
