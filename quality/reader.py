"""Reads a clip's colour, shape and direction from its pixels. What is not clearly there reads as None."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from skimage.measure import label

from quality.prompts import COLOURS, DIRECTIONS

_MIN_CONTRAST = 90  # grey levels between shape and background, in the channel that differs most
_AREA = (0.02, 0.4)  # share of the picture
_MIN_SHARE_OF_FOREGROUND = 0.85
_MIN_SHARE_OF_FRAMES = 0.8
_MAX_COLOUR_DISTANCE = 60  # the nearest two colours are 95 apart
_MIN_OVERLAP = 0.88  # a circle and a square of one area overlap by 0.83
_MIN_TRAVEL = 0.1  # share of the picture's shorter side
_MIN_STRAIGHTNESS = 0.7  # progress along the direction over the length of the path


@dataclass(frozen=True)
class Reading:
    colour: str | None = None
    shape: str | None = None
    direction: str | None = None


def read_clip(frames: np.ndarray) -> Reading:
    """Reads uint8 `[frames, height, width, 3]` that shows one shape on a plain background."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] != 3 or frames.size == 0:
        raise ValueError(f"Expected uint8 [frames, height, width, 3], not {frames.dtype} {list(frames.shape)}.")
    found = [(frame, mask) for frame in frames if (mask := _find_object(frame)) is not None]
    if len(found) < _MIN_SHARE_OF_FRAMES * len(frames):
        return Reading()
    return Reading(
        colour=_majority([_colour(frame[mask]) for frame, mask in found]),
        shape=_majority([_shape(mask) for _, mask in found]),
        direction=_direction([mask for _, mask in found]),
    )


def _find_object(frame: np.ndarray) -> np.ndarray | None:
    """The mask of the one object in the frame, if there is exactly one."""
    background = np.median(frame[::4, ::4], axis=(0, 1))
    foreground = np.abs(frame - background).max(axis=-1) > _MIN_CONTRAST
    if not _AREA[0] <= foreground.mean() <= _AREA[1]:
        return None
    regions = label(foreground, connectivity=1)
    largest = regions == np.bincount(regions[foreground]).argmax()
    return largest if largest.sum() >= _MIN_SHARE_OF_FOREGROUND * foreground.sum() else None


def _majority(names: list[str | None]) -> str | None:
    name, count = Counter(names).most_common(1)[0]
    return name if count > len(names) / 2 else None


def _colour(pixels: np.ndarray) -> str | None:
    distances = {name: np.median(np.linalg.norm(pixels - np.array(rgb), axis=1)) for name, rgb in COLOURS.items()}
    nearest = min(distances, key=distances.__getitem__)
    return nearest if distances[nearest] <= _MAX_COLOUR_DISTANCE else None


def _shape(mask: np.ndarray) -> str | None:
    """The ideal shape, of the same area and centroid, with the best intersection over union."""
    offsets = np.argwhere(mask)
    area = len(offsets)
    y, x = (offsets - offsets.mean(axis=0)).T
    side = (2 * area) ** 0.5  # of an upright triangle as wide as it is tall
    inside = {
        "circle": x**2 + y**2 <= area / np.pi,
        "square": np.maximum(abs(x), abs(y)) <= area**0.5 / 2,
        "triangle": (y <= side / 3) & (2 * abs(x) <= y + 2 * side / 3),
    }
    best = max(inside, key=lambda name: inside[name].sum())
    shared = inside[best].sum()
    return best if shared / (2 * area - shared) >= _MIN_OVERLAP else None


def _direction(masks: list[np.ndarray]) -> str | None:
    path = np.array([np.argwhere(mask).mean(axis=0)[::-1] for mask in masks])
    progress = {name: (path[-1] - path[0]) @ step for name, step in DIRECTIONS.items()}
    best = max(progress, key=progress.__getitem__)
    sideways = (np.sum((path[-1] - path[0]) ** 2) - progress[best] ** 2).clip(min=0) ** 0.5
    length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    needed = max(_MIN_TRAVEL * min(masks[0].shape), _MIN_STRAIGHTNESS * length, 2 * sideways)
    return best if progress[best] >= needed else None
