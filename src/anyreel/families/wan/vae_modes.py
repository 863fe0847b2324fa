"""The state of torch in which a VAE runs."""

from collections.abc import Iterator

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
