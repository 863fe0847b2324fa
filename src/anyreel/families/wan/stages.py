"""A loaded Wan model: encode, denoise, decode."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from anyreel.checkpoints import load_component, load_model
from anyreel.families.base import Execution, Monitor, Sample, to_pixels
from anyreel.families.loading import LoadProgress
from anyreel.families.wan import attention
from anyreel.families.wan.decoder import decode
from anyreel.families.wan.family import uses_guidance
from anyreel.families.wan.text import TextEncoder
from anyreel.media import allocate_frames
from anyreel.optimize.float16 import widen_linears
from anyreel.settings import Request

if TYPE_CHECKING:
    from anyreel.families.wan.family import WanFamily

_BRANCHES = ("cond", "uncond")


class WanStages:
    def __init__(self, family: "WanFamily", execution: Execution, monitor: Monitor) -> None:
        self.family, self.device = family, execution.device
        checkpoint, place = family.checkpoint, execution.device.torch_device
        progress = LoadProgress(checkpoint, ["text_encoder", "transformer", "vae"], monitor)
        self.text_encoder = TextEncoder(checkpoint, execution, progress)

        def load(name: str, dtype: torch.dtype) -> Any:
            component = checkpoint.components[name]
            float64 = execution.device.supports.float64
            return load_model(component, dtype=dtype, device=place, float64=float64, on_progress=progress.of(component))

        self.transformer = load("transformer", execution.dtype)
        self.activation_dtype = execution.dtype
        if execution.dtype == torch.float16:
            widen_linears(self.transformer)
            self.activation_dtype = torch.float32
        attention.install(self.transformer, execution.attention)
        self.vae = load("vae", execution.vae_dtype)
        self.scheduler = load_component(checkpoint.components["scheduler"])

    def __call__(self, request: Request, monitor: Monitor) -> Sample:
        assert request.num_frames and request.height and request.width
        # Allocated first, so that a lack of room shows before the work and not after it.
        frames = allocate_frames((request.num_outputs, request.num_frames, request.height, request.width, 3))
        texts = self._encode(request, monitor)
        latents = torch.cat([self._denoise(request, output, texts, monitor) for output in range(request.num_outputs)])
        self._decode(latents, frames, monitor)
        return Sample(frames, latents)

    def _encode(self, request: Request, monitor: Monitor) -> tuple[Tensor, ...]:
        """One embedding for each guidance branch."""
        prompts = [request.prompt or "", *([request.negative_prompt or ""] if uses_guidance(request) else [])]
        monitor.advance("encode", 0, len(prompts))
        length = request.pipeline_options.get("max_sequence_length", attention.TEXT_TOKENS)
        texts = self.text_encoder(prompts, length, monitor).to(self.activation_dtype)
        monitor.check_finite(texts, "the prompt's embedding")
        monitor.advance("encode", len(prompts), len(prompts))
        return texts.split(1)

    def _denoise(self, request: Request, output: int, texts: tuple[Tensor, ...], monitor: Monitor) -> Tensor:
        assert request.seed is not None
        place = self.device.torch_device
        # Schedulers use float64 and linear algebra freely, which the smaller backends lack.
        home = place if self.device.supports.float64 else torch.device("cpu")
        shift = {self.family.shift_option: request.flow_shift} if self.family.shift_option else {}
        scheduler = type(self.scheduler).from_config(self.scheduler.config, **shift)
        scheduler.set_timesteps(request.num_inference_steps, device=home)
        scheduler.set_begin_index(0)
        steps = len(scheduler.timesteps)
        # Noise comes from the CPU, so that a seed means the same video on every device.
        generator = torch.Generator().manual_seed(request.seed + output)
        latents = torch.randn((1, *self.family.latent_shape(request)), generator=generator).to(home)
        noisy_steps = {"generator": generator} if scheduler.config.get("stochastic_sampling") else {}

        def advance(done: float) -> None:
            monitor.advance("denoise", output * steps + done, request.num_outputs * steps)

        advance(0)
        with self._counting_blocks(len(texts), advance):
            for step, timestep in enumerate(scheduler.timesteps):
                inputs = latents.to(place, self.activation_dtype), self.device.put(timestep.expand(1))
                velocities = []
                for branch, text in zip(_BRANCHES, texts, strict=False):
                    with self.transformer.cache_context(branch, step_index=step, num_inference_steps=steps):
                        velocities.append(self.transformer(*inputs, text, return_dict=False)[0].to(home, torch.float32))
                velocity = velocities[0]
                if uses_guidance(request):
                    velocity = velocities[1] + request.guidance_scale * (velocity - velocities[1])
                latents = scheduler.step(velocity, timestep, latents, return_dict=False, **noisy_steps)[0]
                monitor.check_finite(latents, f"the latents after step {step + 1} of {steps}")
                advance(step + 1)
        return latents.cpu()

    @contextmanager
    def _counting_blocks(self, branches: int, advance: Callable[[float], None]) -> Iterator[None]:
        """Report before each block, since one step can take minutes on a CPU."""
        per_step, finished = branches * len(self.transformer.blocks), 0

        def before_block(*_: object) -> None:
            nonlocal finished
            if finished % per_step:
                advance(finished / per_step)
            finished += 1

        with ExitStack() as hooks:
            for block in self.transformer.blocks:
                hooks.enter_context(block.register_forward_pre_hook(before_block))
            yield

    def _decode(self, latents: Tensor, frames: np.ndarray, monitor: Monitor) -> None:
        outputs, length = frames.shape[:2]
        monitor.advance("decode", 0, outputs * length)
        for output in range(outputs):
            done = 0
            for pictures in decode(self.vae, latents[output : output + 1]):
                monitor.check_finite(pictures, f"decoded frame {done + 1}")
                frames[output, done : done + len(pictures)] = to_pixels(pictures)
                done += len(pictures)
                monitor.advance("decode", output * length + done, outputs * length)
