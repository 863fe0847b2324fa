"""One call of `attend` as a method sees it: the checked arguments, and the steps that most methods share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from anyreel.attention.blocks import Blocks, SequenceLayout, Tiling, block_means, slices
from anyreel.attention.context import AttentionContext
from anyreel.errors import SettingsError
from anyreel.kernels import pool
from anyreel.kernels.dispatch import run_kernel
from anyreel.kernels.protocol import AttentionOutput
from anyreel.kernels.tables import BlockTable, Bounds

# Models also mask with large finite biases such as -10,000. A key this far below the best has no weight in float32.
_MASKING_BIAS = -1000.0


@dataclass(frozen=True, eq=False)
class AttentionCall:
    q: Tensor  # [batch, tokens, heads, head_dim], like k and v
    k: Tensor
    v: Tensor
    scale: float
    key_bias: Tensor | None
    layout: SequenceLayout
    tensors: Mapping[str, Tensor]
    context: AttentionContext
    method: str
    kernel: str
    precision: str
    return_lse: bool

    @cached_property
    def visible(self) -> Tensor | None:
        """Which keys are not masked: boolean [batch|1, heads|1, tokens], or None for all."""
        if self.key_bias is None:
            return None
        return self.key_bias - self.key_bias.amax(-1, keepdim=True) > _MASKING_BIAS

    @property
    def state(self) -> dict[str, Any]:
        """Kept from step to step of one request, for this layer, guidance branch and shape."""
        context = self.context
        key = (self.method, context.layer, context.branch, context.head_offset, tuple(self.q.shape))
        state: dict[str, Any] = context.state.setdefault(key, {})
        return state

    def tensor(self, name: str, *shape: int) -> Tensor | None:
        """One of the method's trained tensors, if it was given."""
        x = self.tensors.get(name)
        if x is not None and not (isinstance(x, Tensor) and x.shape == shape and x.device == self.q.device):
            found = f"{list(x.shape)} on {x.device}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise SettingsError(
                f"Tensor {name!r} of {self.method} must be {list(shape)} on {self.q.device}, not {found}."
            )
        return x

    def scores(self, queries: Tiling, keys: Tiling, counted_queries: Tensor | None = None) -> Tensor:
        """The scaled product of block means, [batch, heads, query blocks, key blocks]; -inf at fully masked blocks."""
        query_means = block_means(self.q, queries, counted_queries) * self.scale
        scores = query_means @ block_means(self.k, keys, self.visible).mT
        return scores if (live := self.live(keys)) is None else scores.masked_fill(~live, -math.inf)

    def live(self, keys: Blocks) -> Tensor | None:
        """Which blocks hold a key that is not masked: [batch|1, heads|1, 1, blocks], or None without a mask."""
        if self.visible is None:
            return None
        visible = self.visible if keys.rows is None else self.visible.take_along_dim(keys.rows.long(), -1)
        seen = pad(visible.cumsum(-1), (1, 0))
        start, length = keys.spans.long().unbind(-1)
        return (seen.take_along_dim(start + length, -1) > seen.take_along_dim(start, -1))[:, :, None]

    def run_blocks(self, mask: Tensor, queries: Blocks, keys: Blocks, width: int | None = None) -> AttentionOutput:
        """Attention under a mask [batch|1, heads|1, query blocks, key blocks], in the tokens' own order.

        Text blocks that lie beyond the mask see everything and are seen by everything. A query block that would see
        no key sees all of them. `width`, if it is known, is the most blocks of the mask that a row ends up with.
        """
        text_queries, text_keys = queries.spans.shape[2] - mask.shape[2], keys.spans.shape[2] - mask.shape[3]
        if text_queries or text_keys:
            mask = pad(mask, (0, text_keys, 0, text_queries), value=True)
        bounds = Bounds(queries.longest, keys.longest, None if width is None else width + text_keys, text_queries)
        mask = with_keys(mask, self.live(keys))
        table = BlockTable.from_mask(mask, queries.spans, keys.spans, queries.rows, keys.rows, bounds)
        del mask
        out, lse = self.run(self.q, self.k, self.v, key_bias=self.key_bias, table=table, return_lse=self.return_lse)
        return _restore(out, queries.source), None if lse is None else _restore(lse, queries.source)

    def run_dense(self) -> AttentionOutput:
        return self.run(self.q, self.k, self.v, key_bias=self.key_bias, table=None, return_lse=self.return_lse)

    def run(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> AttentionOutput:
        """`run_kernel` with the caller's kernel, precision and scale."""
        chosen: dict[str, Any] = {"scale": self.scale, "precision": self.precision, "kernel": self.kernel}
        return run_kernel(q, k, v, method=self.method, **chosen, **options)


def with_keys(mask: Tensor, live: Tensor | None) -> Tensor:
    """The mask without its fully masked key blocks, and with every live block in a row that would have none."""
    if live is None:
        return mask | ~mask.any(-1, keepdim=True)
    return live & (mask | ~(mask & live).any(-1, keepdim=True))


def add_branch(result: AttentionOutput, branch: Callable[[slice], Tensor]) -> AttentionOutput:
    """Add `branch(tokens)` [batch, tokens, heads, head_dim] to the output, a few tokens at a time."""
    out, lse = result
    if out.requires_grad:  # the kernel may have saved it for its backward pass
        out = out.clone()
    for tokens in slices(out.shape[1], out[:, 0].numel(), out.device):
        out[:, tokens] += branch(tokens)
    return out, lse


def _restore(x: Tensor, source: Tensor | None) -> Tensor:
    if source is None:
        return x
    batch, rows, heads = x.shape[:3]
    # Along the first axis even where all heads have one order: on a CPU, torch gives any other axis one thread.
    item, head = torch.arange(batch, device=x.device)[:, None, None], torch.arange(heads, device=x.device)
    flat = (item * rows + source.mT) * heads + head
    out = pool.borrow(x, (flat.numel(), *x.shape[3:]))
    return torch.index_select(x.flatten(0, 2), 0, flat.flatten(), out=out).view(*flat.shape, *x.shape[3:])
