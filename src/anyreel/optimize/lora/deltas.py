"""The kinds of change that an adapter makes to a tensor. Each is worked out a few rows at a time, in float32."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from anyreel.checkpoints.headers import StoredTensor

#: Reads rows [start, start + count) of one of the adapter's tensors, as float32.
Reader = Callable[[StoredTensor, int, int], Tensor]
Kind = Literal["lora", "loha", "lokr", "diff", "set"]


@dataclass(frozen=True)
class Delta:
    """A change to a matrix of `shape`, made of `parts`, which are named by their roles."""

    kind: Kind
    parts: Mapping[str, StoredTensor]
    shape: tuple[int, int]
    #: What the change is multiplied by, unless there is an "alpha" part: that over `rank` is used instead.
    factor: float = 1.0
    rank: int | None = None

    def prepare(self, read: Reader, strength: float) -> Callable[[Tensor, int], None]:
        """A function that changes rows of the matrix in place, given the first one's index."""

        def whole(role: str) -> Tensor:
            return read(self.parts[role], 0, self.parts[role].rows)

        factor = whole("alpha").item() / self.rank if "alpha" in self.parts and self.rank else self.factor
        change = self._change(read, whole)
        magnitude = whole("magnitude").reshape(-1, 1) if "magnitude" in self.parts else None

        def apply(rows: Tensor, start: int) -> None:
            span = slice(start, start + len(rows))
            if self.kind == "set":
                rows.lerp_(change(span), strength)
            elif magnitude is None:
                rows.add_(change(span), alpha=strength * factor)
            else:
                # DoRA: the sum gives each row its direction only. Strength moves from the base towards the result.
                merged = change(span).mul_(factor).add_(rows)
                lengths = merged.norm(dim=1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
                rows.lerp_(merged.div_(lengths).mul_(magnitude[span]), strength)

        return apply

    def _change(self, read: Reader, whole: Callable[[str], Tensor]) -> Callable[[slice], Tensor]:
        if self.kind == "lora":
            up, down = whole("up"), whole("down")
            return lambda span: up[span] @ down
        if self.kind == "loha":
            a1, b1, a2, b2 = map(whole, ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"))
            return lambda span: (a1[span] @ b1).mul_(a2[span] @ b2)
        if self.kind == "lokr":
            outer, inner = (
                whole(role) if role in self.parts else whole(f"{role}_a") @ whole(f"{role}_b")
                for role in ("lokr_w1", "lokr_w2")
            )
            return lambda span: _kronecker_rows(outer, inner, span)
        values = self.parts["values"]
        return lambda span: read(values, span.start, span.stop - span.start)


def _kronecker_rows(outer: Tensor, inner: Tensor, span: slice) -> Tensor:
    rows = torch.arange(span.start, span.stop, device="cpu")
    return (outer[rows // len(inner), :, None] * inner[rows % len(inner), None, :]).flatten(1)
