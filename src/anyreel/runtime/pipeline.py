"""Carries out one request: calls the pipeline for each output, inside the wrappers of its components."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyreel.errors import AnyreelError, GenerationError, SettingsError, UnsupportedError
from anyreel.media.images import Pixels
from anyreel.models.base import Model
from anyreel.optimize.compiling import compile_failure
from anyreel.optimize.convolutions import kernels_used
from anyreel.optimize.hooks import wrapped
from anyreel.parallel import ProcessGroup
from anyreel.platforms import Device, is_out_of_memory, tf32
from anyreel.runtime.components import Components
from anyreel.runtime.decoding import Decoding, DeferredVideo, audio_of, pictures_of, to_pixels
from anyreel.runtime.encoders import EncoderCache, cached_encoders
from anyreel.runtime.known import Holding
from anyreel.runtime.monitor import Monitor, check_finite
from anyreel.runtime.sampling import Sampling
from anyreel.runtime.spec import EngineConfig, RunSpec
from anyreel.runtime.state import Saver, map_tensors
from anyreel.settings import Request
from anyreel.vae.preview import Preview, normalised

_PIXEL_STATISTICS = ("pixel_mean", "pixel_std")


class Made(NamedTuple):
    latents: Tensor | None  # after the last step
    vae_latents: Tensor | None  # of a lone video, [channels, frames, h, w] as they were decoded
    outcomes: dict[str, Any]  # for the report


class Runtime:
    """A model on one rank, which stays loaded between requests."""

    def __init__(self, model: Model, config: EngineConfig, device: Device, group: ProcessGroup) -> None:
        self.model, self.config, self.device = model, config, device
        self.components = Components(model, config, device, group)
        self._cache = EncoderCache()
        self._preview: Preview | None = None

    def run(self, spec: RunSpec, monitor: Monitor, saver: Saver) -> Made:
        """Frames and sound go to the monitor's events."""
        request, components, self.model = spec.request, self.components, self.model.for_request(spec.request)
        decoding = Decoding(components, self._cache, spec, monitor)
        if self.model.is_known and request.height and request.width:  # so that a lack of room shows before the work
            decoding.reserve((request.num_outputs, request.num_frames or 1, request.height, request.width, 3))
        assert request.seed is not None
        seeds, batch = range(request.seed, request.seed + request.num_outputs), self.model.batch
        batches = [seeds[start : start + batch] for start in range(0, len(seeds), batch)]
        with ExitStack() as held:
            held.callback(components.close)
            held.enter_context(tf32(False))  # With it, float32 would not be exact.
            held.enter_context(torch.random.fork_rng(devices=[]))  # Each call seeds the global generator.
            state = saver.latest()
            is_denoised = len(state["calls"]) == len(batches) and state["calls"][-1]["decode"] is not None
            components.open(spec, monitor, denoises=not is_denoised)
            self._convolutions()  # Forget those of a request that failed.
            held.enter_context(cached_encoders(components, self._cache, monitor))
            preview = self._previewer(decoding, request) if spec.previews and not is_denoised else None
            sampling = Sampling(components, monitor, saver, state, len(batches), preview)
            calls, waiting = state["calls"], {}
            for index, own in enumerate(batches):
                if index < len(calls) and calls[index]["decode"] is not None:
                    sampling.skip_call(calls[index])
                    continue
                clips = self._call(index, batches, request, sampling, decoding, monitor)
                if calls[index]["audio"] is None:
                    for clip in clips:  # A list among the pipeline's options can ask for several for each seed.
                        decoding.put(clip, len(clip), len(clips) // len(own))
                else:  # Files need all the sound before their first frame.
                    for clip in clips:  # As pixels, NaN would pass for black.
                        check_finite(clip, "decoded frames")
                    waiting[index] = [to_pixels(clip) for clip in clips]
                del clips
            if sounds := [record["audio"] for record in calls if record["audio"] is not None]:
                decoding.audio = torch.cat([samples for samples, _ in sounds]), sounds[0][1]
            for index, (record, own) in enumerate(zip(calls, batches, strict=True)):
                if record["decode"] is not None:
                    decoding.stream(record["decode"], len(record["decode"][0]) // len(own))
                for pixels in waiting.get(index, ()):
                    frames = (torch.from_numpy(frame) / 255 for frame in pixels)
                    decoding.put(frames, len(pixels), len(waiting[index]) // len(own))
            decoding.finish()
        latents = [record["latents"] for record in calls if record["latents"] is not None]
        decoded = calls[0]["decode"][0] if calls[0]["decode"] else decoding.latents
        outcomes = self._outcomes(state, decoding, monitor)
        lone = decoded[0].cpu() if decoded is not None and len(calls) == len(decoded) == 1 else None
        return Made(torch.cat(latents) if latents else None, lone, outcomes)

    def _call(
        self,
        index: int,
        batches: list[range],
        request: Request,
        sampling: Sampling,
        decoding: Decoding,
        monitor: Monitor,
    ) -> list[Tensor]:
        """The clips that one call of the pipeline makes, or none if it leaves them to be decoded."""
        seeds, is_last, pipeline = batches[index], index == len(batches) - 1, self.components.pipeline()
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        arguments = self.model.arguments(request) | {"output_type": "np", "generator": generators[0]}
        if len(seeds) > 1:
            arguments |= {"generator": generators, "batch_size": len(seeds)}

        def encoded(calls: int) -> None:
            if "prompt" in arguments:
                monitor.advance("encode", calls, len(batches), sync=True)

        def before_decoding() -> None:
            sampling.end_step()
            if is_last:
                sampling.save("decoding", now=True)

        def keep_whole_latents(pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
            """Some pipelines step only a part of their latents, or put a given picture back afterwards."""
            record["latents"] = tensors.get("latents", record["latents"])
            return {}

        if self.model.denoiser and "callback_on_step_end" in self.model.parameters:
            arguments.setdefault("callback_on_step_end", keep_whole_latents)
        with (
            sampling.call(index, pipeline, generators, partial(encoded, index + 1)) as record,
            decoding.wrapping(pipeline, before_decoding),
        ):
            torch.default_generator.manual_seed(seeds[0])
            encoded(index)
            sampling.holding, known = self._holding(decoding, pipeline), self.components.spec.known
            decoding.carried = known.carried if known and known.head is None else None
            output = self._explained(pipeline, arguments, monitor)
            if sampling.holding:
                sampling.holding.check(sampling.last_stepped, decoding.latents)
            pictures, record["audio"] = pictures_of(output), audio_of(output, self.components)

        count = len(pictures.decode[0] if isinstance(pictures, DeferredVideo) else pictures)
        if record["latents"] is not None:
            record["latents"] = _by_output(record["latents"], count).cpu()
        if isinstance(pictures, DeferredVideo):
            loops = [{"steps": min(loop["steps"], self.components.loop.steps)} for loop in record["loops"]]
            record |= {"decode": map_tensors(Tensor.cpu, pictures.decode), "loops": loops}
            sampling.save("decoding" if is_last else f"the end of output {index + 1}", now=is_last)
            return []
        return list(pictures)

    def _explained(self, pipeline: Any, arguments: dict[str, Any], monitor: Monitor) -> Any:
        supports, name = self.device.supports, self.model.checkpoint.pipeline_class
        with ExitStack() as wrappers:
            wrappers.enter_context(_without_logged_tracebacks())
            if inspect.isfunction(inspect.getattr_static(pipeline, "check_inputs", None)):
                wrappers.enter_context(wrapped(pipeline, "check_inputs", _as_settings_error))
            if not (supports.float64 and supports.complex):
                wrappers.enter_context(_Float64Fallback(self.device))
            has_processor = hasattr(pipeline, "image_processor") or hasattr(pipeline, "video_processor")
            if torch.bfloat16 in (self.config.dtype, self.config.vae_dtype) and not has_processor:
                wrappers.enter_context(_NumpyFallback())
            try:
                return pipeline(**arguments)
            except Exception as error:
                ours = isinstance(error, AnyreelError | GenerationError) or error is monitor.callback_error
                if ours or is_out_of_memory(error):
                    raise
                raise GenerationError(
                    f"{name} failed with {type(error).__name__}: {error}\n"
                    "Check the request, and its pipeline_options, against that pipeline's documentation."
                ) from error

    @staticmethod
    def _encoded(decoding: Decoding, pipeline: Any, pixels: Tensor) -> Any:
        """The posterior of pictures or clips in [-1, 1], which is how most pipelines give them to their VAE."""
        mean, std = (torch.tensor(getattr(pipeline, name, 0.5)).view(-1, 1, 1, 1) for name in _PIXEL_STATISTICS)
        clip = (pixels.view(*pixels.shape[:2], -1, *pixels.shape[-2:]) / 2 + 0.5 - mean) / std
        return decoding.encode(None, clip.view_as(pixels)).latent_dist

    def _holding(self, decoding: Decoding, pipeline: Any) -> Holding | None:
        spec = self.components.spec
        if spec.known is None or not spec.known.encoded_frames:
            return None
        vae = self.components.parts[self.components.vae or ""]

        def encode(frames: Pixels) -> Tensor:
            clip = torch.tensor(frames).permute(3, 0, 1, 2)[None].contiguous() / 127.5 - 1
            latents: Tensor = self._encoded(decoding, pipeline, clip).mode()[0]
            return latents

        def normalise(latents: Tensor) -> Tensor:
            return normalised(latents.cpu().double().flatten(1), vae).view(latents.shape).float()

        return Holding(spec.known, self.model, spec.request, encode, normalise)

    def _previewer(self, decoding: Decoding, request: Request) -> Callable[[Tensor], np.ndarray]:
        components, unpack = self.components, self.model.unpack
        assert unpack is not None and components.vae is not None
        if self._preview is None:
            stored, module = components.stored[components.vae], components.parts[components.vae]
            self._preview = Preview.fit(partial(self._encoded, decoding, components.pipeline()), stored, module)
        preview = self._preview

        def middle_frame(latents: Tensor) -> np.ndarray:
            video = unpack(latents, request)
            return preview(video[:, video.shape[1] // 2 :])

        return middle_frame

    def _convolutions(self) -> dict[str, list[str]]:
        """The kernels of ours that each model's have run on since the last call."""
        models = {name: part for name, part in self.components.parts.items() if isinstance(part, torch.nn.Module)}
        return {name: kernels for name, model in models.items() if (kernels := kernels_used(model))}

    def _outcomes(self, state: dict[str, Any], decoding: Decoding, monitor: Monitor) -> dict[str, Any]:
        """What came of the linear layers, the convolutions, pinning, the step cache and the compiler."""
        speed, linears = self.config.speed, state["linears"]
        outcomes: dict[str, Any] = {"linears": linears}
        if routed := self._convolutions():
            outcomes["convolutions"] = routed
        if decoding.kernels:
            outcomes["decoder"] = decoding.kernels
        if decoding.uses_tf32:
            outcomes["decoder_tf32"] = True
        if self.components.unpinned:
            outcomes["unpinned_blocks"] = dict(self.components.unpinned)
        if speed.quantize and not any(row["format"] == speed.quantize for rows in linears.values() for row in rows):
            monitor.warn(
                f"The denoiser has no large linear layers, so quantize {speed.quantize} changed nothing in it."
            )
        if speed.step_cache:
            outcomes["skipped_steps"] = [record["skipped"] for record in state["calls"]]
            if not any(outcomes["skipped_steps"]):
                monitor.warn(f"step_cache {speed.step_cache} skipped no step. Raise it, or leave it out.")
        if speed.compile:
            denoisers = (self.components.parts[name] for name in self.components.denoisers)
            failure = next(filter(None, map(compile_failure, denoisers)), None)
            outcomes |= {"compiled": not failure} | ({"compile_failure": failure} if failure else {})
        return outcomes


def _by_output(latents: Tensor, count: int) -> Tensor:
    """Some pipelines step both guidance branches, and some step tokens or frames with no batch around them."""
    has_batch = latents.ndim > 2 and len(latents) in (count, 2 * count)
    return latents[:count] if has_batch else latents.unflatten(0, (count, -1))


@contextmanager
def _without_logged_tracebacks() -> Iterator[None]:
    """Each level of a modular pipeline's blocks logs whatever is raised through it, even a cancellation."""

    def is_news(record: logging.LogRecord) -> bool:
        return "Error in block" not in record.getMessage()

    logger = logging.getLogger("diffusers.modular_pipelines.modular_pipeline")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _as_settings_error(check: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return check(*args, **kwargs)
    except (ValueError, TypeError) as error:
        raise SettingsError(f"{type(check.__self__).__name__} refused the request: {error}") from error


class _Float64Fallback(TorchFunctionMode):
    """Computes in float32 whatever asks for float64, as Diffusers itself does on Apple's GPUs."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.view_as_complex, torch.polar, torch.complex) and not self.device.supports.complex:
            raise UnsupportedError(
                f"This model computes with complex numbers, which {self.device.name} lacks. Use device='cpu'."
            )
        if not self.device.supports.float64:
            func = Tensor.float if func is Tensor.double else func
            args = [_narrow(value) for value in args]
            kwargs = {name: _narrow(value) for name, value in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))


def _narrow(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.float64:
        return value.float()
    return torch.float32 if value is torch.float64 else value


class _NumpyFallback(TorchFunctionMode):
    """The oldest pipelines hand their pictures to NumPy as they are, and it has no bfloat16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.numpy and args[0].dtype == torch.bfloat16:
            args = (args[0].float(), *args[1:])
        return func(*args, **(kwargs or {}))
