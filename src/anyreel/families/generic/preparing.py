"""Loads a Diffusers pipeline and makes it ready for its device and speed settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyreel.checkpoints import Checkpoint, Component, load_pipeline
from anyreel.families.base import Execution
from anyreel.families.denoisers import find_denoisers, is_denoiser, speed_up, speed_up_decoder
from anyreel.optimize.float16 import widen_linears
from anyreel.optimize.linears import load_with_linears
from anyreel.optimize.quantize import convert_linears


def prepare_pipeline(
    checkpoint: Checkpoint, execution: Execution, on_progress: Callable[[int, int], None], warn: Callable[[str], None]
) -> Any:
    pipeline = load_pipeline(
        checkpoint,
        dtype=execution.dtype,
        vae_dtype=execution.vae_dtype,
        load_instead=partial(_load_quantized, execution),
        on_progress=on_progress,
    )
    pipeline.set_progress_bar_config(disable=True)
    # UNets were trained in float16. Transformers were trained in bfloat16, and their activations can overflow it.
    widened = execution.dtype == torch.float16 and "transformer" in checkpoint.components
    for name, component in pipeline.components.items():
        if isinstance(component, nn.Module):
            component._apply(execution.device.put)
            if widened and _is_large(name):
                widen_linears(component)
    for denoiser in find_denoisers(pipeline).values():
        convert_linears(denoiser, None)
        if type(denoiser).__name__.startswith("UNet2D") and execution.device.defaults().vae_channels_last:
            denoiser.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        speed_up(
            denoiser,
            execution.speedups,
            execution.device,
            scheduler=lambda: pipeline.scheduler,
            warn=warn,
            attention_dtype=torch.float16 if widened else None,
        )
        cast = partial(_cast_latents, torch.float32 if widened else execution.dtype)
        denoiser.register_forward_pre_hook(cast, with_kwargs=True)
    speed_up_decoder(pipeline)
    return pipeline


def _is_large(name: str) -> bool:
    return is_denoiser(name) or name.startswith("text_encoder")


def _load_quantized(execution: Execution, component: Component) -> nn.Module | None:
    quantize = execution.speedups.quantize
    if quantize is None or not _is_large(component.name):
        return None
    return load_with_linears(component, device=execution.device, dtype=execution.dtype, quantize=quantize)


def _cast_latents(dtype: torch.dtype, denoiser: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Latents that a pipeline drew or encoded in float32 must still suit a narrower denoiser."""

    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    named = {name: cast(kwargs[name]) for name in ("sample", "hidden_states") if name in kwargs}
    return (*map(cast, args[:1]), *args[1:]), kwargs | named
