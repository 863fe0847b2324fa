"""The ways in which a transformer's arguments tell its token grid."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from anyreel.families.profiles.profile import Config, Grid

if TYPE_CHECKING:
    from torch import Tensor

Arguments = Mapping[str, Any]


def from_latents(arguments: Arguments, config: Config) -> Grid:
    """Latents are [batch, channels, frames, height, width], or lack the frames."""
    frames, height, width = (1, *arguments["hidden_states"].shape[2:])[-3:]
    return _in_patches(frames, height, width, config)


def from_latents_with_frames_first(arguments: Arguments, config: Config) -> Grid:
    _, frames, _, height, width = arguments["hidden_states"].shape
    return _in_patches(frames, height, width, config)


def from_image_ids(arguments: Arguments, config: Config) -> Grid | None:
    ids = arguments["img_ids"]
    return _of_positions(ids[0] if ids.ndim == 3 else ids)


def from_image_shapes(arguments: Arguments, config: Config) -> Grid | None:
    """Several pictures of one size, such as a result and the one that it edits, count as frames."""
    shapes = arguments["img_shapes"][0]
    shapes = shapes if isinstance(shapes, list) else [shapes]
    _, height, width = shapes[0]
    if any(tuple(shape[1:]) != (height, width) for shape in shapes):
        return None
    return sum(shape[0] for shape in shapes), height, width


def from_sides_or_coordinates(arguments: Arguments, config: Config) -> Grid | None:
    if (coordinates := arguments.get("video_coords")) is not None:
        return _of_positions(coordinates[0].T)
    return _in_patches(arguments["num_frames"], arguments["height"], arguments["width"], config)


def _in_patches(frames: int, height: int, width: int, config: Config) -> Grid:
    patch = config["patch_size"]
    return frames // (config.get("patch_size_t") or 1), height // patch, width // patch


def _of_positions(positions: "Tensor") -> Grid | None:
    """The grid that [tokens, 3] positions fill in raster order, if they do."""
    positions = positions.cpu().float()
    axes = [axis.unique() for axis in positions.unbind(1)]
    frames, height, width = sides = tuple(map(len, axes))
    if math.prod(sides) != len(positions):
        return None
    for index, (axis, found) in enumerate(zip(axes, positions.reshape(*sides, 3).unbind(3), strict=True)):
        if not (found.movedim(index, -1) == axis).all():
            return None
    return frames, height, width
