"""Ulysses (arXiv 2309.14509): ranks trade tokens for heads, attend, and trade back."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from torch import Tensor

from anyreel.parallel.layout import WAVES, share_of
from anyreel.parallel.split import Split
from anyreel.parallel.team import Message, Transfer


def by_heads(
    split: Split, inputs: Sequence[Tensor], out: Tensor, compute: Callable[[list[Tensor], range], Tensor]
) -> None:
    """Fill `out` with `compute(inputs, heads)`, which is given a few heads and all tokens of the Ulysses group.

    Tensors are [batch, held tokens, heads, head_dim]. With more ranks than heads, some ranks compute nothing.
    """
    ranks = split.ulysses_group()
    team, total = split.team.part(ranks), inputs[0].shape[2]
    # Alone, a rank has nothing to wait for.
    count = min(WAVES, -(-total // team.size)) if team.size > 1 else 1
    waves = [
        [_wave(share_of(total, team.size, rank), count, wave) for rank in range(team.size)] for wave in range(count)
    ]
    places = _places(split, ranks)
    tokens = places[-1][-1].stop

    def by_head(tensors: Sequence[Tensor], heads: list[range]) -> list[Message]:
        return [
            (rank, x[:, rows, own.start : own.stop])
            for x in tensors
            for rank, own in enumerate(heads)
            for rows in split.own_rows
        ]

    def by_token(tensors: Sequence[Tensor]) -> list[Message]:
        return [(rank, x[:, rows]) for x in tensors for rank, segments in enumerate(places) for rows in segments]

    def blank(like: Tensor, heads: range) -> Tensor:
        return like.new_empty(like.shape[0], tokens, len(heads), like.shape[3])

    def fetch(heads: list[range]) -> tuple[list[Tensor], Transfer]:
        gathered = [blank(x, heads[team.rank]) for x in inputs]
        return gathered, team.start(by_head(inputs, heads), by_token(gathered), "ulysses")

    # While one wave is computed, the next is arriving and the last is leaving.
    arriving, leaving = fetch(waves[0]), []
    for wave, heads in enumerate(waves):
        (gathered, transfer), own = arriving, heads[team.rank]
        if wave + 1 < count:
            arriving = fetch(waves[wave + 1])
        transfer.wait()
        result = compute(gathered, own) if own else blank(out, own)
        leaving.append(team.start(by_token([result]), by_head([out], heads), "ulysses"))
    for transfer in leaving:
        transfer.wait()


def _wave(heads: range, waves: int, index: int) -> range:
    part = share_of(len(heads), waves, index)
    return heads[part.start : part.stop]


def _places(split: Split, ranks: range) -> list[list[slice]]:
    """For each rank and segment, where its tokens lie among the group's, which keep the sequence's order."""
    by_segment = zip(*(split.runs([rank]) for rank in ranks), strict=True)
    edges = accumulate((len(run) for runs in by_segment for run in runs), initial=0)
    places = [slice(start, stop) for start, stop in pairwise(edges)]
    return [places[rank :: len(ranks)] for rank in range(len(ranks))]
