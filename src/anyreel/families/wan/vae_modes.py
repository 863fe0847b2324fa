"""What the full VAE and the tiny decoder share: the state of torch in which they run, and their latents' scale."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from anyreel.kernels.numerics import without_autocast
from anyreel.platforms import Device


def computed(frames: Iterator[Tensor], device: Device) -> Iterator[Tensor]:
    """`frames`, each computed without gradients, autocast or a search for the best convolution."""
    while True:
        # Entered for each frame, so that none of it holds while the caller's code runs.
        with (
            device.inference_mode(),
            without_autocast(device.torch_device),
            device.platform.without_convolution_search(),
        ):
            frame = next(frames, None)
        if frame is None:
            return
        yield frame


def denormalised(latents: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """For latents [..., channels, frames, h, w]. In float32 at least."""
    offset, factor = (torch.tensor(values, device=latents.device).view(-1, 1, 1, 1) for values in (mean, std))
    return latents * factor + offset
