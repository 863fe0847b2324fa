"""What a run may use, and how a stage's tensors translate into it."""

from dataclasses import dataclass
from typing import Self

from anyreel.engine.hardware import Hardware
from anyreel.engine.memory.peaks import Peak

# What importing Diffusers and transformers adds to a process, and what running kernels does. Measured on Linux.
_LIBRARIES, _KERNELS = 300_000_000, 70_000_000
# An accelerator's context and its libraries' workspaces, which its allocator does not count.
CONTEXT = 700_000_000
# Room for an error in the prediction; and on an accelerator, for the gaps in its allocator's cache.
_MARGIN, _ACCELERATOR_MARGIN = 1.05, 1.10


@dataclass(frozen=True)
class Budget:
    """Bytes for one rank. With unified memory there is one pool, and `device` and `host` are both its size."""

    name: str
    device: int
    host: int
    unified: bool
    runtime: int  # the process itself, in host memory
    is_limited: bool  # whether `memory_limit` is what bounds `device`

    @classmethod
    def of(cls, hardware: Hardware, limit: int | None) -> Self:
        unified, host = hardware.unified_memory, hardware.host_available + hardware.host_used
        there_is = min(host, hardware.available + hardware.host_used) if unified else hardware.available
        device = min(there_is, limit or there_is)
        runtime = hardware.host_used + _KERNELS + (0 if hardware.ranks[0].has_libraries else _LIBRARIES)
        return cls(hardware.ranks[0].name, device, device if unified else host, unified, runtime, device < there_is)

    def predicted(self, peak: Peak) -> Peak:
        """As it would be measured: the allocator's peak on an accelerator, and the resident set on the host."""
        host = peak.host + self.runtime
        return Peak(peak.device + host, peak.device + host) if self.unified else Peak(peak.device, host, peak.pinned)

    def needed(self, peak: Peak) -> Peak:
        """The least budget in which a stage is planned."""
        peak = self.predicted(peak)
        device = peak.device * _MARGIN if self.unified else peak.device * _ACCELERATOR_MARGIN + CONTEXT
        return Peak(int(device), int(peak.host * _MARGIN))

    def holds(self, peak: Peak) -> bool:
        needed = self.needed(peak)
        return needed.device <= self.device and needed.host <= self.host

    def spare(self, peak: Peak) -> int:
        """How many more bytes of tensors the device could take."""
        return int((self.device - self.needed(peak).device) / (_MARGIN if self.unified else _ACCELERATOR_MARGIN))
