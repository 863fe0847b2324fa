"""One video's way from noise to latents, as far as it has come."""

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from anyreel.families.schedulers import fresh_scheduler
from anyreel.families.wan import few_step
from anyreel.settings import Request

if TYPE_CHECKING:
    from anyreel.families.wan.family import WanFamily


class Sampling:
    def __init__(self, family: "WanFamily", request: Request, seed: int, stored: Any, home: torch.device) -> None:
        """`stored` is the checkpoint's scheduler, and `home` the device on which the latents are stepped."""
        assert request.num_inference_steps
        # Noise comes from the CPU, so that a seed means the same video on every device.
        self._generator = torch.Generator().manual_seed(seed)
        shape, sampler = (1, *family.latent_shape(request)), family.sampler(request.pipeline_options)
        self.scheduler: Any
        if sampler == "scheduler":
            self.scheduler = fresh_scheduler(stored, family.shift_option, request.flow_shift)
            self.scheduler.set_timesteps(request.num_inference_steps, device=home)
            self.scheduler.set_begin_index(0)
            noise = torch.randn(shape, generator=self._generator)
        else:
            from_image = family.variant.conditioning == "channels"
            self.scheduler = (
                few_step.dmd() if sampler == "dmd" else few_step.rcm(request.num_inference_steps, from_image)
            )
            noise = self.scheduler.sigmas[0] * self.scheduler.noise(shape, self._generator)
        self.latents, self.step, self.steps = noise.to(home), 0, len(self.scheduler.timesteps)
        self._adds_noise = "generator" in inspect.signature(self.scheduler.step).parameters

    @property
    def timestep(self) -> Tensor:
        timestep: Tensor = self.scheduler.timesteps[self.step]
        return timestep

    def advance(self, velocity: Tensor) -> None:
        noise = {"generator": self._generator} if self._adds_noise else {}
        self.latents = self.scheduler.step(velocity, self.timestep, self.latents, return_dict=False, **noise)[0]
        self.step += 1

    def snapshot(self) -> dict[str, Any]:
        # A multistep scheduler keeps its history in plain attributes; the rest follows from its config.
        history = {name: value for name, value in vars(self.scheduler).items() if _is_history(value)}
        return {"step": self.step, "latents": self.latents, "noise": self._generator.get_state(), "scheduler": history}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.step, self.latents = snapshot["step"], snapshot["latents"]
        self._generator.set_state(snapshot["noise"])
        vars(self.scheduler).update(snapshot["scheduler"])


def _is_history(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_history, value))
    return value is None or (isinstance(value, int | float | Tensor) and not isinstance(value, np.generic))
