"""One device, of any platform."""

import gc
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from anyreel.errors import UnsupportedError
from anyreel.messages import dtype_name
from anyreel.platforms.facts import Capability, Defaults, DtypeChoice, Memory, Properties, Support

if TYPE_CHECKING:
    from anyreel.platforms.base import Platform

logger = logging.getLogger(__name__)


class Device:
    """Obtained from `resolve_device` or `Platform.devices`. Nothing is asked of the hardware until it is needed."""

    def __init__(self, platform: "Platform", index: int) -> None:
        self.platform = platform
        self.index = index
        self._streams: dict[str, torch.Stream] = {}
        self._has_pinned = False

    def __str__(self) -> str:
        kind = self.platform.device_type
        return kind if kind == "cpu" else f"{kind}:{self.index}"

    def __repr__(self) -> str:
        return f"<Device {self.platform.name}:{self.index}>"

    @cached_property
    def torch_device(self) -> torch.device:
        return self.platform.torch_device(self.index)

    @cached_property
    def properties(self) -> Properties:
        try:
            return self.platform.properties(self.index)
        except (RuntimeError, AssertionError) as error:  # torch asserts where a runtime is broken.
            raise UnsupportedError(
                f"{self} was detected but does not answer: {error}\n"
                "Check its driver with `anyreel doctor`, or choose device='cpu'."
            ) from error

    @property
    def name(self) -> str:
        return self.properties.name

    @property
    def capability(self) -> Capability | None:
        return self.properties.capability

    @property
    def supports(self) -> Support:
        return self.properties.supports

    def fastest_dtype(self) -> DtypeChoice:
        """The fastest dtype that is safe to compute in, and why."""
        return self.platform.fastest_dtype(self.properties)

    def defaults(self) -> Defaults:
        return self.platform.defaults(self.properties)

    def check(self, family: str, quantization: str | None = None) -> None:
        """Raise UnsupportedError if the platform vetoes this model family or quantization on this device."""
        if reason := self.platform.veto(self.properties, family, quantization):
            raise UnsupportedError(reason)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move a tensor here. Where the device lacks float64, the tensor is narrowed before it leaves."""
        if tensor.is_complex() and not self.supports.complex:
            raise UnsupportedError(f"{self.name} has no complex tensors. Convert with `torch.view_as_real` first.")
        if not self.supports.float64:
            narrower = {torch.float64: torch.float32, torch.complex128: torch.complex64}
            tensor = tensor.to(narrower.get(tensor.dtype, tensor.dtype))
        return tensor.to(self.torch_device)

    def memory(self) -> Memory:
        return self.platform.memory(self)

    def reset_peak_memory(self) -> bool:
        """Restart `Memory.peak` from now. False where the system cannot, and the peak stays that of the process."""
        return self.platform.reset_peak_memory(self.index)

    def release_memory(self, *, collect_garbage: bool = False) -> None:
        """Hand cached memory back to the system, after freeing what only reference cycles hold if asked."""
        if collect_garbage:
            # A dropped model may have a block on its way, into memory that the allocator would hand out again at once.
            for stream in list(self._streams.values()):
                stream.synchronize()
            start = time.perf_counter()
            objects = gc.collect()
            logger.debug("Collected %d objects in %.0f ms", objects, (time.perf_counter() - start) * 1000)
        self.platform.empty_cache()
        if self._has_pinned and (empty_host_cache := getattr(torch.accelerator, "empty_host_cache", None)):
            empty_host_cache()
        # MLX keeps a cache of its own in the same memory. It is cleared if loaded, and never imported for this.
        if mlx := sys.modules.get("mlx.core"):
            (mlx if hasattr(mlx, "clear_cache") else mlx.metal).clear_cache()

    def host_buffer(self, size: int) -> torch.Tensor:
        """Bytes in host memory, pinned if that lets them be copied here while the device computes."""
        self._has_pinned = self.supports.async_output
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._has_pinned)

    @contextmanager
    def limited_to(self, size: int) -> Iterator[bool]:
        """Inside, the device's allocator refuses to grow past `size` bytes. Yields False where it has no such limit."""
        with self.platform.allocator_limit(self, size) as enforced:
            yield enforced

    def activate(self) -> None:
        """Make this the calling thread's current device."""
        self.platform.activate(self.index)

    @contextmanager
    def activated(self) -> Iterator[None]:
        """`activate` for the code inside. Afterwards, the device that was current before is so again."""
        previous = self.platform.active_index() if len(self.platform.devices()) > 1 else None
        self.activate()
        try:
            yield
        finally:
            if previous is not None and previous != self.index:
                self.platform.activate(previous)

    def synchronize(self) -> None:
        self.platform.synchronize(self.index)

    def stream(self, purpose: str) -> torch.Stream | None:
        """The side stream of this name, made on first use. None where the device has no streams."""
        if not self.supports.streams:
            return None
        if purpose not in self._streams:
            self._streams.setdefault(purpose, self.platform.module.Stream(self.index))
        return self._streams[purpose]

    def current_stream(self) -> torch.Stream | None:
        return self.platform.current_stream(self) if self.supports.streams else None

    def use_stream(self, stream: torch.Stream | None) -> AbstractContextManager[object]:
        """Queue the work inside on `stream`. With None, as on a device without streams, it does nothing."""
        return nullcontext() if stream is None else self.platform.module.stream(stream)

    @contextmanager
    def inference_mode(self) -> Iterator[None]:
        with torch.inference_mode() if self.platform.has_inference_mode else torch.no_grad():
            yield

    def isolating_environment(self) -> dict[str, str]:
        """The variables under which a new process sees this device alone."""
        return self.platform.isolating_environment(self.index)

    def describe(self) -> dict[str, Any]:
        """Everything known about the device, fit for JSON."""
        properties, supports, choice = self.properties, self.supports, self.fastest_dtype()
        return {
            "device": str(self),
            "platform": self.platform.name,
            **asdict(properties),
            "capability": str(properties.capability) if properties.capability else None,
            "supports": asdict(supports)
            | {"async_output": supports.async_output, "quantizations": sorted(supports.quantizations)},
            "runtime_version": self.platform.runtime_version(),
            "driver_version": self.platform.driver_version(),
            "dtype": dtype_name(choice.dtype),
            "dtype_reason": choice.reason,
            "memory": asdict(self.memory()),
        }
