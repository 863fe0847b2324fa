"""Where a Wan transformer's tokens are cut and joined when workers share a pass."""

import math
from typing import Any

from torch import Tensor

from anyreel.parallel.points import Arguments, SplitPoints
from anyreel.parallel.split import Split


def _segments(transformer: Any, arguments: Arguments) -> dict[str, int]:
    sides = zip(arguments["hidden_states"].shape[2:], transformer.config.patch_size, strict=True)
    return {"video": math.prod(side // patch for side, patch in sides)}


def _cut_timesteps(split: Split, arguments: Arguments) -> Arguments:
    """Where each token has a timestep of its own. They arrive flattened, and their embedding is six tokens wide."""
    if (tokens := arguments.get("timestep_seq_len")) is None:
        return {}
    timesteps = split.cut(arguments["timestep"].view(-1, tokens), "video")
    return {"timestep": timesteps.flatten(), "timestep_seq_len": timesteps.shape[1]}


def _cut_rotary(split: Split, tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(split.cut(table, "video") for table in tables)


# The text and the picture reach the video through cross-attention alone, so every rank keeps them whole.
POINTS = SplitPoints(
    segments=_segments,
    first_block="blocks.0",
    streams={"hidden_states": "video"},
    head=("proj_out", "video"),
    inputs={"condition_embedder": _cut_timesteps},
    outputs={"rope": _cut_rotary},
)
