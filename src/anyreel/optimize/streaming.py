"""Runs a module whose weights stay where they are stored, by bringing them over for one call at a time."""

from typing import Any

import torch
from diffusers.hooks import HookRegistry, ModelHook
from torch import nn


def stream_weights(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Make each call of `module` run on a short-lived copy of its weights, on `device` and in `dtype`."""
    HookRegistry.check_if_exists_or_initialize(module).register_hook(_Streamed(device, dtype), "anyreel_streaming")


class _Streamed(ModelHook):  # type: ignore[misc]
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype

    def new_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stored = [
            (owner, name, weight)
            for owner in module.modules()
            for name, weight in owner.named_parameters(recurse=False)
        ]
        try:
            for owner, name, weight in stored:
                setattr(owner, name, nn.Parameter(weight.to(self.device, self.dtype), requires_grad=False))
            return self.fn_ref.original_forward(*args, **kwargs)
        finally:
            for owner, name, weight in stored:
                setattr(owner, name, weight)
