"""Each attention method and int8, selection and reordering included, against our own dense attention."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from anyreel import kernels
from anyreel.attention import AttentionContext, attend, build_method
from anyreel.attention.registry import method_names
from benchmarks.attention import WAN_TOKENS, Sizes, random_inputs
from benchmarks.harness import Comparison, Contender, race

NAMES = [*(name for name in method_names() if name != "dense"), "int8"]
_HEAD_DIM = 128
_INT8_ERROR = 0.03
# Random inputs spread attention evenly, so at its default `mass` a method would skip next to nothing. At these, each
# skips what its default does on the demo model's trained attention (`python -m quality.methods`).
_MATCHED = {"nabla": {"mass": 0.225}, "bsa": {"mass": 0.35}, "svg2": {"mass": 0.39}}


def attend_with(name: str, q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], context: AttentionContext) -> Tensor:
    """Dense attention, or one of NAMES with no dense step or layer and with its trained branches."""
    if name in ("dense", "int8"):
        return attend(q, k, v, precision="int8" if name == "int8" else "native")
    method = build_method(name, {"dense_steps": 0, "dense_layers": 0, **_MATCHED.get(name, {})})
    trained = {"gate": v, "proj_weight": torch.eye(q.shape[3], dtype=q.dtype), "proj_bias": v[0, 0, 0]}
    return attend(q, k, v, method, grid=grid, tensors={key: trained[key] for key in method.tensors}, context=context)


def methods(grid: Sequence[int], heads: int, dtype: torch.dtype, rounds: int, names: Sequence[str]) -> Comparison:
    """Every step counts as sparse, `svg2` is timed after its first, and trained branches are computed."""
    sizes = Sizes(1, heads, math.prod(grid), math.prod(grid), _HEAD_DIM)
    q, k, v = random_inputs(sizes, dtype)
    skipped: dict[str, float] = {}

    def run(name: str, context: AttentionContext) -> torch.Tensor:
        with kernels.recording() as usage:
            out = attend_with(name, q, k, v, grid, context)
        skipped[name] = usage.summary()[0]["keys_skipped"]
        return out

    contenders = [Contender("dense", partial(attend, q, k, v), partial(attend, q[:, :256], k, v))]
    for name in names:
        call = partial(run, name, AttentionContext(step=0, steps=1, layer=0, layers=1))
        warm_up = call if name == "svg2" else lambda: None
        # Random inputs have no structure for a method to keep, so its error means nothing; the tests check it.
        tolerance = _INT8_ERROR if name == "int8" else math.inf
        kernel = sizes.kernel(dtype, precision="int8" if name == "int8" else "native")
        contenders.append(Contender(name, call, warm_up, kernel, tolerance=tolerance))
    timings = race(contenders, rounds, dtype)
    for timing in timings[1:]:
        timing.note = f"{skipped[timing.name]:.0%} of keys skipped"
    return Comparison(str(sizes), dtype, sizes.flops, sizes.keys == WAN_TOKENS, timings)
