"""Where the tokens of FLUX.1 and HunyuanVideo are cut and joined when workers share a pass.

Their text goes through the blocks beside the picture, so it is split too.
"""

from typing import Any

from torch import Tensor

from anyreel.parallel.points import Arguments, SplitPoints
from anyreel.parallel.split import Split

_STREAMS = {"hidden_states": "video", "encoder_hidden_states": "text"}


def _flux_segments(transformer: Any, arguments: Arguments) -> dict[str, int]:
    return {"text": arguments["encoder_hidden_states"].shape[1], "video": arguments["hidden_states"].shape[1]}


def _flux_positions(split: Split, arguments: Arguments) -> Arguments:
    return {"ids": split.cut(arguments["ids"], dim=0)}


def _hunyuan_segments(transformer: Any, arguments: Arguments) -> dict[str, int]:
    config, (frames, height, width) = transformer.config, arguments["hidden_states"].shape[2:]
    video = (frames // config.patch_size_t) * (height // config.patch_size) * (width // config.patch_size)
    return {"video": video, "text": arguments["encoder_hidden_states"].shape[1]}


def _hunyuan_rotary(split: Split, tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(split.cut(table, "video", dim=0) for table in tables)


def _hunyuan_first_frame(split: Split, arguments: Arguments) -> Arguments:
    """The blocks of the image-to-video model treat the first frame's tokens apart, and are told how many there are."""
    if arguments.get("num_tokens") is None:
        return {}
    held = split.held("video")
    return {"num_tokens": len(range(held.start, min(held.stop, arguments["num_tokens"])))}


# By the denoiser's class.
POINTS = {
    "FluxTransformer2DModel": SplitPoints(
        segments=_flux_segments,
        first_block="transformer_blocks.0",
        streams=_STREAMS,
        head=("proj_out", "video"),
        inputs={"pos_embed": _flux_positions},
    ),
    "HunyuanVideoTransformer3DModel": SplitPoints(
        segments=_hunyuan_segments,
        first_block="transformer_blocks.0",
        streams=_STREAMS,
        head=("proj_out", "video"),
        inputs={"*transformer_blocks.*": _hunyuan_first_frame},
        outputs={"rope": _hunyuan_rotary},
    ),
}
