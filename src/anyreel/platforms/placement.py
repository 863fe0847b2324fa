"""From what a user writes, or a rank, to a device."""

import logging
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import cycle

import torch

from anyreel.errors import SettingsError, UnsupportedError
from anyreel.messages import warn_once
from anyreel.platforms import registry
from anyreel.platforms.base import Platform
from anyreel.platforms.device import Device

logger = logging.getLogger(__name__)

DeviceLike = Device | torch.device | str | int | None


def resolve_device(device: DeviceLike = None) -> Device:
    """The device meant by None or "auto", an index, a name such as "cuda:1" or "rocm", or a `torch.device`.

    A name without an index means the first device. What cannot be had is an error, never another device.
    """
    if isinstance(device, Device):
        return device
    kind, index = (device.type, 0) if isinstance(device, torch.device) else _parse(device)
    platform = registry.current() if kind is None else _platform_of(kind, device)
    if isinstance(device, torch.device):
        index = platform.index_of(device)
    devices = platform.devices()
    if index >= len(devices):
        reason = registry.fallback_reason() if kind is None else None
        names = ", ".join(map(str, devices))
        raise SettingsError(f"There is no device {device!r}. Choose from: {names}. {reason or ''}".strip())
    if kind is None and (reason := registry.fallback_reason()):
        warn_once(f"Running on the CPU. {reason}")
    _warn_of_cautions(platform)
    return devices[index]


def device_for_rank(local_rank: int, devices: Iterable[DeviceLike] | None = None) -> Device:
    """The device of a rank on this machine. Ranks share a CPU, but each needs an accelerator of its own."""
    candidates = _candidates(devices)
    if local_rank >= 0 and all(device.platform.device_type == "cpu" for device in candidates):
        return candidates[local_rank % len(candidates)]
    if not 0 <= local_rank < len(candidates):
        raise SettingsError(
            f"Local rank {local_rank} has no device: there are only {', '.join(map(str, candidates))}. "
            "Start fewer workers on this machine, or make more devices visible."
        )
    return candidates[local_rank]


def most_free(devices: Iterable[DeviceLike] | None = None) -> Device:
    """The device with the most memory available; of equals, the first."""
    return max(_candidates(devices), key=lambda device: device.memory().available)


def in_turn(devices: Iterable[DeviceLike] | None = None) -> Iterator[Device]:
    """The devices one after another, without end."""
    return cycle(_candidates(devices))


def _candidates(devices: Iterable[DeviceLike] | None) -> list[Device]:
    candidates = list(registry.current().devices() if devices is None else map(resolve_device, devices))
    if not candidates:
        raise SettingsError("The list of devices is empty. Name at least one, or leave the list out.")
    return candidates


def _parse(device: object) -> tuple[str | None, int]:
    """The kind of device (None for the current platform) and its index."""
    text = "auto" if device is None else str(device).strip().lower()
    if device is None or (isinstance(device, str | int) and not isinstance(device, bool)):
        if text.isdecimal():
            return None, int(text)
        if match := re.fullmatch(r"([a-z][\w-]*)(?::([0-9]+))?", text):
            return None if match[1] == "auto" else match[1], int(match[2] or 0)
    raise SettingsError(f"{device!r} is not a device. Write 'auto', an index from 0, or a name like 'cpu' or 'cuda:1'.")


def _platform_of(kind: str, device: object) -> Platform:
    """Two platforms may share a device type: "cuda" also means ROCm, as it does to torch."""
    matches = [platform for platform in registry.all_platforms() if kind in (platform.name, platform.device_type)]
    if not matches:
        present = dict.fromkeys(str(found) for platform in registry.all_platforms() for found in platform.devices())
        raise SettingsError(f"{str(device)!r} is not a known device. Choose from: auto, {', '.join(present)}.")
    if (forced := registry.forced()) in matches:
        matches = [forced]
    for platform in matches:
        if platform.devices():
            return platform
    nearest = max(matches, key=lambda platform: platform.detect().expected)
    raise UnsupportedError(f"Device {str(device)!r} cannot be used. {nearest.detect()} Or choose device='auto'.")


@cache
def _warn_of_cautions(platform: Platform) -> None:
    for caution in platform.cautions():
        logger.warning("%s", caution)
