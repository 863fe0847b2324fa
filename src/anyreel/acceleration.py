"""`accelerate`: our speed for a pipeline that the user loaded and goes on calling."""

import logging
from dataclasses import asdict
from functools import cache
from typing import Any

from torch import nn

from anyreel.config import Given, gather
from anyreel.errors import SettingsError, UnsupportedError
from anyreel.families.attention_setup import AttentionSetup
from anyreel.families.denoisers import check_denoiser, find_denoisers, speed_up
from anyreel.kernels import select_kernel
from anyreel.settings import EngineSettings

logger = logging.getLogger(__name__)

_SETTINGS = ("attention", "attention_options", "attention_precision", "attention_kernel")


def accelerate(pipeline: Any, **settings: Any) -> dict[str, Any]:
    """Speed up a Diffusers pipeline, or a bare denoiser, in place. Returns a report of what was replaced.

    Takes the `attention*` settings. Calling it again replaces the earlier choice. Place the pipeline on its device
    first, so that a kernel that cannot run there is refused here.
    """
    given = Given.of(settings, "argument")
    if others := [name for name in given.values if name not in _SETTINGS]:
        raise SettingsError(
            f"accelerate does not take {others[0]}: it takes {', '.join(_SETTINGS)}. Set the rest on the pipeline."
        )
    setup = AttentionSetup.from_settings(gather(None, given).parse(EngineSettings))
    denoisers = _denoisers(pipeline)
    # Everything is checked before anything is changed.
    for denoiser in denoisers.values():
        check_denoiser(denoiser, setup)
    kernels = {name: _kernel(pipeline, denoiser, setup) for name, denoiser in denoisers.items()}
    for caution in setup.cautions():
        logger.warning(caution)
    replaced = {
        name: {"class": type(denoiser).__name__, "replaced": speed_up(denoiser, setup, _warn_once)}
        | {"kernel": kernels[name]}
        for name, denoiser in denoisers.items()
    }
    return {"attention": setup.describe(), "components": replaced}


def _denoisers(pipeline: Any) -> dict[str, nn.Module]:
    if isinstance(pipeline, nn.Module):
        found = {"model": pipeline}
    elif hasattr(pipeline, "components"):
        found = find_denoisers(pipeline)
    else:
        raise SettingsError(f"accelerate takes a Diffusers pipeline or a denoiser, not a {type(pipeline).__name__}.")
    if not found:
        raise UnsupportedError(f"This {type(pipeline).__name__} has no transformer or UNet. Pass its denoiser itself.")
    return {name: getattr(denoiser, "_orig_mod", denoiser) for name, denoiser in found.items()}


def _kernel(pipeline: Any, denoiser: nn.Module, setup: AttentionSetup) -> dict[str, Any]:
    """The kernel that a long sequence will get. Each real call chooses again, for its own shape."""
    weight = max(denoiser.parameters(), key=lambda parameter: parameter.numel())
    device = getattr(pipeline, "_execution_device", weight.device)
    head_dim = getattr(getattr(denoiser, "config", None), "attention_head_dim", None)
    problem = setup.problem(device, weight.dtype, 16384, 8, head_dim if isinstance(head_dim, int) else 64)
    return asdict(select_kernel(problem, setup.kernel))


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
