"""NVIDIA's management library, which answers without a CUDA context.

It may be absent (Jetson), broken (WSL2) or lack single queries (GB10), so each query gives None on failure by itself.
It ignores `CUDA_VISIBLE_DEVICES` and orders devices differently from CUDA, so devices are named by UUID.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")


def driver_version() -> str | None:
    return _query(lambda nvml: str(nvml.nvmlSystemGetDriverVersion()))


def newest_cuda() -> tuple[int, int] | None:
    """The newest CUDA version that the driver runs."""
    number = _query(lambda nvml: int(nvml.nvmlSystemGetCudaDriverVersion()))
    return None if number is None else (number // 1000, number % 1000 // 10)


def device_names() -> list[str] | None:
    """The name of every GPU in the machine, hidden ones too, in PCI order."""

    def ask(nvml: Any) -> list[str]:
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return [nvml.nvmlDeviceGetName(handle) for handle in handles]

    return _query(ask)


def free_and_total(uuid: str) -> tuple[int, int] | None:
    def ask(nvml: Any) -> tuple[int, int]:
        memory = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(uuid))
        return memory.free, memory.total

    return _query(ask)


def linked(first_uuid: str, second_uuid: str) -> bool:
    def ask(nvml: Any) -> bool:
        first, second = map(nvml.nvmlDeviceGetHandleByUUID, (first_uuid, second_uuid))
        status = nvml.nvmlDeviceGetP2PStatus(first, second, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == nvml.NVML_P2P_STATUS_OK)

    return bool(_query(ask))


def _query(ask: Callable[[Any], T]) -> T | None:
    try:
        import pynvml

        pynvml.nvmlInit()  # Counted, so other users of NVML in the process are not shut down with us.
        try:
            return ask(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except Exception as error:  # Besides NVMLError, a mismatched library gives OSError or UnicodeDecodeError.
        logger.debug("NVML did not answer: %r", error)
        return None
