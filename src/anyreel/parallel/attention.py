"""Attention over a sequence whose tokens may be spread over several ranks: Ulysses inside, a ring around it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from anyreel.attention import api
from anyreel.attention.context import CAPTURE, AttentionContext
from anyreel.attention.method import Method
from anyreel.errors import UnsupportedError
from anyreel.kernels import pool
from anyreel.kernels.dispatch import check_inputs
from anyreel.parallel.group import Message, Transfer
from anyreel.parallel.planning import WAVES, share_of
from anyreel.parallel.split import Split
from anyreel.parallel.state import current


class Prefix(NamedTuple):
    """Further keys and values that have no queries, such as cached ones. Every rank has all, and none is skipped."""

    k: Tensor
    v: Tensor
    mask: Tensor | None = None  # [batch, keys], true where visible

    def of_heads(self, heads: range) -> "Prefix":
        return Prefix(self.k[:, :, heads.start : heads.stop], self.v[:, :, heads.start : heads.stop], self.mask)

    def attended(self, q: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The result, in float32, and its log-sum-exp."""
        same = {name: options[name] for name in ("scale", "kernel", "precision") if name in options}
        out, lse = api.attend(q, self.k, self.v, key_mask=self.mask, return_lse=True, **same)
        return out.float(), lse


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    method: Method | None = None,
    prefix: Prefix | None = None,
    **options: Unpack[api.AttendOptions],
) -> Tensor:
    """`anyreel.attention.attend` for a model's self-attention or joint attention.

    While tokens are split, `q`, `k`, `v`, the result and any of `tensors` in q's shape hold this rank's tokens.
    `key_mask`, `key_bias`, `grid` and `context.text` always describe the whole sequence.
    """
    if current.split is None:
        return _attend_here(q, k, v, method, prefix, **options)
    # Ranks must exchange in step, so this runs between compiled graphs.
    run = torch.compiler.disable(_split_attention) if torch.compiler.is_compiling() else _split_attention
    out: Tensor = run(q, k, v, method, prefix, dict(options))
    return out


def attend_to_shares(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From a few queries that every rank has, to keys that are split. The ranks exchange results, and no keys."""
    split = current.split
    assert split is not None
    owned = torch.zeros(k.shape[1], dtype=torch.bool, device=k.device)
    for rows in split.own_rows:
        owned[rows] = True
    has_spares = sum(rows.stop - rows.start for rows in split.own_rows) < split.held_tokens
    own = api.attend(q, k, v, key_mask=owned if has_spares else None, return_lse=True)
    shares = (split.group.gather(x[None].float(), 0, "output", sizes=[1] * split.group.size) for x in own)
    merged, *others = zip(*shares, strict=True)
    for other in others:
        merged = _merge(*merged, *other)
    out: Tensor = merged[0]
    return out.to(q.dtype)


def _attend_here(
    q: Tensor, k: Tensor, v: Tensor, method: Method | None, prefix: Prefix | None, **options: Any
) -> Tensor:
    if prefix is not None:
        is_masked = any(x is not None for x in (prefix.mask, options.get("key_mask"), options.get("key_bias")))
        if method is not None or is_masked or CAPTURE.get():  # Methods, and their tuning, want a query for each key.
            own = api.attend(q, k, v, method, return_lse=True, **options)
            return _merge(*prefix.attended(q, options), *own)[0].to(q.dtype)
        k, v = torch.cat((prefix.k, k), 1), torch.cat((prefix.v, v), 1)
    out: Tensor = api.attend(q, k, v, method, **options)
    return out


def _split_attention(
    q: Tensor, k: Tensor, v: Tensor, method: Method | None, prefix: Prefix | None, options: dict[str, Any]
) -> Tensor:
    split = current.split
    assert split is not None
    _check(split, q, k, v, method)
    pool.make_room(q)
    batch, _, heads, _ = q.shape
    mask, bias = options.pop("key_mask", None), options.pop("key_bias", None)
    bias = api.merge_bias(mask, bias, (batch, split.tokens, heads), q.device)
    context, tensors = options.pop("context", None) or AttentionContext(), options.pop("tensors", None) or {}
    per_token = {name: x for name, x in tensors.items() if x.shape == q.shape}

    def attend_heads(gathered: list[Tensor], own: range) -> Tensor:
        q, k, v, *others = gathered
        given: dict[str, Any] = options | {
            "tensors": {**tensors, **dict(zip(per_token, others, strict=True))},
            "context": replace(context, head_offset=context.head_offset + own.start),
        }
        own_bias = bias if bias is None or bias.shape[1] == 1 else bias[:, own.start : own.stop]
        own_prefix = None if prefix is None else prefix.of_heads(own)
        if split.layout.ring == 1:
            return _attend_here(q, k, v, method, own_prefix, key_bias=own_bias, **given)
        run: Callable[..., Any] = partial(api.attend, q, return_lse=True, **given)
        earlier = None if own_prefix is None else own_prefix.attended(q, options)
        return ring_attention(split, k, v, own_bias, run, earlier).to(q.dtype)

    spares = sum(rows.stop - rows.start for rows in split.own_rows) < split.held_tokens
    inputs = [q, k, v, *per_token.values()]
    if split.layout.ulysses == 1 and not spares:
        return attend_heads(inputs, range(heads))
    out = q.new_zeros(q.shape) if spares else q.new_empty(q.shape)
    ulysses_attention(split, inputs, out, attend_heads)
    return out


def _check(split: Split, q: Tensor, k: Tensor, v: Tensor, method: Method | None) -> None:
    check_inputs(q, k, v)
    if not q.shape[1] == k.shape[1] == split.held_tokens:
        raise UnsupportedError(
            f"This model attends with {q.shape[1]} queries to {k.shape[1]} keys where a worker holds "
            f"{split.held_tokens} tokens, so its tokens cannot be split. Use one worker, or replicas."
        )
    if method is not None and split.layout.ring > 1:
        raise UnsupportedError(f"Attention method {method.name} needs all tokens of a head on one rank. Use ring=1.")


def ulysses_attention(
    split: Split, inputs: Sequence[Tensor], out: Tensor, compute: Callable[[list[Tensor], range], Tensor]
) -> None:
    """Ulysses (arXiv 2309.14509): ranks trade tokens for heads, attend, and trade back.

    Fills `out` with `compute(inputs, heads)`, which is given a few heads and all tokens of the Ulysses group.
    Tensors are [batch, held tokens, heads, head_dim]. With more ranks than heads, some ranks compute nothing.
    """
    ranks = split.ulysses_group()
    group, total = split.group.subgroup(ranks), inputs[0].shape[2]
    # A lone rank has no transfers to hide, so one wave will do.
    count = min(WAVES, -(-total // group.size)) if group.size > 1 else 1
    waves = [
        [_wave(share_of(total, group.size, rank), count, wave) for rank in range(group.size)] for wave in range(count)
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
        gathered = [blank(x, heads[group.rank]) for x in inputs]
        return gathered, group.start(by_head(inputs, heads), by_token(gathered), "ulysses")

    # While one wave is computed, the next is arriving and the last is leaving.
    arriving, leaving = fetch(waves[0]), []
    for wave, heads in enumerate(waves):
        (gathered, transfer), own = arriving, heads[group.rank]
        if wave + 1 < count:
            arriving = fetch(waves[wave + 1])
        transfer.wait()
        result = compute(gathered, own) if own else blank(out, own)
        leaving.append(group.start(by_token([result]), by_head([out], heads), "ulysses"))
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


def ring_attention(
    split: Split,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    attend: Callable[..., tuple[Tensor, Tensor]],
    merged: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Ring attention (arXiv 2310.01889): queries stay, and keys and values visit each rank in turn.

    Returns the output over all keys, in float32. `attend(k, v, key_bias=...)` gives that over some, with its LSE.
    `k` and `v` hold the tokens of this rank's Ulysses group, and `bias` those of the whole sequence.
    `merged` is the same pair for any further keys.
    """
    group = split.group.subgroup(split.ring_group())
    following, preceding = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    # The positions of the keys that this rank holds at each turn.
    visitors = [split.runs(split.ulysses_group((group.rank - turn) % group.size)) for turn in range(group.size)]
    here = [k, v]
    for turn, runs in enumerate(visitors):
        last = turn + 1 == group.size
        tokens = 0 if last else sum(map(len, visitors[turn + 1]))
        arriving = [x.new_empty(x.shape[0], tokens, *x.shape[2:]) for x in here]
        transfer = group.start(
            [] if last else [(following, x) for x in here], [(preceding, x) for x in arriving], "ring"
        )
        seen = None if bias is None else torch.cat([bias[..., run.start : run.stop] for run in runs], -1)
        out, lse = attend(*here, key_bias=seen)
        merged = (out.float(), lse) if merged is None else _merge(*merged, out, lse)
        transfer.wait()
        here = arriving
    assert merged is not None
    return merged[0]


def _merge(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys, from that over each. It overwrites `out`."""
    weight = torch.sigmoid(other_lse - lse).masked_fill_(other_lse.isneginf(), 0)  # Both may have seen no key.
    return out.lerp_(other.float(), weight[..., None]), torch.logaddexp(lse, other_lse)
