"""Stand-ins for the vendors' modules. Each has only calls that the real one has, with the real parameters.

test_simulation.py holds torch.cuda, torch.xpu, torch.mps and pynvml to the installed ones. The others follow the
sources of torch_npu, torch_musa, torch_xla and Gaudi's PyTorch bridge.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace

import torch

GIB = 2**30
_serials = count(1)


@dataclass
class Card:
    name: str
    capability: tuple = (9, 0)
    total: int = 80 * GIB
    others: int = 2 * GIB  # Held by other processes.
    used: int = 3 * GIB
    reserved: int = 5 * GIB
    peak: int = 7 * GIB
    fraction: float = 1.0  # Of `total`, that the allocator may take.
    integrated: bool = False
    bf16: bool = True
    float64: bool = True
    target: str = "gfx942:sramecc+:xnack-"
    uuid: str = field(default_factory=lambda: f"{next(_serials):08x}-aaaa-bbbb-cccc-0123456789ab")
    slice_of: "Card | None" = None  # For a MIG instance.

    @property
    def free(self):
        return self.total - self.others - self.reserved


class Stream:
    def __init__(self, index, stream_id=None):
        self.device_index = index
        self.stream_id = next(_serials) if stream_id is None else stream_id
        self.waited_for = []

    def wait_stream(self, stream):
        self.waited_for.append(stream)


class Runtime:
    """What the driver knows: which cards are visible, and what has been done to them."""

    def __init__(self, visible_cards):
        self.visible_cards = visible_cards
        self.started = False
        self.contexts = set()
        self.current = 0
        self.synchronized = []
        self.seed = None
        self.streams = {}
        self.streams_made = 0
        self.targets = []  # What torch was compiled for.

    def card(self, index, context=False):
        index = self.current if index is None else index
        if not isinstance(index, int) or not 0 <= index < len(self.visible_cards()):
            raise AssertionError("Invalid device id")
        self.started = True
        if context:
            self.contexts.add(index)
        return self.visible_cards()[index]

    def current_stream(self, index):
        self.card(index)
        return self.streams.setdefault(index, Stream(index, stream_id=0))

    def drop_caches(self):
        for card in self.visible_cards():
            card.reserved = card.used


class _Module:
    def __init__(self, runtime):
        self._runtime = runtime


class _Streams(_Module):
    """The calls that every module modelled on torch.cuda has."""

    def device_count(self):
        return len(self._runtime.visible_cards())

    def set_device(self, device):
        self._runtime.card(device, context=True)
        self._runtime.current = device

    def current_device(self):
        return self._runtime.current

    def mem_get_info(self, device=None):
        card = self._runtime.card(device, context=True)
        return card.free, card.total

    def memory_allocated(self, device=None):
        return self._runtime.card(device).used

    def memory_reserved(self, device=None):
        return self._runtime.card(device).reserved

    def max_memory_allocated(self, device=None):
        return self._runtime.card(device).peak if self._runtime.started else 0

    def reset_peak_memory_stats(self, device=None):
        if not self._runtime.started:
            raise RuntimeError("Invalid device argument")
        card = self._runtime.card(device)
        card.peak = card.used

    def manual_seed_all(self, seed):
        self._runtime.seed = seed

    def Stream(self, device=None, priority=0):
        self._runtime.card(device, context=True)
        self._runtime.streams_made += 1
        return Stream(device)

    def current_stream(self, device=None):
        return self._runtime.current_stream(device)

    @contextmanager
    def stream(self, stream):
        before = self._runtime.current_stream(stream.device_index)
        self._runtime.streams[stream.device_index] = stream
        try:
            yield
        finally:
            self._runtime.streams[stream.device_index] = before


class _Gpu(_Streams):
    def synchronize(self, device=None):
        self._runtime.synchronized.append(self._runtime.card(device, context=True))

    def empty_cache(self):
        self._runtime.drop_caches()


class Cuda(_Gpu):
    def get_per_process_memory_fraction(self, device=None):
        return self._runtime.card(device, context=True).fraction

    def set_per_process_memory_fraction(self, fraction, device=None):
        if not isinstance(fraction, float) or not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}")
        self._runtime.card(device, context=True).fraction = fraction

    def get_arch_list(self):
        return self._runtime.targets

    def is_available(self):
        self._runtime.started = True
        return self.device_count() > 0

    def get_device_properties(self, device=None):
        card = self._runtime.card(device)
        return SimpleNamespace(
            name=card.name,
            major=card.capability[0],
            minor=card.capability[1],
            total_memory=card.total,
            is_integrated=int(card.integrated),
            uuid=(card.slice_of or card).uuid,
            gcnArchName=card.target,
        )

    def default_stream(self, device=None):
        return Stream(device, stream_id=0)

    def set_stream(self, stream):
        self._runtime.current = stream.device_index
        self._runtime.streams[stream.device_index] = stream

    @contextmanager
    def device(self, device):
        before, self._runtime.current = self._runtime.current, device
        yield
        self._runtime.current = before


class Xpu(_Gpu):
    def get_device_properties(self, device=None):
        card = self._runtime.card(device)
        return SimpleNamespace(
            name=card.name,
            total_memory=card.total,
            uuid=card.uuid,
            driver_version="1.6.33578",
            has_fp16=True,
            has_fp64=card.float64,
            has_bfloat16_conversions=card.bf16,
            **({"is_integrated_gpu": True} if card.integrated else {}),
        )


class Npu(_Gpu):
    def get_device_name(self, device_name=None):
        return self._runtime.card(device_name).name

    def is_bf16_supported(self):
        return self._runtime.card(None).bf16


class Musa(_Gpu):
    def get_device_properties(self, device):
        card = self._runtime.card(device)
        major, minor = card.capability
        return SimpleNamespace(name=card.name, major=major, minor=minor, is_integrated=int(card.integrated))

    def is_bf16_supported(self):
        return self._runtime.card(None).bf16


class Hpu(_Streams):
    """It has no `empty_cache`, its `synchronize` takes no device, and a process keeps the first card it touches."""

    def set_device(self, device):
        if not self._runtime.started:
            super().set_device(device)

    def get_device_name(self, device=None):
        return self._runtime.card(None, context=True).name

    def synchronize(self):
        self._runtime.synchronized.append(self._runtime.card(None, context=True))

    def mem_get_info(self, device=None):
        card = self._runtime.card(None, context=True)
        return card.total - card.used, card.total

    def memory_reserved(self, device=None):
        return self._runtime.card(None).total


class Mps(_Module):
    def device_count(self):
        return len(self._runtime.visible_cards())

    def synchronize(self):
        self._runtime.synchronized.append(self._runtime.card(0, context=True))

    def manual_seed(self, seed):
        self._runtime.seed = seed

    def empty_cache(self):
        self._runtime.drop_caches()

    def current_allocated_memory(self):
        return self._runtime.card(0, context=True).used

    def driver_allocated_memory(self):
        return self._runtime.card(0, context=True).reserved

    def recommended_max_memory(self):
        return self._runtime.card(0, context=True).total


class Xla(_Module):
    def device_count(self):
        self._runtime.card(0, context=True)
        return len(self._runtime.visible_cards())

    def device(self, index=None):
        self._runtime.card(index, context=True)
        self._runtime.current = index
        return torch.device("xla", index)

    def sync(self, wait=False, reset_scope=True):
        self._runtime.card(None, context=True)

    def manual_seed(self, seed, device=None):
        self._runtime.seed = seed


class XlaModel(_Module):
    def get_memory_info(self, device=None):
        card = self._runtime.card(device.index, context=True)
        return {"bytes_used": card.used, "bytes_limit": card.total, "peak_bytes_used": card.peak}

    def wait_device_ops(self, devices=()):
        self._runtime.synchronized += self._runtime.visible_cards()


class NVMLError(Exception):
    pass


class Nvml:
    """It sees every card, in PCI order, whatever CUDA is shown."""

    NVML_P2P_CAPS_INDEX_NVLINK = 2
    NVML_P2P_STATUS_OK = 0
    NVML_P2P_STATUS_NOT_SUPPORTED = 5

    def __init__(self, cards):
        self._cards = cards
        self._sessions = 0
        self._cuda_version = 13000
        self._failing = set()
        self._links = []

    def _call(self, name):
        if name in self._failing:
            raise NVMLError(f"{name}: Not Supported")
        if name != "nvmlInit" and not self._sessions:
            raise NVMLError("Uninitialized")

    def nvmlInit(self):
        self._call("nvmlInit")
        self._sessions += 1

    def nvmlShutdown(self):
        self._call("nvmlShutdown")
        self._sessions -= 1

    def nvmlSystemGetDriverVersion(self):
        self._call("nvmlSystemGetDriverVersion")
        return "580.65.06"

    def nvmlSystemGetCudaDriverVersion(self):
        self._call("nvmlSystemGetCudaDriverVersion")
        return self._cuda_version

    def nvmlDeviceGetCount(self):
        self._call("nvmlDeviceGetCount")
        return len(self._cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        self._call("nvmlDeviceGetHandleByIndex")
        return self._cards[index]

    def nvmlDeviceGetHandleByUUID(self, uuid):
        self._call("nvmlDeviceGetHandleByUUID")
        for card in self._cards:
            if uuid == f"GPU-{card.uuid}":
                return card
        raise NVMLError("Not Found")

    def nvmlDeviceGetName(self, handle):
        self._call("nvmlDeviceGetName")
        return handle.name

    def nvmlDeviceGetMemoryInfo(self, handle, version=None):
        self._call("nvmlDeviceGetMemoryInfo")
        return SimpleNamespace(total=handle.total + GIB // 2, free=handle.free)  # Its total includes the driver's.

    def nvmlDeviceGetP2PStatus(self, device1, device2, p2pIndex):
        self._call("nvmlDeviceGetP2PStatus")
        linked = p2pIndex == self.NVML_P2P_CAPS_INDEX_NVLINK and any(
            device1 in group and device2 in group for group in self._links
        )
        return self.NVML_P2P_STATUS_OK if linked else self.NVML_P2P_STATUS_NOT_SUPPORTED
