"""A device with another's limits whose tensors really live on the CPU, so that whole models can run on it."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anyreel import platforms
from anyreel.platforms import registry
from anyreel.platforms.cpu import CpuPlatform


def install_plugins(monkeypatch, **loaders):
    """Start from a fresh registry, in which each keyword is an entry point and its value the `load` function."""
    entries = [SimpleNamespace(name=name, value=f"{name}:Platform", load=load) for name, load in loaders.items()]
    monkeypatch.setattr(registry, "entry_points", lambda group: entries)
    monkeypatch.setattr(registry, "_registered", cache(registry._registered.__wrapped__))


def limited_device(monkeypatch, vetoed_families=None, **supports):
    """Make "auto" and "cpu" resolve to a third party's device with these `Support` flags, and return it.

    Like a Mac: `float64=False, complex=False`. Like a T4: `bf16=False, fp16=True`.
    """
    vetoes = vetoed_families or {}

    class Limited(CpuPlatform):
        name = "limited"
        title = "Limited"
        vetoed_families = vetoes

        def properties(self, index):
            real = super().properties(index)
            return replace(real, name="Limited device", supports=replace(real.supports, **supports))

    install_plugins(monkeypatch, limited=lambda: Limited)
    monkeypatch.setenv("ANYREEL_PLATFORM", "limited")
    return platforms.resolve_device()


class RejectUnsupportedDtypes(TorchDispatchMode):
    """Inside, an operation that takes or makes a dtype that the device lacks raises, as it would on that device.

    Host and device tensors look alike here, so enter it only around work that belongs on the device.
    """

    def __init__(self, device):
        super().__init__()
        self.rejected = set()
        if not device.supports.float64:
            self.rejected |= {torch.float64, torch.complex128}
        if not device.supports.complex:
            self.rejected |= {torch.complex32, torch.complex64, torch.complex128}
        if not device.supports.bf16:
            self.rejected |= {torch.bfloat16}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for value in tree_leaves((args, kwargs, result)):
            if isinstance(value, torch.Tensor) and value.dtype in self.rejected:
                raise TypeError(f"{func} met a {value.dtype} tensor, which this device lacks")
        return result
