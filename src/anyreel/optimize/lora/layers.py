"""From the tensors that an adapter holds for one layer to the changes that they stand for."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from anyreel.checkpoints.headers import StoredTensor
from anyreel.optimize.lora.deltas import Delta, Kind
from anyreel.optimize.lora.keys import UNSUPPORTED

_LOHA = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")
# What follows the layer's name in the name of the tensor that is changed, likeliest first.
_DIFFS = {"diff": (".weight", ""), "diff_b": (".bias",), "diff_m": (".modulation", ".scale_shift_table", "")}


class LayerError(ValueError):
    """A layer's tensors are not a change that can be merged. The text is a clause that says why."""


@dataclass(frozen=True)
class Change:
    endings: tuple[str, ...]
    delta: Delta
    roles: frozenset[str]


def changes_of(parts: Mapping[str, StoredTensor], factor: Callable[[int | None], float]) -> Iterator[Change]:
    """`factor(rank)` is the scale that the adapter's config gives. Every part is used, or LayerError is raised."""
    if UNSUPPORTED in parts:
        raise LayerError("is of a kind that anyreel cannot merge (it merges LoRA, DoRA, LoHa, LoKr and differences)")
    if odd := next((part for role, part in parts.items() if role != "alpha" and "float" not in part.dtype), None):
        raise LayerError(f"is stored as {odd.dtype}")
    for role, endings in _DIFFS.items():
        if role in parts:
            yield Change(endings, dense_delta("diff", parts[role]), frozenset([role]))

    rest = {role: part for role, part in parts.items() if role not in _DIFFS}
    if rest.keys() <= {"alpha"}:
        return
    roles = frozenset(rest)
    alpha = {"alpha": rest.pop("alpha")} if "alpha" in rest else {}
    if alpha and math.prod(alpha["alpha"].shape) != 1:
        raise LayerError("has an alpha that is not one number")
    bias = rest.pop("up_bias", None)
    magnitude = _magnitude(rest)
    kind, shape, rank = _product(rest)
    if magnitude and math.prod(magnitude["magnitude"].shape) != shape[0]:
        raise LayerError("has a DoRA magnitude of the wrong length")
    scale = factor(rank)
    yield Change((".weight",), Delta(kind, rest | alpha | magnitude, shape, scale, rank), roles - {"up_bias"})
    if bias is not None:
        delta = Delta("diff", {"values": bias} | alpha, (bias.rows, bias.columns), scale, rank)
        yield Change((".bias",), delta, frozenset(["up_bias"]))


def dense_delta(kind: Kind, values: StoredTensor) -> Delta:
    return Delta(kind, {"values": values}, (values.rows, values.columns))


def fitted(delta: Delta, shape: tuple[int, ...]) -> Delta | None:
    """The delta as a change to a tensor of `shape`, or None if it cannot be one."""
    matrix = (shape[0] if shape else 1, math.prod(shape[1:]))
    if delta.shape == matrix:
        return delta
    values = delta.parts.get("values")
    if values is None or [n for n in values.shape if n != 1] != [n for n in shape if n != 1]:
        return None
    return replace(delta, parts={**delta.parts, "values": replace(values, shape=shape)}, shape=matrix)


def _magnitude(parts: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Takes DoRA's length for each output out of `parts`."""
    scale = parts.pop("dora_scale", None)
    if scale is not None and scale.columns != 1:
        raise LayerError("is a DoRA that scales the inputs, and anyreel merges only those that scale the outputs")
    magnitude = scale or parts.pop("magnitude", None)
    return {} if magnitude is None else {"magnitude": magnitude}


def _product(parts: Mapping[str, StoredTensor]) -> tuple[Kind, tuple[int, int], int | None]:
    """The kind, shape and rank of what these factors multiply out to."""
    if parts.keys() == {"up", "down"}:
        return "lora", _pair(parts["up"], parts["down"]), parts["down"].rows
    if parts.keys() == set(_LOHA):
        a1, b1, a2, b2 = (parts[role] for role in _LOHA)
        if _pair(a1, b1) == _pair(a2, b2):
            return "loha", _pair(a1, b1), b1.rows
    rows, columns, rank, used = 1, 1, None, set()
    for role in ("lokr_w1", "lokr_w2"):
        if role in parts:
            shape = parts[role].rows, parts[role].columns
            used.add(role)
        elif {f"{role}_a", f"{role}_b"} <= parts.keys():
            shape, rank = _pair(parts[f"{role}_a"], parts[f"{role}_b"]), parts[f"{role}_b"].rows
            used |= {f"{role}_a", f"{role}_b"}
        else:
            break
        rows, columns = rows * shape[0], columns * shape[1]
    else:
        if used == parts.keys():
            return "lokr", (rows, columns), rank
    raise LayerError(f"is incomplete or mixed: its factors are {', '.join(sorted(parts)) or 'missing'}")


def _pair(left: StoredTensor, right: StoredTensor) -> tuple[int, int]:
    if left.columns != right.rows or not right.rows:
        raise LayerError(f"has factors of shapes {list(left.shape)} and {list(right.shape)}, which do not multiply")
    return left.rows, right.columns
