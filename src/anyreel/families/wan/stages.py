"""A loaded Wan model: encode, denoise, decode."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from anyreel.checkpoints import load_component, load_model
from anyreel.families.base import Execution, Monitor, Sample, to_pixels
from anyreel.families.denoisers import Outcomes, speed_up
from anyreel.families.loading import LoadProgress
from anyreel.families.schedulers import fresh_scheduler
from anyreel.families.wan.attention import TEXT_TOKENS
from anyreel.families.wan.block import fuse_linears
from anyreel.families.wan.decoder import Decoder
from anyreel.families.wan.family import uses_guidance
from anyreel.families.wan.text import TextEncoder
from anyreel.media import allocate_frames
from anyreel.optimize.float16 import widen_linears
from anyreel.optimize.linears import load_with_linears
from anyreel.settings import Request

if TYPE_CHECKING:
    from anyreel.families.wan.family import WanFamily

_BRANCHES = ("cond", "uncond")


class WanStages:
    def __init__(self, family: "WanFamily", execution: Execution, monitor: Monitor) -> None:
        self.family, self.device = family, execution.device
        checkpoint = family.checkpoint
        progress = LoadProgress(checkpoint, ["text_encoder", "transformer", "vae"], monitor)
        self.text_encoder = TextEncoder(checkpoint, execution, progress)
        self.transformer: Any = load_with_linears(
            checkpoint.components["transformer"],
            device=self.device,
            dtype=execution.dtype,
            quantize=execution.speedups.quantize,
            groups=fuse_linears,
            on_progress=progress.of(checkpoint.components["transformer"]),
        )
        # Under float16 only the matrix products are that narrow: what lies between them would overflow.
        narrow = execution.dtype == torch.float16
        self.activation_dtype = torch.float32 if narrow else execution.dtype
        if narrow:
            widen_linears(self.transformer)
        self.speedups = execution.speedups
        speed_up(
            self.transformer,
            self.speedups,
            self.device,
            scheduler=lambda: self.scheduler,
            warn=monitor.warn,
            attention_dtype=torch.float16 if narrow else None,
        )
        vae, place = checkpoint.components["vae"], self.device.torch_device
        stock_vae = load_model(vae, dtype=execution.vae_dtype, device=place, on_progress=progress.of(vae))
        self.decoder = Decoder(stock_vae, self.device)
        self.scheduler = self.stored_scheduler = load_component(checkpoint.components["scheduler"])

    def __call__(self, request: Request, monitor: Monitor) -> Sample:
        assert request.num_frames and request.height and request.width
        # Allocated first, so that a lack of room shows before the work and not after it.
        frames = allocate_frames((request.num_outputs, request.num_frames, request.height, request.width, 3))
        texts = self._encode(request, monitor)
        outcomes, denoised = Outcomes({"transformer": self.transformer}, self.speedups), []
        for output in range(request.num_outputs):
            denoised.append(self._denoise(request, output, texts, monitor))
            outcomes.end_loop()
        latents = torch.cat(denoised)
        self._decode(latents, frames, monitor)
        return Sample(frames, latents, outcomes.summary(monitor.warn))

    def _encode(self, request: Request, monitor: Monitor) -> list[Tensor]:
        """One embedding for each guidance branch."""
        prompts = [request.prompt or "", *([request.negative_prompt or ""] if uses_guidance(request) else [])]
        length = request.pipeline_options.get("max_sequence_length", TEXT_TOKENS)
        texts: list[Tensor] = []
        monitor.advance("encode", 0, len(prompts))
        for prompt in prompts:
            texts.append(self.text_encoder(prompt, length, monitor).to(self.activation_dtype))
            monitor.check_finite(texts[-1], "the prompt's embedding")
            monitor.advance("encode", len(texts), len(prompts))
        return texts

    def _denoise(self, request: Request, output: int, texts: list[Tensor], monitor: Monitor) -> Tensor:
        assert request.seed is not None
        place = self.device.torch_device
        # Schedulers use float64 and linear algebra freely, which the smaller backends lack.
        home = place if self.device.supports.float64 else torch.device("cpu")
        scheduler = self.scheduler = fresh_scheduler(
            self.stored_scheduler, self.family.shift_option, request.flow_shift
        )
        scheduler.set_timesteps(request.num_inference_steps, device=home)
        scheduler.set_begin_index(0)
        steps = len(scheduler.timesteps)
        # Noise comes from the CPU, so that a seed means the same video on every device.
        generator = torch.Generator().manual_seed(request.seed + output)
        latents = torch.randn((1, *self.family.latent_shape(request)), generator=generator).to(home)
        noisy_steps = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}

        def advance(done: float) -> None:
            monitor.advance("denoise", output * steps + done, request.num_outputs * steps)

        advance(0)
        for step, timestep in enumerate(scheduler.timesteps):
            with self._counting_blocks(step, len(texts), advance):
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
    def _counting_blocks(self, step: int, branches: int, advance: Callable[[float], None]) -> Iterator[None]:
        """Report before each block, since one step can take minutes on a CPU."""
        per_step, finished = branches * len(self.transformer.blocks), 0

        def before_block(*_: object) -> None:
            nonlocal finished
            if finished:
                advance(step + finished / per_step)
            finished += 1

        with ExitStack() as hooks:
            for block in self.transformer.blocks:
                hooks.enter_context(block.register_forward_pre_hook(before_block))
            yield

    def _decode(self, latents: Tensor, frames: np.ndarray, monitor: Monitor) -> None:
        outputs, length = frames.shape[:2]
        monitor.advance("decode", 0, outputs * length)
        for output in range(outputs):
            for index, picture in enumerate(self.decoder(self.decoder.denormalise(latents[output]))):
                monitor.check_finite(picture, f"decoded frame {index + 1}")
                frames[output, index] = to_pixels(picture * 0.5 + 0.5)
                monitor.advance("decode", output * length + index + 1, outputs * length)
