"""Which platforms exist, and which of them is in use."""

import logging
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from anyreel import env
from anyreel.errors import SettingsError, UnsupportedError, suggest
from anyreel.platforms.ascend import AscendPlatform
from anyreel.platforms.base import Platform
from anyreel.platforms.cpu import CpuPlatform
from anyreel.platforms.cuda import CudaPlatform
from anyreel.platforms.facts import Detection
from anyreel.platforms.hpu import HpuPlatform
from anyreel.platforms.mps import MpsPlatform
from anyreel.platforms.musa import MusaPlatform
from anyreel.platforms.rocm import RocmPlatform
from anyreel.platforms.tpu import TpuPlatform
from anyreel.platforms.xpu import XpuPlatform

logger = logging.getLogger(__name__)

_BUILT_IN = (
    CudaPlatform,
    RocmPlatform,
    XpuPlatform,
    MpsPlatform,
    AscendPlatform,
    MusaPlatform,
    TpuPlatform,
    HpuPlatform,
    CpuPlatform,
)


class _BrokenPlugin(Platform):
    def __init__(self, name: str, failure: Detection) -> None:
        super().__init__()
        self.name = self.title = self.device_type = name
        self._failure = failure

    def _detect(self) -> Detection:
        return self._failure


def all_platforms() -> tuple[Platform, ...]:
    """Every platform, usable here or not, in order of preference: third parties' first and the CPU last."""
    return _registered()


@cache
def _registered() -> tuple[Platform, ...]:
    plugins = [_load(entry) for entry in sorted(entry_points(group="anyreel.platforms"), key=lambda entry: entry.name)]
    found: dict[str, Platform] = {}
    for platform in (*plugins, *(kind() for kind in _BUILT_IN)):
        # A plug-in replaces the built-in platform of its name, unless it is broken.
        if platform.name not in found or isinstance(found[platform.name], _BrokenPlugin):
            found.pop(platform.name, None)
            found[platform.name] = platform
    return tuple(found.values())


def current() -> Platform:
    """The platform that `ANYREEL_PLATFORM` names, or else the first that has a device."""
    if platform := forced():
        if not platform.devices():
            raise UnsupportedError(f"ANYREEL_PLATFORM={platform.name} cannot be used. {platform.detect()}")
        return platform
    return next(platform for platform in all_platforms() if platform.devices())


def forced() -> Platform | None:
    name = (env.read("ANYREEL_PLATFORM") or "auto").lower()
    if name == "auto":
        return None
    by_name = {platform.name: platform for platform in all_platforms()}
    if name not in by_name:
        raise SettingsError(f"ANYREEL_PLATFORM={name} names no platform. {suggest(name, by_name)}")
    return by_name[name]


def fallback_reason() -> str | None:
    """Why the automatic choice is the CPU although an accelerator was to be expected. Otherwise None."""
    if forced() or current().name != CpuPlatform.name:
        return None
    detections = (platform.detect() for platform in all_platforms())
    return " ".join(str(found) for found in detections if found.expected and not found.count) or None


def _load(entry: EntryPoint) -> Platform:
    """A third party's platform or, if it is broken, one without devices that says how."""
    try:
        platform = entry.load()()
        if not isinstance(platform, Platform):
            raise TypeError(f"{entry.value} is not a subclass of anyreel.platforms.Platform")
        if missing := [name for name in ("name", "title", "device_type") if not hasattr(platform, name)]:
            raise TypeError(f"{entry.value} does not set {', '.join(missing)}")
    except Exception as error:  # One broken plug-in must not take the other platforms with it.
        failure = Detection(
            reason=f"The platform plug-in {entry.name!r} failed to load ({type(error).__name__}: {error}).",
            fix="Repair or uninstall its package.",
        )
        logger.warning("%s", failure)
        return _BrokenPlugin(entry.name, failure)
    return platform
