"""Finds the denoisers of a Diffusers pipeline and puts them on our attention."""

import re
from collections.abc import Callable
from typing import Any

from torch import nn

from anyreel.errors import UnsupportedError
from anyreel.families.attention_setup import AttentionSetup
from anyreel.families.generic.sdpa import intercept_sdpa
from anyreel.families.wan import attention as wan_attention

_DENOISER_NAME = re.compile(r"transformer|unet|controlnet|^(prior|decoder|dit)$")


def find_denoisers(pipeline: Any) -> dict[str, nn.Module]:
    components = pipeline.components.items()
    return {name: part for name, part in components if isinstance(part, nn.Module) and _DENOISER_NAME.search(name)}


def check_denoiser(denoiser: nn.Module, setup: AttentionSetup) -> None:
    if setup.method is not None and not wan_attention.fits(denoiser):
        raise UnsupportedError(
            f"Attention method {setup.method.name} needs to know how the model lays out its tokens, and for this "
            f"{type(denoiser).__name__} anyreel does not. Use attention 'dense'."
        )


def speed_up(denoiser: nn.Module, setup: AttentionSetup, warn: Callable[[str], None]) -> str:
    """Change `denoiser` in place, and say how."""
    check_denoiser(denoiser, setup)
    if wan_attention.fits(denoiser):
        wan_attention.install(denoiser, setup)
        return "attention processors"
    intercept_sdpa(denoiser, setup, warn)
    return "SDPA calls"
