"""`attend` for a sequence whose tokens may be spread over several ranks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor

from anyreel.attention import api
from anyreel.attention.context import AttentionContext
from anyreel.attention.method import Method
from anyreel.errors import UnsupportedError
from anyreel.kernels.dispatch import check_inputs
from anyreel.parallel.ring import around_ring
from anyreel.parallel.split import Split
from anyreel.parallel.together import current
from anyreel.parallel.ulysses import by_heads


def attend(q: Tensor, k: Tensor, v: Tensor, method: Method | None = None, **options: Unpack[api.Options]) -> Tensor:
    """`anyreel.attention.attend` for a model's self-attention or joint attention.

    While tokens are split, `q`, `k`, `v`, the result and any of `tensors` in q's shape hold this rank's tokens.
    `key_mask`, `key_bias`, `grid` and `context.text` always describe the whole sequence.
    """
    if current.split is None:
        return api.attend(q, k, v, method, **options)
    # Ranks must exchange in step, so this runs between compiled graphs.
    run = torch.compiler.disable(_across_ranks) if torch.compiler.is_compiling() else _across_ranks
    out: Tensor = run(q, k, v, method, dict(options))
    return out


def _across_ranks(q: Tensor, k: Tensor, v: Tensor, method: Method | None, options: dict[str, Any]) -> Tensor:
    split = current.split
    assert split is not None
    _check(split, q, k, v, method)
    batch, _, heads, _ = q.shape
    mask, bias = options.pop("key_mask", None), options.pop("key_bias", None)
    bias = api.merge_bias(mask, bias, (batch, split.tokens, heads), q.device)
    context, tensors = options.pop("context", None) or AttentionContext(), options.pop("tensors", None) or {}
    travelling = {name: x for name, x in tensors.items() if x.shape == q.shape}

    def some_heads(gathered: list[Tensor], own: range) -> Tensor:
        q, k, v, *others = gathered
        run: Callable[..., Any] = partial(
            api.attend,
            q,
            method=method,
            tensors={**tensors, **dict(zip(travelling, others, strict=True))},
            context=replace(context, head_offset=context.head_offset + own.start),
            **options,
        )
        own_bias = bias if bias is None or bias.shape[1] == 1 else bias[:, own.start : own.stop]
        if split.layout.ring == 1:
            out: Tensor = run(k, v, key_bias=own_bias)
            return out
        return around_ring(split, k, v, own_bias, partial(run, return_lse=True)).to(q.dtype)

    spares = sum(rows.stop - rows.start for rows in split.own_rows) < split.held_tokens
    inputs = [q, k, v, *travelling.values()]
    if split.layout.ulysses == 1 and not spares:
        return some_heads(inputs, range(heads))
    out = q.new_zeros(q.shape) if spares else q.new_empty(q.shape)
    by_heads(split, inputs, out, some_heads)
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
