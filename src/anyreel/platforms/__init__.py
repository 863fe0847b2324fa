"""One interface to every accelerator, usable without the rest of anyreel. See docs/hardware.md."""

from anyreel.platforms.base import Platform
from anyreel.platforms.device import Device
from anyreel.platforms.facts import Capability, Collectives, Defaults, Detection, Memory, Properties, Support
from anyreel.platforms.host import cpu_info, limit_threads
from anyreel.platforms.oom import is_out_of_memory
from anyreel.platforms.placement import device_for_rank, in_turn, most_free, resolve_device
from anyreel.platforms.registry import all_platforms, current, fallback_reason
from anyreel.platforms.tf32_guard import tf32

__all__ = [
    "Capability",
    "Collectives",
    "Defaults",
    "Detection",
    "Device",
    "Memory",
    "Platform",
    "Properties",
    "Support",
    "all_platforms",
    "cpu_info",
    "current",
    "device_for_rank",
    "fallback_reason",
    "in_turn",
    "is_out_of_memory",
    "limit_threads",
    "most_free",
    "resolve_device",
    "tf32",
]
