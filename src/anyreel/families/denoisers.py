"""Finds the denoisers of a Diffusers pipeline and applies the speed settings to them."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from anyreel.errors import UnsupportedError
from anyreel.families.generic.sdpa import intercept_sdpa
from anyreel.families.speedups import Speedups
from anyreel.families.wan import block as wan
from anyreel.families.wan import decoder as wan_decoder
from anyreel.optimize.compiling import compile_blocks, compile_failure
from anyreel.optimize.linears import describe_linears
from anyreel.optimize.step_cache import cache_steps, take_skipped_steps
from anyreel.platforms import Device


def is_denoiser(component_name: str) -> bool:
    return re.search(r"transformer|unet|controlnet|^(prior|decoder|dit)$", component_name) is not None


def find_denoisers(pipeline: Any) -> dict[str, nn.Module]:
    components = pipeline.components.items()
    return {name: part for name, part in components if isinstance(part, nn.Module) and is_denoiser(name)}


def check_denoiser(denoiser: nn.Module, speedups: Speedups) -> None:
    kind = type(denoiser)
    if not wan.fits(denoiser):
        speedups.attention.require_dense(f"this {kind.__name__}")
    is_control = "Control" in kind.__name__ and "Transformer" not in kind.__name__
    if speedups.step_cache and (is_control or "timestep" not in inspect.signature(kind.forward).parameters):
        raise UnsupportedError(f"step_cache cannot follow the steps of a {kind.__name__}. Leave it out.")


def speed_up(
    denoiser: nn.Module,
    speedups: Speedups,
    device: Device,
    *,
    scheduler: Callable[[], Any],
    warn: Callable[[str], None],
    attention_dtype: torch.dtype | None = None,
) -> list[str]:
    """Change `denoiser` in place, and list what was replaced. A second call replaces the first one's choices."""
    check_denoiser(denoiser, speedups)
    if wan.fits(denoiser):
        replaced = wan.install(denoiser, speedups.attention, attention_dtype)
    else:
        intercept_sdpa(denoiser, speedups.attention, warn, attention_dtype)
        replaced = ["SDPA calls"]
    compile_blocks(denoiser, device if speedups.compile else None)
    cache_steps(denoiser, speedups.step_cache, scheduler)
    return replaced


def speed_up_decoder(pipeline: Any) -> bool:
    """Give the pipeline's autoencoder a faster `decode`, if we have one for it."""
    vae = getattr(pipeline, "vae", None)
    if not wan_decoder.fits(vae):
        return False
    wan_decoder.install(vae)
    return True


class Outcomes:
    """What the linear layers, the step cache and the compiler did, over the sampling loops of one request."""

    def __init__(self, denoisers: dict[str, nn.Module], speedups: Speedups) -> None:
        self._denoisers, self._speedups = denoisers, speedups
        self._skipped: list[list[int]] = []

    def end_loop(self) -> None:
        self._skipped.append(sorted(step for model in self._denoisers.values() for step in take_skipped_steps(model)))

    def summary(self, warn: Callable[[str], None]) -> dict[str, Any]:
        linears = {name: describe_linears(model) for name, model in self._denoisers.items()}
        summary: dict[str, Any] = {"linears": linears}
        quantize = self._speedups.quantize
        if quantize and not any(row["format"] == quantize for rows in linears.values() for row in rows):
            warn(f"The denoiser has no large linear layers, so quantize {quantize} changed nothing in it.")
        if self._speedups.step_cache:
            summary["skipped_steps"] = self._skipped
            if not any(self._skipped):
                warn(f"step_cache {self._speedups.step_cache} skipped no step. Raise it, or leave it out.")
        if self._speedups.compile:
            failures = [failure for model in self._denoisers.values() if (failure := compile_failure(model))]
            summary |= {"compiled": not failures} | ({"compile_failure": failures[0]} if failures else {})
        return summary
