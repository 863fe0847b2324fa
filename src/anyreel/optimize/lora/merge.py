"""One adapter's changes to one component, made as its tensors are read."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from anyreel.checkpoints import WeightFile
from anyreel.checkpoints.headers import StoredTensor
from anyreel.checkpoints.naming import Place
from anyreel.checkpoints.values import read_rows
from anyreel.optimize.lora.deltas import Delta

#: By the name of the tensor that they change.
Changes = Mapping[str, tuple[tuple[Delta, Place], ...]]


@dataclass(frozen=True, eq=False)
class Merge:
    """A `checkpoints.edits.Edit`. It holds no tensors: each layer's are read when that layer is."""

    file: WeightFile
    strength: float
    changes: Changes
    fingerprint: str

    @property
    def names(self) -> Collection[str]:
        return self.changes.keys()

    def fetch(self) -> None:
        self.file.fetch()

    def editor(self, name: str) -> Callable[[Tensor, int], None]:
        self.file.verify()  # a streamed block is read again at every step
        steps = [(delta.prepare(self._read, self.strength), delta, place) for delta, place in self.changes[name]]

        def edit(rows: Tensor, start: int) -> None:
            with torch.autocast("cpu", enabled=False):
                for apply, delta, place in steps:
                    if not place.swapped:
                        apply(rows, place.start + start)
                        continue
                    half = delta.shape[0] // 2
                    early = min(max(half - start, 0), len(rows))
                    for part, first in ((rows[:early], start + half), (rows[early:], start + early - half)):
                        if len(part):
                            apply(part, first)

        return edit

    def _read(self, tensor: StoredTensor, start: int, count: int) -> Tensor:
        values = read_rows(self.file.source, tensor, start, count).float()
        if not values.isfinite().all():
            raise self.file.source.damaged(self.file.path, "it holds values that are infinite or not numbers")
        return values
