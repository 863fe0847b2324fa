"""What is peculiar to one platform other than CUDA and the CPU."""

from contextlib import nullcontext

import pytest
import torch

from anyreel import platforms
from anyreel.errors import UnsupportedError
from tests.platforms.simulation import HOST_AVAILABLE, HOST_TOTAL
from tests.platforms.vendors import GIB, Card


@pytest.mark.parametrize(
    ("target", "generation", "dtype", "fp8"),
    [
        ("gfx90a:sramecc+:xnack-", "CDNA 2", torch.bfloat16, False),
        ("gfx950", "CDNA 4", torch.bfloat16, True),
        ("gfx1030", "RDNA 2", torch.float16, False),
        ("gfx1100", "RDNA 3", torch.bfloat16, False),
        ("gfx1201", "RDNA 4", torch.bfloat16, True),
    ],
)
def test_an_amd_card_is_judged_by_its_target_not_by_nvidias_capabilities(machine, target, generation, dtype, fp8):
    machine.install("rocm", [Card("Radeon", (10, 3), target=target)])
    device = platforms.resolve_device("cuda")
    assert (device.platform.name, device.properties.generation) == ("rocm", generation)
    assert (device.fastest_dtype().dtype, device.supports.fp8) == (dtype, fp8)
    assert "nvfp4" not in device.supports.quantizations


@pytest.mark.parametrize(
    ("target", "built", "refused"),
    [
        ("gfx1031", "gfx90a gfx1030", True),
        ("gfx90a:sramecc+:xnack-", "gfx90a:xnack- gfx1030", False),
        ("gfx1103", "gfx90a gfx11-generic", False),
    ],
)
def test_an_amd_card_that_this_torch_has_no_kernels_for_is_refused_when_planning(machine, target, built, refused):
    (device,) = machine.install("rocm", [Card("Radeon", target=target)]).devices()
    machine.runtime.targets = built.split()
    with pytest.raises(UnsupportedError, match=r"gfx1031.*HSA_OVERRIDE_GFX_VERSION") if refused else nullcontext():
        device.check("wan")


@pytest.mark.parametrize(("total", "unified"), [(3 * HOST_TOTAL, False), (HOST_TOTAL + 3 * GIB, True)])
def test_memory_that_the_firmware_set_aside_for_an_apu_is_not_capped_by_the_hosts(machine, total, unified):
    (device,) = machine.install("rocm", [Card("Radeon 8060S", total=total, integrated=True)]).devices()
    assert (device.properties.unified_memory, device.memory().total) == (unified, HOST_TOTAL if unified else total)


def test_rocm_leaves_the_default_stream_in_order_and_keeps_the_current_device(machine):
    first, second = machine.install("rocm").devices()
    stream = second.current_stream()
    assert stream.stream_id != 0
    assert [waited.stream_id for waited in stream.waited_for] == [0]
    assert second.current_stream() is machine.runtime.streams[1] is stream
    assert machine.runtime.current == 0
    first.activate()
    assert machine.runtime.streams[0].stream_id != 0


@pytest.mark.parametrize("name", ["cuda", "rocm", "xpu"])
def test_a_scoped_activation_gives_the_callers_device_back(machine, name):
    _, second = machine.install(name).devices()
    with second.activated():
        assert machine.runtime.current == 1
    assert machine.runtime.current == 0


def test_cuda_stays_on_the_default_stream(machine):
    assert machine.install("cuda").devices()[0].current_stream().stream_id == 0


@pytest.mark.parametrize("float64", [True, False])
def test_float64_on_intel_depends_on_the_card(machine, float64):
    (device,) = machine.install("xpu", [Card("Intel GPU", float64=float64)]).devices()
    assert device.supports.float64 == float64


@pytest.mark.parametrize(("integrated", "free"), [(False, 195 * GIB), (True, HOST_AVAILABLE)])
def test_an_intel_gpu_without_the_free_memory_query(machine, monkeypatch, integrated, free):
    def fail(device=None):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    (device,) = machine.install("xpu", [Card("Intel GPU", total=200 * GIB, integrated=integrated)]).devices()
    monkeypatch.setattr(machine.module, "mem_get_info", fail)
    assert device.memory().free == free


@pytest.mark.parametrize(("budget", "free"), [(48 * GIB, 43 * GIB), (120 * GIB, HOST_AVAILABLE)])
def test_a_mac_is_bound_by_metals_budget_and_by_the_host(machine, budget, free):
    (device,) = machine.install("mps", [Card("Apple M3", total=budget)]).devices()
    assert (device.memory().total, device.memory().free) == (budget, free)


@pytest.mark.parametrize(("macos", "recent"), [((13, 6), False), ((14, 0), True)])
def test_bf16_and_complex_need_macos_14(machine, macos, recent):
    (device,) = machine.install("mps").devices()
    machine.macos = macos
    assert device.fastest_dtype().dtype == (torch.bfloat16 if recent else torch.float16)
    assert (device.supports.complex, device.supports.float64) == (recent, False)


def test_a_macs_peak_is_the_allocators_or_else_the_highest_reading(machine, monkeypatch):
    def fail(device=None):
        raise RuntimeError("Allocator for mps is not a DeviceAllocator.")

    (device,) = machine.install("mps").devices()
    card = machine.cards[0]
    assert device.memory().peak == card.peak > card.used
    monkeypatch.setattr(torch.accelerator, "max_memory_allocated", fail)
    assert device.reset_peak_memory()
    assert device.memory().peak == card.used


@pytest.mark.parametrize("name", ["ascend", "musa"])
def test_an_older_chip_without_bf16_runs_in_fp16(machine, name):
    (device,) = machine.install(name, [Card("older chip", bf16=False)]).devices()
    assert device.fastest_dtype().dtype == torch.float16


@pytest.mark.parametrize(("name", "kind"), [("ascend", "npu"), ("musa", "musa")])
def test_plugin_devices_have_the_vendors_type(machine, name, kind):
    assert str(machine.install(name).devices()[1]) == f"{kind}:1"


def test_googles_network_card_is_not_a_tpu(machine):
    machine.install("tpu", [])
    assert "no TPU is on the PCI bus" in platforms.fallback_reason()


def test_a_gaudi_process_drives_the_first_card_it_asks_about(machine):
    first, second = machine.install("hpu").devices()
    assert second.name == "GAUDI2"
    assert machine.runtime.contexts == {1}
    assert second.torch_device == torch.device("hpu", 0)
    assert platforms.resolve_device(second.torch_device) is second
    assert platforms.most_free() is second
    assert second.memory().available == second.memory().total - second.memory().used
    with pytest.raises(UnsupportedError, match="already drives hpu:1"):
        first.activate()


def test_the_driver_version_is_read_from_its_file(machine, monkeypatch, tmp_path):
    platform = machine.install("ascend")
    monkeypatch.setattr(platform, "driver_version_file", str(tmp_path / "version.info"))
    assert platform.driver_version() is None
    (tmp_path / "version.info").write_text("Version=24.1.0\nascendhal_version=7.35.23\n")
    assert platform.driver_version() == "24.1.0"
