"""Runs a module whose weights stay where they are stored, by bringing them over for one call at a time."""

from typing import Any

import torch
from torch import nn

from anyreel.optimize.hooks import Hook, ensure_hook


def stream_weights(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Make each call of `module` run on a short-lived copy of its weights, on `device` and in `dtype`."""
    hook = ensure_hook(module, _Streamed)
    hook.device, hook.dtype = device, dtype


class _Streamed(Hook):
    device: torch.device
    dtype: torch.dtype

    def around(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stored = [
            (owner, name, weight)
            for owner in module.modules()
            for name, weight in owner.named_parameters(recurse=False)
        ]
        try:
            for owner, name, weight in stored:
                setattr(owner, name, nn.Parameter(weight.to(self.device, self.dtype), requires_grad=False))
            return self.inner(*args, **kwargs)
        finally:
            for owner, name, weight in stored:
                setattr(owner, name, weight)
