"""Keeps a pipeline that we do not control within the number types that its device, and NumPy, have."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from anyreel.errors import UnsupportedError
from anyreel.platforms import Device

_MAKES_COMPLEX = (torch.view_as_complex, torch.polar, torch.complex)


class WithinDeviceTypes(TorchFunctionMode):
    """Computes in float32 whatever asks for float64, as Diffusers itself does on Apple's GPUs."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MAKES_COMPLEX and not self.device.supports.complex:
            raise UnsupportedError(
                f"This model computes with complex numbers, which {self.device.name} lacks. Use device='cpu'."
            )
        if not self.device.supports.float64:
            func = torch.Tensor.float if func is torch.Tensor.double else func
            args = [_narrow(value) for value in args]
            kwargs = {name: _narrow(value) for name, value in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))


class WithinNumpyTypes(TorchFunctionMode):
    """The oldest pipelines hand their pictures to NumPy as they are, and it has no bfloat16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.numpy and args[0].dtype == torch.bfloat16:
            args = (args[0].float(), *args[1:])
        return func(*args, **(kwargs or {}))


def _narrow(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype == torch.float64:
        return value.float()
    return torch.float32 if value is torch.float64 else value
