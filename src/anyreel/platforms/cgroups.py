"""A container's memory limit and CPU quota, under cgroup v1 and v2. psutil and `os.cpu_count` see neither."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")
_V1_UNLIMITED = 2**62  # "No limit" is 2⁶³ rounded down to a page.

# The limit, the usage, and the prefix of the hierarchical counters in memory.stat: v2, then v1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


class MemoryBound(NamedTuple):
    limit: int
    free: int


def memory_bound() -> MemoryBound | None:
    """The tightest limit and the least headroom among this process's group and its ancestors."""
    bounds = [bound for group in _groups("memory") if (bound := _memory_bound(group))]
    if not bounds:
        return None
    return MemoryBound(min(bound.limit for bound in bounds), min(bound.free for bound in bounds))


def cpu_quota() -> float | None:
    """The tightest quota, in cores."""
    return min((quota for group in _groups("cpu") if (quota := _cpu_quota(group))), default=None)


def _memory_bound(group: Path) -> MemoryBound | None:
    for limit_file, usage_file, prefix in _MEMORY_FILES:
        limit = _number(_read(group / limit_file))
        if limit is None or limit >= _V1_UNLIMITED:
            continue
        counters = dict(line.partition(" ")[::2] for line in _read(group / "memory.stat").splitlines())
        # Usage includes the page cache, which the kernel drops before it kills. A checkpoint just read fills it.
        cache = sum(_number(counters.get(prefix + name, "")) or 0 for name in ("inactive_file", "active_file"))
        held = max(0, (_number(_read(group / usage_file)) or 0) - cache)
        return MemoryBound(limit, max(0, limit - held))
    return None


def _cpu_quota(group: Path) -> float | None:
    fields = _read(group / "cpu.max").split()
    if len(fields) != 2:
        fields = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
    quota, period = map(_number, fields)
    return quota / period if quota and period else None


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of each ancestor that is mounted."""
    memberships = {}
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        memberships.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))

    folders = []
    for line in _read(_ROOT / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.partition(" ")[0]
        if kind == "cgroup2":
            group = memberships.get("")
        elif kind == "cgroup" and controller in filesystem.split()[-1].split(","):
            group = memberships.get(controller)
        else:
            continue
        if group is None:
            continue
        mounted_root, mount_point = mount.split()[3:5]
        # A container often sees only its own subtree, while its membership is spelled from the host's root.
        inside = group.is_relative_to(mounted_root) and ".." not in group.parts
        relative = group.relative_to(mounted_root) if inside else PurePosixPath()
        folders += [_ROOT / mount_point.lstrip("/") / part for part in (relative, *relative.parents)]
    return folders


def _number(text: str) -> int | None:
    """None for the spellings of "no limit" ("max", -1) and for a missing file."""
    return int(text) if text.isdecimal() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
