"""How close a clip is to the exact run with the same seed. Clips are uint8 `[frames, height, width, 3]`."""

import math

import numpy as np
from skimage.metrics import peak_signal_noise_ratio, structural_similarity


def psnr(frames: np.ndarray, exact: np.ndarray) -> float:
    """Peak signal-to-noise ratio over the whole clip, in dB; infinite when the two are identical."""
    _check(frames, exact)
    return math.inf if np.array_equal(frames, exact) else float(peak_signal_noise_ratio(exact, frames))


def ssim(frames: np.ndarray, exact: np.ndarray) -> float:
    """Structural similarity, averaged over frames and channels."""
    _check(frames, exact)
    return float(np.mean([structural_similarity(a, b, channel_axis=-1) for a, b in zip(frames, exact, strict=True)]))


def _check(frames: np.ndarray, exact: np.ndarray) -> None:
    if frames.shape != exact.shape or frames.ndim != 4 or not frames.dtype == exact.dtype == np.uint8:
        raise ValueError(
            "Expected two uint8 clips of one shape, [frames, height, width, 3], not "
            f"{frames.dtype} {list(frames.shape)} and {exact.dtype} {list(exact.shape)}."
        )
