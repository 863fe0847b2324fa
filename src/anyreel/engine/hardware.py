"""What the ranks of one video have to work with, as plain data. Each rank reports it before it loads any weights."""

import socket
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from anyreel.platforms import Device, host


@dataclass(frozen=True, kw_only=True)
class RankHardware:
    """One rank's device and machine. Sizes are in bytes, and count this rank's share of what several draw on."""

    host: str
    device: str  # As the rank names it, such as cuda:1.
    platform: str
    name: str
    total: int
    available: int
    host_total: int
    host_available: int
    host_used: int = 0  # The resident set of the rank's process.
    has_libraries: bool = False  # Whether `host_used` counts Diffusers' models, imported.
    unified_memory: bool = False  # The device draws on the host's memory, so the two are one budget.
    threads: int = 1
    linked: frozenset[str] = frozenset()  # The devices of the same host that NVLink joins to this one.

    @classmethod
    def of(cls, device: Device, neighbours: int = 1) -> Self:
        """Measure a device of this process. `neighbours` ranks, this one included, share the machine."""
        memory, pool, unified = device.memory(), host.memory(), device.properties.unified_memory
        devices = device.platform.devices()
        pairs = [pair for pair in device.platform.links() if device.index in pair]
        return cls(
            host=socket.gethostname(),
            device=str(device),
            platform=device.platform.name,
            name=device.name,
            total=memory.total,
            available=memory.available,
            host_total=pool.total,
            host_available=pool.available,
            host_used=pool.used,
            has_libraries="diffusers.models" in sys.modules,
            unified_memory=unified,
            threads=host.cpu_info().threads,
            linked=frozenset(str(devices[index]) for pair in pairs for index in pair if index != device.index),
        ).shared_by(neighbours)

    def shared_by(self, neighbours: int) -> Self:
        """This rank's part of a machine on which so many ranks run."""
        sharing = neighbours if self.unified_memory else 1
        return replace(
            self,
            total=self.total // sharing,
            available=self.available // sharing,
            host_total=self.host_total // neighbours,
            host_available=self.host_available // neighbours,
            threads=max(1, self.threads // neighbours),
        )


@dataclass(frozen=True)
class Hardware:
    """The ranks in order. Every rank follows one plan, so each size here is that of the rank with the least."""

    ranks: tuple[RankHardware, ...]
    # The ranks are other processes than the one that plans, which must leave their devices be.
    in_workers: bool = False

    @classmethod
    def of(cls, devices: Device | Sequence[Device], neighbours: int | None = None) -> Self:
        """Measure this process's own device, or one device of this machine for each rank."""
        devices = [devices] if isinstance(devices, Device) else devices
        return cls(tuple(RankHardware.of(device, neighbours or len(devices)) for device in devices))

    def with_room_freed(self, now: "Hardware") -> Self:
        """With what others have let go since. Less memory than before means nothing: our own weights may hold it."""
        ranks = tuple(
            replace(
                old,
                available=max(old.available, new.available),
                host_available=max(old.host_available, new.host_available),
            )
            for old, new in zip(self.ranks, now.ranks, strict=True)
        )
        return replace(self, ranks=ranks)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def total(self) -> int:
        return min(rank.total for rank in self.ranks)

    @property
    def available(self) -> int:
        return min(rank.available for rank in self.ranks)

    @property
    def host_total(self) -> int:
        return min(rank.host_total for rank in self.ranks)

    @property
    def host_available(self) -> int:
        return min(rank.host_available for rank in self.ranks)

    @property
    def host_used(self) -> int:
        return max(rank.host_used for rank in self.ranks)

    @property
    def unified_memory(self) -> bool:
        return any(rank.unified_memory for rank in self.ranks)

    @property
    def hosts(self) -> tuple[str, ...]:
        """Each rank's machine. Ranks on one machine are next to each other."""
        return tuple(rank.host for rank in self.ranks)

    @property
    def fully_linked(self) -> bool:
        """Whether NVLink joins every two ranks that share a machine."""
        return all(b.device in a.linked for a in self.ranks for b in self.ranks if a is not b and a.host == b.host)

    def describe(self) -> list[dict[str, Any]]:
        return [asdict(rank) | {"linked": sorted(rank.linked)} for rank in self.ranks]
