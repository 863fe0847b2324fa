import os
from types import SimpleNamespace

import pytest
import torch

from anyreel import platforms
from anyreel.platforms import host
from tests.platforms.simulation import HOST_AVAILABLE, HOST_TOTAL
from tests.platforms.vendors import GIB, Card


def v2(groups, member="/pod/job", mounted="/"):
    files = {
        "proc/self/cgroup": f"0::{member}\n",
        "proc/self/mountinfo": f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 22 0:26 {mounted} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
    }
    return files | {f"sys/fs/cgroup/{path}": f"{value}\n" for path, value in groups.items()}


def v1(groups, member="/pod/job", mounted="/"):
    files = {
        "proc/self/cgroup": f"5:memory:{member}\n4:cpu,cpuacct:{member}\n3:cpuset:/\n0::/\n",
        "proc/self/mountinfo": f"31 22 0:27 {mounted} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        f"32 22 0:28 {mounted} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
        "33 22 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n",
    }
    return files | {f"sys/fs/cgroup/{path}": f"{value}\n" for path, value in groups.items()}


MEMORY_CASES = {
    "no cgroups": ({}, HOST_TOTAL, HOST_AVAILABLE),
    "v2 unlimited": (v2({"pod/job/memory.max": "max"}), HOST_TOTAL, HOST_AVAILABLE),
    "v2 above the host's": (v2({"pod/job/memory.max": 999 * GIB}), HOST_TOTAL, HOST_AVAILABLE),
    "v2 with page cache": (
        v2(
            {
                "pod/job/memory.max": 16 * GIB,
                "pod/job/memory.current": 15 * GIB,
                "pod/job/memory.stat": f"anon {4 * GIB}\ninactive_file {8 * GIB}\nactive_file {2 * GIB}\nshmem {GIB}",
            }
        ),
        16 * GIB,
        11 * GIB,
    ),
    "v2 tighter parent": (v2({"pod/job/memory.max": 16 * GIB, "pod/memory.max": 8 * GIB}), 8 * GIB, 8 * GIB),
    "v2 parent filled by a sibling": (
        v2({"pod/job/memory.max": 16 * GIB, "pod/memory.max": 32 * GIB, "pod/memory.current": 30 * GIB}),
        16 * GIB,
        2 * GIB,
    ),
    "v2 in a namespace": (v2({"memory.max": 4 * GIB}, member="/"), 4 * GIB, 4 * GIB),
    "v2 over its limit": (v2({"memory.max": 4 * GIB, "memory.current": 5 * GIB}), 4 * GIB, 0),
    "v1 unlimited": (v1({"memory/pod/job/memory.limit_in_bytes": 9223372036854771712}), HOST_TOTAL, HOST_AVAILABLE),
    "v1 parent with page cache": (
        v1(
            {
                "memory/pod/job/memory.limit_in_bytes": 9223372036854771712,
                "memory/pod/memory.limit_in_bytes": 8 * GIB,
                "memory/pod/memory.usage_in_bytes": 7 * GIB,
                "memory/pod/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GIB}",
            }
        ),
        8 * GIB,
        4 * GIB,
    ),
    "v1 with a subtree mounted": (
        v1({"memory/memory.limit_in_bytes": 6 * GIB, "memory/job/memory.limit_in_bytes": 2 * GIB}, mounted="/pod"),
        2 * GIB,
        2 * GIB,
    ),
}


@pytest.mark.parametrize(("files", "total", "free"), MEMORY_CASES.values(), ids=MEMORY_CASES)
def test_the_memory_budget_is_the_containers(machine, files, total, free):
    machine.write_root(files)
    memory = platforms.resolve_device("cpu").memory()
    assert (memory.total, memory.free) == (total, free)


def test_a_container_bounds_unified_memory_but_not_a_gpus_own(machine):
    machine.write_root(v2({"pod/memory.max": 8 * GIB}))
    unified, discrete = machine.install("cuda", [Card("Orin", integrated=True), Card("H100")]).devices()
    assert (unified.memory().total, unified.memory().free, discrete.memory().total) == (8 * GIB, 8 * GIB, 80 * GIB)


V1_JOB = "cpu,cpuacct/pod/job/cpu.cfs_"
THREAD_CASES = {
    "affinity alone": ({}, 12),
    "v2 unlimited": (v2({"pod/job/cpu.max": "max 100000"}), 12),
    "v2 above the affinity": (v2({"pod/job/cpu.max": "6400000 100000"}), 12),
    "v2 tighter parent": (v2({"pod/job/cpu.max": "800000 100000", "pod/cpu.max": "200000 50000"}), 4),
    "v2 fraction": (v2({"pod/job/cpu.max": "250000 100000"}), 2),
    "v2 under one core": (v2({"pod/job/cpu.max": "50000 100000"}), 1),
    "v1 unlimited": (v1({f"{V1_JOB}quota_us": -1, f"{V1_JOB}period_us": 100000}), 12),
    "v1": (v1({f"{V1_JOB}quota_us": 300000, f"{V1_JOB}period_us": 100000}), 3),
}


@pytest.mark.parametrize(("files", "threads"), THREAD_CASES.values(), ids=THREAD_CASES)
def test_threads_follow_the_quota_and_the_affinity_mask(machine, monkeypatch, files, threads):
    machine.write_root(files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    assert platforms.cpu_info().threads == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_a_real_affinity_mask_is_seen():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert platforms.cpu_info().threads == 1
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(("own", "inside"), [(3, 2), (1, 1)])
def test_limit_threads_only_lowers_and_restores(monkeypatch, own, inside):
    monkeypatch.setattr(host, "cpu_info", lambda: SimpleNamespace(threads=2))
    before = torch.get_num_threads()
    torch.set_num_threads(own)
    try:
        with platforms.limit_threads() as threads:
            assert threads == torch.get_num_threads() == inside
        assert torch.get_num_threads() == own
    finally:
        torch.set_num_threads(before)


ZEN4 = {"architecture": "x86_64", "avx2": True, "avx512_f": True, "avx512_bf16": True, "amx_bf16": False}


@pytest.mark.parametrize(
    ("found", "onednn", "ceiling", "dtype", "reason"),
    [
        (ZEN4, True, "", torch.bfloat16, "native bf16"),
        (ZEN4, True, "AVX512_CORE_AMX", torch.bfloat16, "native bf16"),
        (ZEN4, True, "avx2", torch.float32, "ONEDNN_MAX_CPU_ISA"),
        (ZEN4 | {"avx512_bf16": False}, True, "", torch.float32, "no bf16 instructions"),  # oneDNN would emulate it.
        ({"architecture": "arm64", "neon": True, "bf16": True}, True, "", torch.bfloat16, "native bf16"),
        ({"architecture": "arm64", "neon": True, "bf16": True}, False, "", torch.float32, "this build of torch"),
        ({"architecture": "arm64", "neon": True}, True, "", torch.float32, "no bf16 instructions"),
    ],
)
def test_a_cpu_takes_bf16_only_where_torch_runs_it_natively(
    machine, monkeypatch, found, onednn, ceiling, dtype, reason
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn, raising=False)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", ceiling)
    choice = platforms.resolve_device("cpu").fastest_dtype()
    assert choice.dtype == dtype
    assert reason in choice.reason


def test_the_flags_agree_with_the_kernels():
    listed = host._proc_field("cpuinfo", "flags")
    if listed is None:
        pytest.skip("needs Linux on x86")
    compared = {"avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512_vnni", "avx512_bf16"}
    assert platforms.cpu_info().flags & compared == set(listed.split()) & compared
