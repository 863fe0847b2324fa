"""The hardware and the package that an optional kernel needs, as data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module, metadata
from typing import Any

from packaging.version import InvalidVersion, Version

from anyreel import platforms
from anyreel.errors import AnyreelError
from anyreel.kernels.protocol import Unavailable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """Devices of one platform: all of them, those from a capability on, or those of the listed architectures."""

    platform: str
    since: tuple[int, int] | None = None
    architectures: tuple[str, ...] = ()

    def includes(self, device: platforms.Device) -> bool:
        return (
            device.platform.name == self.platform
            and (self.since is None or (device.capability or (0, 0)) >= self.since)
            and (not self.architectures or device.properties.architecture in self.architectures)
        )

    def __str__(self) -> str:
        if self.since:
            return f"{self.platform} capability {self.since[0]}.{self.since[1]} or later"
        return f"{self.platform} {'/'.join(self.architectures)}".strip()


def unsuitable_hardware(choices: Sequence[Hardware], name: str) -> Unavailable | None:
    try:
        device = platforms.resolve_device(name)
        if any(choice.includes(device) for choice in choices):
            return None
    except AnyreelError as error:
        return Unavailable(f"{name} is not available: {str(error).rstrip('.')}", "choose another device")
    found = " ".join(filter(None, (device.platform.name, device.properties.architecture)))
    return Unavailable(f"it needs {' or '.join(map(str, choices))}, but {device.name} is {found}", "use another kernel")


@dataclass(frozen=True, kw_only=True)
class Package:
    modules: tuple[str, ...]  # the first that is installed applies
    attribute: str
    distribution: str
    version: str | None = None  # the oldest that will do
    install: str  # a lower-case clause

    @cached_property
    def entry(self) -> Any:
        """The attribute, or an `Unavailable`. It is tried once: a failed import can leave half a package behind."""
        if (found := self._installed_version()) and self.version and found < Version(self.version):
            reason = f"{self.distribution} {found} is too old: {self.version} or later is needed"
            return Unavailable(reason, self.install)
        for name in self.modules:
            try:
                return getattr(import_module(name), self.attribute)
            except Exception as error:  # an extension built for another torch raises anything
                if _is_absence(error, name, self.attribute):
                    continue
                logger.debug("Importing %s failed", name, exc_info=True)
                reason = f"{name} is unusable, because importing it raised {type(error).__name__}: {error}"
                return Unavailable(reason, f"it may be built for another torch; {self.install}")
        if found:
            return Unavailable(f"{self.distribution} {found} has no {self.modules[0]}.{self.attribute}", self.install)
        return Unavailable(f"{self.distribution} is not installed", self.install)

    def _installed_version(self) -> Version | None:
        try:
            return Version(metadata.version(self.distribution))
        except (metadata.PackageNotFoundError, InvalidVersion):  # a fork or a checkout; the self-check will judge it
            return None


def _is_absence(error: Exception, module: str, attribute: str) -> bool:
    """Whether the module itself is missing, not something that it imports, or another package has taken its name."""
    if isinstance(error, ModuleNotFoundError):
        return f"{module}.".startswith(f"{error.name}.")
    return isinstance(error, AttributeError) and error.name == attribute
