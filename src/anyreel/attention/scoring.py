"""Summarising blocks, and choosing among them by score."""

import math

import numpy as np
import torch
from torch import Tensor

from anyreel import platforms
from anyreel.attention.blocks import Tiling, slices


def block_means(x: Tensor, tiling: Tiling, counted: Tensor | None = None) -> Tensor:
    """Float32 [batch, heads, blocks, head_dim], over the tokens that `counted` [batch|1, heads|1, tokens] marks."""
    batch, _, heads, head_dim = x.shape
    blocks, slots = tiling.members.shape
    weights = tiling.real[None, None] if counted is None else tiling.real & counted[:, :, tiling.members]
    sizes = weights.sum(-1, keepdim=True).clamp_min(1)
    weights = weights.permute(0, 2, 3, 1)[..., None].float()
    sums = []
    for part in slices(blocks, batch * slots * heads * head_dim, x.device):
        tokens = x.index_select(1, tiling.members[part].flatten()).unflatten(1, (-1, slots))
        sums.append(tokens.float().mul_(weights[:, part]).sum(2))
    return torch.cat(sums, 1).transpose(1, 2) / sizes


def product_dtype(x: Tensor) -> torch.dtype:
    """For large products that only rank: x's own 16-bit dtype where the device is fast in it, else float32."""
    supports = platforms.resolve_device(x.device).supports
    fast = {torch.bfloat16: supports.bf16, torch.float16: supports.fp16}
    return x.dtype if fast.get(x.dtype) else torch.float32


def probabilities(scores: Tensor) -> Tensor:
    """A softmax that stays finite where a whole row is -inf."""
    return scores.clamp_min(torch.finfo(scores.dtype).min).softmax(-1)


def ascending(scores: Tensor) -> Tensor:
    """Each row's values, sorted."""
    if scores.is_cpu:  # NumPy sorts with vector instructions, and torch does not
        return torch.from_numpy(np.sort(scores.detach().numpy()))
    return scores.detach().sort(-1).values


def best(scores: Tensor, count: int | Tensor, ordered: Tensor | None = None, *, ties: bool = False) -> Tensor:
    """A mask of each row's `count` highest scores. Equal scores go to the lower index, or with `ties` are all kept.

    `count` is a number or [.., 1]. Pass `ascending(scores)` as `ordered` if it is at hand.
    """
    ordered = ascending(scores) if ordered is None else ordered
    width = scores.shape[-1]
    count = torch.as_tensor(count, device=scores.device).expand(*scores.shape[:-1], 1).clamp(0, width)
    cutoff = ordered.gather(-1, (width - count).clamp_max(width - 1)).masked_fill(count == 0, math.inf)
    mask = ~(scores < cutoff)  # keeps NaN, so that a broken input shows in the output
    next_best = ordered.gather(-1, (width - count - 1).clamp_min(0))
    tied = ((next_best == cutoff) & (count < width))[..., 0]
    if not ties and tied.any():
        rows, cutoff = scores[tied], cutoff[tied]
        above, equal = rows > cutoff, rows == cutoff
        mask[tied] = above | (equal & (equal.cumsum(-1) <= count[tied] - above.sum(-1, keepdim=True)))
    return mask


def nucleus(scores: Tensor, mass: float, at_least: int = 1) -> Tensor:
    """A mask of each row's fewest highest scores whose softmax reaches `mass`."""
    if mass >= 1:  # rounding would drop the tail
        return torch.ones_like(scores, dtype=torch.bool)
    shares = probabilities(scores.detach())
    ordered = ascending(shares)
    count = (ordered.cumsum(-1) > 1 - mass).sum(-1, keepdim=True)
    return best(shares, count.clamp_min(max(1, at_least)), ordered)
