"""The samplers of distilled models, which predict the clean video and add fresh noise for the next level."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

#: The step counts that each sampler can take. The last is the default.
STEPS = {"dmd": (3,), "rcm": (1, 2, 3, 4)}

_DMD_TIMESTEPS = (1000, 757, 522)
_DMD_SHIFT = 8
_RCM_LATER_ANGLES = (1.5, 1.4, 1.0)


@dataclass
class FewStepSampler:
    """Has the part of a Diffusers scheduler's interface that the sampling loop uses."""

    timesteps: Tensor
    sigmas: list[float]
    frames_first: bool  # the order in which the sampler's authors draw noise, so that a seed means the same
    step_index: int = 0

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if not self.frames_first:
            return torch.randn(shape, generator=generator)
        batch, channels, frames, *size = shape
        return torch.randn((batch, frames, channels, *size), generator=generator).transpose(1, 2).contiguous()

    def step(
        self, velocity: Tensor, timestep: Tensor, latents: Tensor, generator: torch.Generator, return_dict: bool
    ) -> tuple[Tensor]:
        clean = latents - self.sigmas[self.step_index] * velocity
        self.step_index += 1
        if self.step_index == len(self.sigmas):
            return (clean,)
        return (clean.lerp(self.noise(clean.shape, generator).to(clean.device), self.sigmas[self.step_index]),)


def dmd() -> FewStepSampler:
    """FastWan's. Its noise levels are the nearest entries of the shifted table that it was distilled on."""
    table = [_DMD_SHIFT * level / (1000 + (_DMD_SHIFT - 1) * level) for level in range(1, 1001)]
    sigmas = [min(table, key=lambda sigma: abs(1000 * sigma - timestep)) for timestep in _DMD_TIMESTEPS]
    return FewStepSampler(torch.tensor(_DMD_TIMESTEPS), sigmas, frames_first=True)


def rcm(steps: int, from_image: bool) -> FewStepSampler:
    """TurboWan's."""
    angles = (math.atan(200 if from_image else 80), *_RCM_LATER_ANGLES)[:steps]
    sigmas = [math.sin(angle) / (math.sin(angle) + math.cos(angle)) for angle in angles]
    return FewStepSampler(1000 * torch.tensor(sigmas), sigmas, frames_first=False)
