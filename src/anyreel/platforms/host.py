"""The processor and the memory that this process may use."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from anyreel.platforms import cgroups
from anyreel.platforms.facts import Memory

# The extensions that matter to inference. Keys are torch's spellings, where they differ from the usual ones.
_RESPELLED = {"fma3": "fma", "dot": "dotprod"} | {f"avx512_{part}": f"avx512{part}" for part in ("f", "bw", "dq", "vl")}
_EXTENSIONS = frozenset(
    {*_RESPELLED, "avx", "avx2", "f16c", "avx_vnni", "avx512_vnni", "avx512_bf16", "avx512_fp16", "avx10_1", "avx10_2"}
    | {"amx_tile", "amx_bf16", "amx_int8", "amx_fp16"}
    | {"neon", "fp16_arith", "bf16", "i8mm", "sve", "sve2", "sve_bf16", "sme", "sme2"}
)


@dataclass(frozen=True, kw_only=True)
class CpuInfo:
    model: str
    architecture: str
    flags: frozenset[str]  # Such as avx2, avx512f, avx512_bf16, amx_bf16, neon, bf16.
    cores: int  # Logical cores in the affinity mask.
    quota: float | None  # The container's CPU quota, in cores.

    @property
    def threads(self) -> int:
        """How many threads can run at once. A fraction is dropped: one throttled thread stalls all the others."""
        return self.cores if self.quota is None else max(1, min(self.cores, int(self.quota)))


def cpu_info() -> CpuInfo:
    found = torch.cpu.get_capabilities()
    return CpuInfo(
        model=_proc_field("cpuinfo", "model name") or found.get("cpu_name") or platform.machine(),
        architecture=found["architecture"],
        flags=frozenset(_RESPELLED.get(name, name) for name in _EXTENSIONS if found.get(name)),
        cores=_allowed_cores(),
        quota=cgroups.cpu_quota(),
    )


@contextmanager
def limit_threads() -> Iterator[int]:
    """Hold torch to the threads that can really run, and yield that count. A lower setting stays as it is."""
    before = torch.get_num_threads()
    usable = cpu_info().threads
    if before <= usable:
        yield before
        return
    torch.set_num_threads(usable)
    try:
        yield usable
    finally:
        torch.set_num_threads(before)


def memory() -> Memory:
    """Host memory within the container's limit. Reclaimable page cache counts as free."""
    system = psutil.virtual_memory()
    total, free = system.total, system.available
    if bound := cgroups.memory_bound():
        total, free = min(total, bound.limit), min(free, bound.free)
    resident = psutil.Process().memory_info().rss
    return Memory(total=total, free=free, used=resident, reserved=resident, peak=max(resident, _peak_resident()))


def reset_peak_memory() -> bool:
    """Restart the peak resident set from now, which only Linux allows."""
    try:
        with Path("/proc/self/clear_refs").open("r+b", buffering=0) as file:
            file.write(b"5")
    except OSError:
        return False
    return True


def _peak_resident() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if kibibytes := _proc_field("self/status", "VmHWM"):
        return int(kibibytes.split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    process = psutil.Process()
    return len(process.cpu_affinity() or ()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _proc_field(file: str, name: str) -> str | None:
    try:
        text = Path("/proc", file).read_text(errors="replace")
    except OSError:
        return None
    match = re.search(rf"^{name}\s*: *(.+)$", text, re.MULTILINE)
    return match[1].strip() if match else None
