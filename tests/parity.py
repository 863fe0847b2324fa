"""What it means to match stock Diffusers."""

import numpy as np


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def psnr(actual, expected):
    error = np.mean((actual.astype(np.float64) - expected) ** 2)
    return 10 * np.log10(255**2 / error) if error else np.inf


def pixels(values):
    return (np.asarray(values) * 255).round().astype(np.uint8)


def assert_parity(result, latents, frames):
    assert frames.std() > 10, "flat frames would match anything"
    assert result.latents.shape == latents.shape
    assert result.frames.shape == frames.shape
    assert relative_error(result.latents, latents) <= 1e-4
    assert psnr(result.frames, frames) >= 50


def run_stock(pipeline, seed, **arguments):
    """The final latents and the uint8 frames [outputs, frames, height, width, 3] of a stock pipeline."""
    import torch

    last = {}

    def keep(pipeline, step, timestep, tensors):
        last.update(tensors)
        return {}

    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed)
    output = pipeline(generator=generator, output_type="np", callback_on_step_end=keep, **arguments)
    return last["latents"], pixels(output.frames if hasattr(output, "frames") else output.images[:, None])
