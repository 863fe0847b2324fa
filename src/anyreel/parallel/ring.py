"""Ring attention (arXiv 2310.01889): queries stay, and keys and values visit each rank in turn."""

from collections.abc import Callable

import torch
from torch import Tensor

from anyreel.parallel.split import Split


def around_ring(
    split: Split, k: Tensor, v: Tensor, bias: Tensor | None, attend: Callable[..., tuple[Tensor, Tensor]]
) -> Tensor:
    """The output over all keys, in float32. `attend(k, v, key_bias=...)` gives that over some, and its log-sum-exp.

    `k` and `v` hold the tokens of this rank's Ulysses group, and `bias` those of the whole sequence.
    """
    team = split.team.part(split.ring_group())
    following, preceding = (team.rank + 1) % team.size, (team.rank - 1) % team.size
    # The tokens that are here at each turn.
    visitors = [split.runs(split.ulysses_group((team.rank - turn) % team.size)) for turn in range(team.size)]
    here, merged = [k, v], None
    for turn, runs in enumerate(visitors):
        last = turn + 1 == team.size
        tokens = 0 if last else sum(map(len, visitors[turn + 1]))
        arriving = [x.new_empty(x.shape[0], tokens, *x.shape[2:]) for x in here]
        transfer = team.start(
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
