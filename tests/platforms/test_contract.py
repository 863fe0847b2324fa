"""What every platform promises. Each runs on its real device where there is one, and is simulated otherwise."""

import json
import pickle
import random
from contextlib import nullcontext

import pytest
import torch

from anyreel import platforms
from anyreel.errors import SettingsError, UnsupportedError
from tests.platforms.simulation import Machine, Transfers

MIB = 2**20
NAMES = ["cuda", "rocm", "xpu", "mps", "ascend", "musa", "tpu", "hpu", "cpu"]
REAL = {platform.name: platform for platform in platforms.all_platforms() if platform.devices()}


@pytest.fixture(params=NAMES, ids=lambda name: f"{name}-{'hardware' if name in REAL else 'simulated'}")
def name(request):
    return request.param


@pytest.fixture
def simulated(name, monkeypatch, tmp_path):
    """The simulated machine, or None on hardware."""
    if name in REAL:
        monkeypatch.setenv("ANYREEL_PLATFORM", name)
        return None
    machine = Machine(monkeypatch, tmp_path)
    machine.install(name)
    return machine


@pytest.fixture
def platform(simulated):
    return platforms.current()


@pytest.fixture
def device(platform):
    return platform.devices()[0]


def test_the_suite_covers_every_platform(machine):
    assert [platform.name for platform in platforms.all_platforms()] == NAMES


def test_detection_finds_the_devices_and_starts_nothing(name, platform, simulated):
    assert platform.name == name
    assert [device.index for device in platform.devices()] == list(range(platform.detect().count))
    assert platforms.fallback_reason() is None
    assert platforms.resolve_device() is platform.devices()[0]
    if simulated:
        assert len(platform.devices()) == len(simulated.cards)
        assert not simulated.runtime.started


def test_every_spelling_gives_the_same_device(platform):
    for device in platform.devices():
        spellings = [device, device.index, str(device.index), str(device), f" {platform.name.upper()}:{device.index}"]
        assert all(platforms.resolve_device(spelling) is device for spelling in spellings)
    with pytest.raises(SettingsError, match=f"Choose from: {platform.devices()[0]}"):
        platforms.resolve_device(f"{platform.device_type}:{len(platform.devices())}")


def test_a_tensors_device_leads_back(device):
    if device.torch_device.type == "privateuseone":
        pytest.skip("only the vendor's package can give this device type its name")
    assert platforms.resolve_device(device.torch_device) is device


def test_the_description_is_plain_data(device, simulated):
    description = device.describe()
    assert json.loads(json.dumps(description)) == description
    assert pickle.loads(pickle.dumps(device.properties)) == device.properties
    assert description["name"] == (simulated.cards[0].name if simulated else device.name) != ""
    assert description["runtime_version"] or device.platform.name in ("cpu", "mps")


def test_the_fastest_dtype_is_native_and_the_decoder_never_gets_fp16(device):
    dtype, reason = device.fastest_dtype()
    supports = device.supports
    assert dtype == (torch.bfloat16 if supports.bf16 else torch.float16 if supports.fp16 else torch.float32)
    assert "bf16" in reason
    assert device.defaults().vae_dtype == (torch.bfloat16 if supports.bf16 else torch.float32)
    assert device.defaults().offload != device.properties.unified_memory


def test_memory_adds_up(device):
    memory = device.memory()
    assert 0 < memory.free <= memory.available <= memory.total
    assert memory.used <= memory.reserved <= memory.total
    assert memory.used <= memory.peak


def test_memory_follows_an_allocation_and_its_release(device, simulated):
    before = device.memory().used
    if simulated:
        card = simulated.cards[0]
        card.used += 256 * MIB
    else:
        tensor = torch.ones(256 * MIB, dtype=torch.uint8, device=device.torch_device)
        device.synchronize()
    high = device.memory()
    assert high.used - before > 200 * MIB
    if simulated:
        card.used -= 256 * MIB
    else:
        del tensor
    device.release_memory()
    low = device.memory()
    assert high.used - low.used > 200 * MIB
    assert low.peak - low.used > 200 * MIB
    assert low.reserved - low.used < 200 * MIB
    if device.reset_peak_memory():
        assert device.memory().peak - low.used < 200 * MIB


def test_the_peak_can_be_reset_before_anything_else(device):
    assert device.reset_peak_memory() or device.platform.name in ("tpu", "cpu")


def test_synchronizing(platform, device, simulated):
    if not simulated:
        product = torch.ones(64, 64, device=device.torch_device) @ torch.ones(64, 64, device=device.torch_device)
        platform.synchronize_all()
        stream = device.current_stream()
        assert stream is None or stream.query()
        assert product[0, 0] == 64
        return
    device.activate()
    device.synchronize()
    assert simulated.cards[0] in simulated.runtime.synchronized
    platform.synchronize_all()
    own_cards = simulated.cards[:1] if platform.name == "hpu" else simulated.cards
    assert all(card in simulated.runtime.synchronized for card in own_cards)


def test_streams_are_made_once_on_demand_and_scoped(device, simulated):
    device.describe()
    assert not simulated or simulated.runtime.streams_made == 0
    outer, side = device.current_stream(), device.stream("copy")
    with device.use_stream(side):
        inner = device.current_stream()
    if not device.supports.streams:
        assert outer is side is inner is None
        assert not device.supports.async_output
        return
    assert device.stream("copy") is side is not device.stream("other")
    assert inner.stream_id == side.stream_id != outer.stream_id == device.current_stream().stream_id


def test_a_rank_gets_and_activates_its_device(platform, simulated):
    last = len(platform.devices()) - 1 if simulated else 0
    device = platforms.device_for_rank(last)
    device.activate()
    assert device.index == last
    assert not simulated or simulated.runtime.current == last


def test_an_isolated_worker_sees_one_device(platform, simulated, monkeypatch):
    variables = platform.devices()[-1].isolating_environment()
    assert list(variables) == list(platform.visibility_variables[:1])
    if simulated:
        for variable, value in variables.items():
            assert value == "1"
            monkeypatch.setenv(variable, value)
        assert len(platform.devices()) == 1


def test_float64_arrives_only_where_it_exists(device, simulated):
    values = torch.tensor([1 / 3], dtype=torch.float64)
    with Transfers(simulated.cards[0]) if simulated else nullcontext():
        placed = device.put(values)
    assert placed.dtype == (torch.float64 if device.supports.float64 else torch.float32)
    assert placed.item() == pytest.approx(1 / 3)


def test_complex_arrives_only_where_it_exists(device, simulated):
    values = torch.tensor([1j], dtype=torch.complex128)
    with Transfers(simulated.cards[0]) if simulated else nullcontext():
        if device.supports.complex:
            assert device.put(values).item() == 1j
        else:
            with pytest.raises(UnsupportedError, match="view_as_real"):
                device.put(values)
    assert not (device.supports.complex and device.platform.name == "ascend")


def test_seeding_repeats_the_draws(device, simulated):
    def draw():
        platforms.seed_everything(7)
        return random.random(), torch.rand(1, device="cpu" if simulated else device.torch_device).item()

    assert draw() == draw()
    assert not simulated or simulated.runtime.seed == 7


def test_inference_mode_records_no_gradients(device):
    with device.inference_mode():
        result = torch.ones(1, requires_grad=True) * 2
    assert not result.requires_grad
    assert result.is_inference() == (device.platform.name != "tpu")
    assert torch.is_grad_enabled()


def test_the_veto_follows_the_listed_quantizations(device):
    device.check("wan")
    assert "int8" in device.supports.quantizations
    for quantization in ("int8", "int4", "gguf", "fp8", "nvfp4"):
        possible = quantization in device.supports.quantizations
        with nullcontext() if possible else pytest.raises(UnsupportedError, match=f"{quantization}.*Choose.*int8"):
            device.check("wan", quantization)


def test_collectives_ray_and_compiler(name, platform):
    expected = {
        "cuda": ("nccl", "NCCL", "GPU", "inductor"),
        "rocm": ("nccl", "RCCL", "GPU", "inductor"),
        "xpu": ("xccl", "oneCCL", "GPU", "inductor"),
        "mps": ("gloo", "Gloo", None, "inductor"),
        "ascend": ("hccl", "HCCL", "NPU", "inductor"),
        "musa": ("mccl", "MCCL", None, "inductor"),
        "tpu": ("xla", "libtpu", "TPU", "openxla"),
        "hpu": ("hccl", "HCCL", "HPU", "hpu_backend"),
        "cpu": ("gloo", "Gloo", "CPU", "inductor"),
    }
    collectives = platform.collectives()
    assert (collectives.backend, collectives.library, platform.ray_resource, platform.compile_backend) == expected[name]
    assert collectives.through_host == (name == "mps")


def test_the_collective_library_can_be_overridden(platform, monkeypatch, tmp_path):
    library = tmp_path / "libccl.so"
    monkeypatch.setenv("ANYREEL_COLLECTIVE_LIBRARY", str(library))
    with pytest.raises(SettingsError, match="is not a file"):
        platform.collectives()
    library.touch()
    assert platform.collectives().library_path == str(library)
