"""Loads a Diffusers pipeline, and keeps its models as a request's LoRAs and placement want them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyreel.checkpoints import Checkpoint, Component, load_pipeline
from anyreel.families.base import Execution, Job, Monitor
from anyreel.families.denoisers import is_denoiser, is_text_encoder, linear_groups, speed_up, speed_up_decoder
from anyreel.families.loading import LoadProgress, block_source, where_blocks_wait
from anyreel.families.profiles import profile_of
from anyreel.optimize.float16 import widen_linears
from anyreel.optimize.linears import block_linears
from anyreel.optimize.offload.blocks import Blocks
from anyreel.optimize.offload.loading import load_blocks
from anyreel.optimize.quantize import convert_linears


@dataclass(frozen=True)
class _Wanted:
    fingerprint: str  # of a model's weights, with the adapters that are merged into them
    in_blocks: bool  # whether we hold its blocks' weights. Otherwise its own class loads it, whole.


class PipelineParts:
    """The pipeline decides what runs when, so a model's blocks are placed as it is called."""

    def __init__(self, checkpoint: Checkpoint, execution: Execution) -> None:
        self._checkpoint, self._execution = checkpoint, execution
        # UNets were trained in float16. Transformers were trained in bfloat16, and their activations can overflow it.
        self._widened = execution.dtype == torch.float16 and "transformer" in checkpoint.components
        self._pipeline: Any = None
        self._loaded: dict[str, _Wanted] = {}
        self._blocks: dict[str, Blocks] = {}
        self._running: tuple[Job, Monitor] | None = None
        self._stage: str | None = None

    @contextmanager
    def prepared(self, job: Job, monitor: Monitor) -> Iterator[Any]:
        """The pipeline, for one request. Models that its LoRAs change are read again from their base weights."""
        checkpoint = job.adapters.apply_to(self._checkpoint)
        models = {name: part for name, part in checkpoint.components.items() if part.has_weights}
        wanted = {name: _Wanted(part.fingerprint, self._in_blocks(part, job)) for name, part in models.items()}
        self._running, self._stage = (job, monitor), None
        try:
            if self._pipeline is None or wanted != self._loaded:
                with torch.inference_mode(False), torch.no_grad():
                    self._load(checkpoint, wanted, monitor)
            yield self._pipeline
        finally:
            self._running = None
            for blocks in self._blocks.values():
                blocks.rest()

    def enter(self, stage: str, *_: object) -> None:
        """Make room for a stage's models, and place them. Unless the placement releases models, all are placed."""
        if stage == self._stage:
            return
        assert self._running is not None
        (job, monitor), missing = self._running, {}
        for name, blocks in self._blocks.items():
            source = block_source(self._execution, job, denoises=is_denoiser(name))
            if _stage_of(name) != stage and job.placement.release:
                blocks.release()
            elif not blocks.is_placed(source):
                blocks.release()
                missing[name] = source
            elif _stage_of(name) != stage:
                blocks.rest()
        if job.placement.release or missing:
            self._execution.device.release_memory()
        if missing:
            progress = LoadProgress(self._checkpoint, list(missing), monitor)
            for name, source in missing.items():
                self._blocks[name].place(source, progress.of(self._checkpoint.components[name]))
        self._stage = stage

    def _in_blocks(self, component: Component, job: Job) -> bool:
        if not _is_large(component.name):
            return False
        if self._execution.speedups.quantize:
            return True
        moves = job.placement.release or where_blocks_wait(job, denoises=is_denoiser(component.name)) != "device"
        return (moves or bool(profile_of(component.class_name))) and not component.config.get("quantization_config")

    def _load(self, checkpoint: Checkpoint, wanted: dict[str, _Wanted], monitor: Monitor) -> None:
        execution = self._execution
        kept = {name: getattr(self._pipeline, name, None) for name in wanted if self._loaded.get(name) == wanted[name]}
        for name in self._blocks.keys() - kept.keys():
            self._blocks.pop(name).release()
        if self._pipeline is not None:
            self._pipeline, self._loaded = None, {}
            execution.device.release_memory(collect_garbage=True)

        def load_instead(component: Component) -> Any:
            if component.name in kept:
                return kept[component.name]
            return self._load_but_for_blocks(component) if wanted[component.name].in_blocks else None

        pipeline = load_pipeline(
            checkpoint,
            dtype=execution.dtype,
            vae_dtype=execution.vae_dtype,
            load_instead=load_instead,
            on_progress=lambda done, total: monitor.advance("load", done, total),
        )
        pipeline.set_progress_bar_config(disable=True)
        for name, model in pipeline.components.items():
            if isinstance(model, nn.Module) and name not in kept:
                self._ready(name, model)
        speed_up_decoder(pipeline)
        self._pipeline, self._loaded = pipeline, wanted

    def _load_but_for_blocks(self, component: Component) -> nn.Module:
        execution, quantize = self._execution, self._execution.speedups.quantize
        # Only in a profiled model do we know that no layer is looked into, and so may be packed unasked.
        groups = linear_groups if profile_of(component.class_name) else block_linears if quantize else lambda _: {}
        model, self._blocks[component.name] = load_blocks(
            component,
            device=execution.device,
            dtype=execution.dtype,
            quantize=quantize,
            warn=self._warn,
            groups=groups,
            widen=self._widened,
        )
        model.register_forward_pre_hook(partial(self.enter, _stage_of(component.name)))
        return model

    def _ready(self, name: str, model: nn.Module) -> None:
        execution, blocks = self._execution, self._blocks.get(name)
        if blocks is None:
            model._apply(execution.device.put)
            if self._widened and _is_large(name):
                widen_linears(model)
        if not is_denoiser(name):
            return
        convert_linears(model, None)
        if type(model).__name__.startswith("UNet2D") and execution.device.defaults().vae_channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            if blocks is not None:
                blocks.channels_last = True
        speed_up(
            model,
            execution.speedups,
            execution.device,
            scheduler=lambda: self._pipeline.scheduler,
            warn=self._warn,
            attention_dtype=torch.float16 if self._widened else None,
        )
        cast = partial(_cast_latents, torch.float32 if self._widened else execution.dtype)
        model.register_forward_pre_hook(cast, with_kwargs=True)

    def _warn(self, message: str) -> None:
        assert self._running is not None
        self._running[1].warn(message)


def _stage_of(name: str) -> str:
    return "denoise" if is_denoiser(name) else "encode"


def _is_large(name: str) -> bool:
    return is_denoiser(name) or is_text_encoder(name)


def _cast_latents(dtype: torch.dtype, denoiser: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Latents that a pipeline drew or encoded in float32 must still suit a narrower denoiser."""

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    named = {name: cast(kwargs[name]) for name in ("sample", "hidden_states") if name in kwargs}
    return (*map(cast, args[:1]), *args[1:]), kwargs | named
