"""What every Triton kernel shares: where Triton runs, and an operator that is checked on a device before it serves it.

This imports without Triton, so that it can say that Triton is missing.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from anyreel import platforms
from anyreel.kernels.meta import Target, stands_for
from anyreel.kernels.protocol import Unavailable
from anyreel.kernels.self_check import (
    DeviceRequirement,
    PackageRequirement,
    SelfCheckError,
    real_tensors,
    report_fault,
    unsuitable_hardware,
)

logger = logging.getLogger(__name__)

DEVICE_TYPES = ("cuda", "xpu")
HARDWARE = (DeviceRequirement("cuda", since=(8, 0)), DeviceRequirement("rocm"), DeviceRequirement("xpu"))
TRITON = PackageRequirement(
    "triton>=3.6", "triton:jit", "install the Triton that belongs to your torch; its Linux GPU builds bring it along"
)
_OPERATORS = torch.library.Library("anyreel", "FRAGMENT")


def target_of(device: platforms.Device) -> Target:
    """What meta tensors should stand for. This starts nothing on the device, so a planner may ask."""
    if device.torch_device.type == "cpu":
        return "cpu"
    suits = any(choice.includes(device) for choice in HARDWARE) and not isinstance(TRITON.entry, Unavailable)
    return "triton" if suits else "torch"


def triton_unavailable(device: str) -> Unavailable | None:
    if isinstance(missing := unsuitable_hardware(HARDWARE, device) or TRITON.entry, Unavailable):
        return missing
    try:
        shared_memory(torch.device(device).index or 0)
    except Exception as error:  # Triton's first act is to compile its driver's bindings, which fails in many ways
        reason = f"Triton cannot start its driver, because of {type(error).__name__}: {error}"
        report_fault(f"{reason}. The fused kernels are left out; install a C compiler and Python's headers for them.")
        return Unavailable(reason, "install a C compiler and Python's headers")
    return None


@cache
def shared_memory(index: int) -> int:
    """The bytes that one program may use on this device."""
    import triton

    return int(triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"])


class TritonOperator:
    """`torch.ops.anyreel.NAME`, which writes to tensors that it is given, and so does nothing to meta and fake ones.

    `launch` takes the schema's arguments. `check(device)` calls it on a small, ragged problem, and raises a
    `SelfCheckError` if the answer is wrong.
    """

    def __init__(self, schema: str, launch: Callable[..., None], check: Callable[[torch.device], None]) -> None:
        self.name = _OPERATORS.define(schema)
        self._check = check
        self._obstacles: dict[torch.device, str | None] = {}
        _OPERATORS.impl(self.name, partial(_on_their_device, launch), "CompositeExplicitAutograd")
        torch.library.register_fake(f"anyreel::{self.name}", lambda *_, **__: None, lib=_OPERATORS)
        self._operator = getattr(torch.ops.anyreel, self.name).default

    def __call__(self, *arguments: Any) -> None:
        self._operator(*arguments)

    def serves(self, x: Tensor) -> bool:
        """Whether it runs on x's device, or on the one that `x` stands for."""
        return stands_for(x, "triton") or (x.device.type in DEVICE_TYPES and self.obstacle(x.device) is None)

    def obstacle(self, device: torch.device) -> str | None:
        """Why it cannot run there, as a lower-case clause."""
        if device not in self._obstacles:
            missing = triton_unavailable(str(device))
            self._obstacles[device] = f"{missing.reason} ({missing.fix})" if missing else self._fault(device)
        return self._obstacles[device]

    @real_tensors()
    def _fault(self, device: torch.device) -> str | None:
        try:
            with torch.accelerator.device_index(device.index):
                self._check(device)
            return None
        except Exception as error:  # a compiler raises anything
            if platforms.is_out_of_memory(error):  # no fault of the kernel's, so not remembered
                raise
            logger.debug("The self-check of %s failed", self.name, exc_info=True)
            fault = str(error) if isinstance(error, SelfCheckError) else f"it raised {type(error).__name__}: {error}"
        report_fault(f"The Triton kernel {self.name} is left out on {device}, where it failed its self-check: {fault}.")
        return f"it failed its self-check: {fault}"


def _on_their_device(launch: Callable[..., None], *arguments: Any) -> None:
    """Triton launches on the current device, wherever its tensors are."""
    with torch.accelerator.device_index(next(x for x in arguments if isinstance(x, Tensor)).device.index):
        launch(*arguments)


def require_close(found: Tensor, expected: Tensor, tolerance: float) -> None:
    """For a `check`. The error is relative, and is worked out on the CPU."""
    found, expected = found.cpu().double(), expected.cpu().double()
    if not (error := float((found - expected).norm() / expected.norm())) <= tolerance:
        raise SelfCheckError(f"its output is off by {error:.2g}, where {tolerance:g} is allowed")
