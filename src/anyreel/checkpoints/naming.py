"""Find where a tensor that another tool named belongs in a Diffusers model."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from anyreel.checkpoints.layer_names import Swapped, table_for

Shape = tuple[int, ...]

_LEAVES = {"weight": "weight", "scale": "weight", "bias": "bias"}
_FIRST_NUMBER = re.compile(r"(?<=_)\d+(?=_|$)")


@dataclass(frozen=True)
class Place:
    """A tensor of the model, whose rows are those of the other tool's tensor from `start` on."""

    name: str
    start: int = 0
    #: Whether the two halves of those rows change places.
    swapped: bool = False


class Naming:
    """Diffusers' names and the model's original ones, each also with kohya's underscores for dots."""

    def __init__(self, class_name: str, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes
        self._own = {_flat(name): name for name in shapes}
        self._in_any_block = {_FIRST_NUMBER.sub("#", name, count=1) for name in self._own}
        self._table = {_flat(name): to for name, to in table_for(class_name, shapes).items()}

    def places(self, name: str) -> tuple[Place, ...]:
        """Empty if the model has no such tensor."""
        targets = self.renamed(name)
        if not all(target in self.shapes for target in targets):
            return ()
        places, start = [], 0
        for target in targets:
            swapped = isinstance(target, Swapped) and self._is_shift_and_scale(target)
            places.append(Place(str(target), start, swapped))
            start += (self.shapes[target] or (1,))[0]
        return tuple(places)

    def shape(self, places: tuple[Place, ...]) -> Shape:
        """The shape of the one tensor that fills these places."""
        last = self.shapes[places[-1].name]
        return (places[-1].start + last[0], *last[1:]) if last else ()

    def renamed(self, name: str) -> tuple[str, ...]:
        """Diffusers' names for a tensor, whether or not the model has it."""
        if name in self.shapes:
            return (name,)
        if _flat(name) in self._own:
            return (self._own[_flat(name)],)
        layer, _, leaf = name.rpartition(".")
        stem, suffix = (_flat(layer), f".{_LEAVES[leaf]}") if leaf in _LEAVES else (_flat(name), "")
        number = _FIRST_NUMBER.search(stem)
        to = self._table.get(stem) or self._table.get(_FIRST_NUMBER.sub("#", stem, count=1))
        if to is None:
            return (name,)
        parts = to if isinstance(to, tuple) else (to,)
        return tuple(type(part)(part.replace("#", number[0] if number else "") + suffix) for part in parts)

    def is_in_absent_block(self, name: str) -> bool:
        """Whether the model has such a tensor, but not in the block that this name gives."""
        flat = _flat(self.renamed(name)[0])
        return flat not in self._own and _FIRST_NUMBER.sub("#", flat, count=1) in self._in_any_block

    def _is_shift_and_scale(self, name: str) -> bool:
        outputs, inputs = self.shapes[f"{name.rpartition('.')[0]}.weight"]
        return outputs == 2 * inputs


def _flat(name: str) -> str:
    return name.replace(".", "_")


def summarise(names: Collection[str], limit: int = 6) -> str:
    """A few names for a message. Where there are many, one stands for the same tensor of every block."""
    shown = sorted(names)
    if len(shown) > limit:
        shown = sorted({re.sub(r"(?<=[._])\d+(?=[._])", "*", name, count=1) for name in names})
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")
