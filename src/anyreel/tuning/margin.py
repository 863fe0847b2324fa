"""PSNR, and how much of a measured mean can be counted on for other prompts."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import numpy as np

# Rounding to 8 bits alone costs about this much, and one identical clip must not outweigh several bad ones.
MAX_PSNR = 60.0
FUTURE_CLIPS = 20
# Student's t, one-sided at 95%, from one degree of freedom up. Beyond the table, its last entry errs on the safe side.
_T = (6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812, 1.796)


def psnr(frames: np.ndarray, exact: np.ndarray) -> float:
    """In dB over a whole uint8 clip, at most MAX_PSNR. Reads a frame at a time, since a clip may be on disk."""
    error = fmean(float(np.square(a.astype(np.float32) - b).mean()) for a, b in zip(frames, exact, strict=True))
    return min(MAX_PSNR, 10 * math.log10(255**2 / error)) if error else MAX_PSNR


def floor(psnrs: Sequence[float]) -> float:
    """What the mean of FUTURE_CLIPS more clips exceeds with 95% confidence: a normal sample's prediction bound."""
    return fmean(psnrs) - width(len(psnrs)) * stdev(psnrs)


def width(clips: int) -> float:
    """How far the floor lies under the mean of this many clips, in standard deviations."""
    return _T[min(clips - 1, len(_T)) - 1] * math.sqrt(1 / clips + 1 / FUTURE_CLIPS)
