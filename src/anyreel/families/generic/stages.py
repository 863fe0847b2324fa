"""A loaded Diffusers pipeline, called as it is and watched from outside."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from anyreel.checkpoints import Component, load_pipeline
from anyreel.errors import GenerationError, SettingsError, UnsupportedError
from anyreel.families.base import Execution, Monitor, Sample, to_pixels
from anyreel.families.denoisers import Outcomes, find_denoisers, is_denoiser, speed_up, speed_up_decoder
from anyreel.families.generic.narrowing import WithinDeviceTypes
from anyreel.families.generic.watching import StepWatcher, watch_truncation, wrapped
from anyreel.media import allocate_frames
from anyreel.optimize.linears import load_with_linears
from anyreel.optimize.quantize import convert_linears
from anyreel.settings import Request

if TYPE_CHECKING:
    from anyreel.families.generic.family import GenericFamily

# Only the small unconditional models take `batch_size`; the rest make one output at a time, in constant memory.
_BATCH = 16


class PipelineStages:
    def __init__(self, family: "GenericFamily", execution: Execution, monitor: Monitor) -> None:
        self.family, self.device, self.monitor = family, execution.device, monitor
        self.pipeline = load_pipeline(
            family.checkpoint,
            dtype=execution.dtype,
            vae_dtype=execution.vae_dtype,
            load_instead=partial(_load_quantized, execution),
            on_progress=lambda done, total: monitor.advance("load", done, total),
        )
        self.pipeline.set_progress_bar_config(disable=True)
        for component in self.pipeline.components.values():
            if isinstance(component, nn.Module):
                component._apply(self.device.put)
        self.denoisers, self.speedups = find_denoisers(self.pipeline), execution.speedups
        for denoiser in self.denoisers.values():
            convert_linears(denoiser, None)
            speed_up(
                denoiser,
                self.speedups,
                self.device,
                scheduler=lambda: self.pipeline.scheduler,
                warn=lambda message: self.monitor.warn(message),
            )
        speed_up_decoder(self.pipeline)
        self.scheduler = getattr(self.pipeline, "scheduler", None)

    def __call__(self, request: Request, monitor: Monitor) -> Sample:
        assert request.seed is not None
        self.monitor = monitor
        batch = _BATCH if "batch_size" in self.family.parameters else 1
        starts = range(0, request.num_outputs, batch)
        frames, latents, outcomes = None, [], Outcomes(self.denoisers, self.speedups)
        for call, start in enumerate(starts):
            seeds = range(request.seed + start, request.seed + min(start + batch, request.num_outputs))
            steps = StepWatcher(monitor, call, len(starts))
            pictures = _pictures(self._call(request, seeds, steps), monitor)
            outcomes.end_loop()
            if frames is None:
                frames = allocate_frames((request.num_outputs, *pictures.shape[1:]))
            for output, clip in enumerate(pictures, start):
                for index, picture in enumerate(clip):
                    monitor.check_finite(picture, f"decoded frame {index + 1}")
                    frames[output, index] = to_pixels(picture)
            length = pictures.shape[1]
            monitor.advance("decode", (start + len(seeds)) * length, request.num_outputs * length)
            if steps.latents is not None:
                latents.append(steps.latents.cpu())
        assert frames is not None
        for name, made in zip(("num_frames", "height", "width"), frames.shape[1:], strict=False):
            if (asked := getattr(request, name)) not in (None, made):
                monitor.warn(f"The pipeline made {name} {made} in place of {asked}.")
        return Sample(frames, torch.cat(latents) if latents else None, outcomes.summary(monitor.warn))

    def _call(self, request: Request, seeds: range, steps: StepWatcher) -> Any:
        pipeline, monitor = self.pipeline, self.monitor
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        arguments = self.family.arguments(request) | {"output_type": "np", "generator": generators[0]}
        if len(generators) > 1:
            arguments |= {"generator": generators, "batch_size": len(generators)}

        def decode(method: Callable[..., Any], vae: nn.Module, *args: Any, **kwargs: Any) -> Any:
            length = request.num_frames or 1
            monitor.advance("decode", steps.call * length, steps.calls * length)
            with self.device.platform.without_convolution_search():
                return _in_own_dtype(method, vae, *args, **kwargs)

        with ExitStack() as watches:
            if self.scheduler is not None:
                shift = {self.family.shift_option: request.flow_shift} if self.family.shift_option else {}
                pipeline.scheduler = type(self.scheduler).from_config(self.scheduler.config, **shift)
                watches.enter_context(wrapped(pipeline.scheduler, "step", steps))
                for denoiser in self.denoisers.values():
                    watches.enter_context(denoiser.register_forward_pre_hook(lambda *_: steps.tell(pipeline.scheduler)))
            for name, component in pipeline.components.items():
                if component is not None and "tokenizer" in name and not isinstance(component, nn.Module):
                    watches.enter_context(wrapped(component, "__call__", watch_truncation(monitor)))
                elif name == "vae" and hasattr(component, "decode"):
                    watches.enter_context(wrapped(component, "decode", decode))
                    watches.enter_context(wrapped(component, "encode", _in_own_dtype))
            if inspect.isfunction(inspect.getattr_static(pipeline, "check_inputs", None)):
                watches.enter_context(wrapped(pipeline, "check_inputs", _as_settings_error))
            if not (self.device.supports.float64 and self.device.supports.complex):
                watches.enter_context(WithinDeviceTypes(self.device))
            if "prompt" in arguments:
                monitor.advance("encode", steps.call, steps.calls)
            return pipeline(**arguments)


def _load_quantized(execution: Execution, component: Component) -> nn.Module | None:
    quantize = execution.speedups.quantize
    if quantize is None or not (is_denoiser(component.name) or component.name.startswith("text_encoder")):
        return None
    return load_with_linears(component, device=execution.device, dtype=execution.dtype, quantize=quantize)


def _in_own_dtype(method: Callable[..., Any], vae: Any, *args: Any, **kwargs: Any) -> Any:
    """Most pipelines assume that the autoencoder shares the denoiser's dtype."""
    cast = [x.to(vae.dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]
    return method(vae, *cast, **kwargs)


def _as_settings_error(check: Callable[..., Any], pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return check(pipeline, *args, **kwargs)
    except (ValueError, TypeError) as error:
        raise SettingsError(f"{type(pipeline).__name__} refused the request: {error}") from error


def _pictures(output: Any, monitor: Monitor) -> Tensor:
    """A pipeline's output as [outputs, frames, height, width, 3] in [0, 1]."""
    if any(getattr(output, "nsfw_content_detected", None) or ()):
        raise GenerationError("The checkpoint's safety checker blacked out the picture. Try another prompt or seed.")
    found = (getattr(output, name, None) for name in ("frames", "videos", "video", "images"))
    values = next((value for value in found if value is not None), None)
    pictures = torch.as_tensor(np.asarray(values if values is not None else ()))
    if pictures.ndim == 4:
        pictures = pictures.unsqueeze(1)
    if pictures.ndim != 5 or pictures.shape[-1] not in (1, 3, 4):
        raise UnsupportedError(f"The pipeline's {type(output).__name__} holds no pictures that anyreel can read.")
    if pictures.shape[-1] == 4:
        monitor.warn("The model's alpha channel is dropped: results are RGB.")
    if pictures.dtype == torch.uint8:
        pictures = pictures / 255
    return pictures[..., :3].expand(-1, -1, -1, -1, 3)
