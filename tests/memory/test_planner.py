"""The planner, on headers of the real models' shapes."""

import json
import pickle
import re
import weakref
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anyreel
from anyreel.cli import main
from anyreel.cli.plan import render
from anyreel.engine.film import read_film
from anyreel.engine.hardware import Hardware, RankHardware
from anyreel.engine.memory import footprint, probing, slowdowns, speed
from anyreel.kernels.dispatch import forget_choices
from anyreel.optimize import rows
from anyreel.optimize.measure import measure
from anyreel.platforms import resolve_device
from benchmarks.checkpoint import WAN_14B, Shape, build
from benchmarks.other_checkpoints import build_flux, build_stable_diffusion
from tests import small_families, small_models
from tests.checkpoints.fake_hub import FakeHub
from tests.kernels.racing import Race
from tests.memory import hollow
from tests.memory.hollow import GB, build_hollow, machine
from tests.slow import slow_but
from tests.vae.tiny_decoders import Reference

FOR_POOL = footprint._FOR_POOL
SMALL = {"width": 96, "height": 64, "num_frames": 9}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    builders = {
        "1.3B": (build, Shape()),
        "14B": (build, WAN_14B),
        "flux": (build_flux,),
        "sd": (build_stable_diffusion,),
    }
    built = {}
    for name, (builder, *shape) in builders.items():
        with pytest.MonkeyPatch.context() as patch:
            built[name] = build_hollow(patch, builder, tmp_path_factory.mktemp("hollow") / name, *shape)
    return built


@pytest.fixture
def generator_on(folders, monkeypatch):
    def generator_on(model, hardware, **settings):
        monkeypatch.setattr("anyreel.engine.plan.find_speed", lambda *_: None)
        monkeypatch.setattr(RankHardware, "of", lambda *_: hardware.ranks[0])
        monkeypatch.setattr(footprint, "_FOR_POOL", FOR_POOL if hardware.unified_memory else 0)  # A card has no pool.
        usual = {"device": "cpu", "dtype": "bfloat16", "vae_dtype": "bfloat16", "prompt": "a fox"}
        return anyreel.Generator(folders[model], **usual | settings)

    return generator_on


@pytest.fixture
def plan(generator_on):
    """The plan's `memory`, with its placement's keys and the warnings beside its own."""

    def plan(model, hardware, **settings):
        made = generator_on(model, hardware, **settings).plan()
        return made["memory"] | made["memory"]["placement"] | made["execution"] | {"warnings": made["warnings"]}

    return plan


def whole_plan(generator):
    """With what `plan()` leaves out: the retries, and each stage's working memory."""
    return generator._plan(*read_film(generator._planner, {}))


@pytest.mark.parametrize(
    ("model", "hardware", "settings", "offload"),
    [
        ("1.3B", machine(24, host=64), {}, "none"),
        ("1.3B", machine(12, host=64), {}, "components"),
        ("1.3B", machine(80, host=64), {"memory_limit": "12GB"}, "components"),
        ("1.3B", machine(64), {"memory_limit": "5GB", "dtype": "float32", "num_frames": 17}, "disk"),
        ("14B", machine(80, host=64), {}, "none"),
        ("14B", machine(24, host=64), {}, "host"),
        ("14B", machine(24, host=12), {}, "disk"),
        ("14B", machine(24), {}, "disk"),
        ("14B", machine(24, host=64), {"quantize": "int8"}, "components"),
        ("flux", machine(24, host=64), {}, "none"),
        ("sd", machine(2.4, host=64), {}, "host"),
    ],
)
def test_auto_takes_the_fastest_placement_that_fits(plan, model, hardware, settings, offload):
    made = plan(model, hardware, **settings)
    assert made["offload"] == offload
    assert "tiles" not in made["decoding"] or model == "sd"
    assert made["peak"]["device_bytes"] < made["budget"]["device_bytes"] <= hardware.available + hardware.host_used
    assert made["peak"]["device_bytes"] < min(hardware.available, int(settings.get("memory_limit", "99GB")[:-2]) * GB)
    assert made["peak"]["host_bytes"] < hardware.host_available
    assert ("quantize" in made["approximations"]) == ("quantize" in settings)


@pytest.mark.parametrize(
    ("model", "flags", "placement"),
    [
        ("1.3B", [], ("components", "released")),
        ("1.3B", ["--offload=none"], ("none", "kept")),
        ("flux", ["--width=256", "--height=256", "--dtype=bfloat16"], ("none", "kept")),  # It would not save 1 GB.
    ],
)
def test_a_command_for_one_video_keeps_no_model_beyond_its_stage(folders, model, flags, placement, capsys, monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS_EACH", 0)
    monkeypatch.setattr(Hardware, "of", lambda *_: machine(128))
    folder = folders[model]
    assert main(["plan", f"--model={folder}", "--device=cpu", "--json", *flags]) == 0
    planned = json.loads(capsys.readouterr().out)["memory"]["placement"]
    assert (planned["offload"], planned["between_stages"]) == placement
    assert anyreel.Generator(folder, device="cpu").plan()["memory"]["placement"]["between_stages"] == "kept"


def test_streaming_from_the_host_pins_the_blocks_and_suggests_int8(plan):
    made = plan("14B", machine(32, host=64))
    assert made["stages"]["denoise"]["pinned_bytes"] == pytest.approx(
        made["blocks"]["transformer"]["host"] * 703e6, 0.01
    )
    assert plan("14B", machine(32, host=64), offload="host")["peak"]["pinned_bytes"] == pytest.approx(40 * 703e6, 0.01)
    assert any("With quantize int8 they would fit" in warning for warning in made["warnings"])
    assert not any("int8" in warning for warning in plan("14B", machine(14, host=64))["warnings"])


@pytest.mark.parametrize("int8_seconds", [0.5, 2])
def test_int8_is_not_suggested_where_it_measures_slower(plan, monkeypatch, tmp_path, int8_seconds):
    race = Race(monkeypatch, tmp_path)
    monkeypatch.setattr(speed, "_is_here", lambda *_: True)
    monkeypatch.setattr(
        slowdowns, "build_linear", lambda weight, bias, how: race.slowed(len, int8_seconds if how.quantize else 1)
    )
    warnings = plan("14B", machine(24, host=64))["warnings"]
    forget_choices()
    assert any("quantize int8" in warning for warning in warnings) == (int8_seconds < 1)


def test_14b_on_a_24_gb_card_with_26_gb_of_host_memory_leaves_nothing_on_disk(plan, generator_on):
    made = generator_on("14B", machine(24, host=26)).plan()
    placement, blocks = made["memory"]["placement"], made["memory"]["blocks"]
    assert (placement["offload"], placement["between_stages"]) == ("host", "kept")
    assert blocks["text_encoder"] == {"device": 0, "host": 24, "disk": 0}
    on_device = placement["resident_blocks"]
    assert blocks["transformer"] == {"device": on_device, "host": 40 - on_device, "disk": 0}
    assert re.search(
        rf"Blocks of transformer +{on_device} on the device, {40 - on_device} in host memory\n", render(made)
    )
    # Within the margins, one more block would not fit.
    assert 0 <= (24 * GB - 0.7 * GB) / 1.1 - made["memory"]["peak"]["device_bytes"] < 703e6


@pytest.mark.parametrize(("frames", "is_pooled"), [(81, True), (5, False)])
def test_a_cpus_plan_has_room_for_idle_buffers_where_activations_are_large(
    generator_on, monkeypatch, frames, is_pooled
):
    def working():
        return next(stage.each.peak for stage, _ in whole_plan(generator).memory.work if stage.name == "denoise")

    generator = generator_on("1.3B", machine(64), num_frames=frames)
    planned = working()
    monkeypatch.setattr(footprint, "_FOR_POOL", 0)
    assert planned - working() == pytest.approx(is_pooled * FOR_POOL * 32_760 * 1536 * 2, rel=0.05)


def test_with_less_memory_no_block_moves_to_a_faster_place(plan):
    def counts(device, host):
        made = plan("14B", machine(device, host=host), num_frames=17)
        assert made["peak"]["device_bytes"] < device * GB
        assert made["peak"]["host_bytes"] < host * GB
        return made["blocks"]["transformer"]

    on_disk = [counts(16, host)["disk"] for host in (32, 16, 8, 2)]
    assert 0 == on_disk[0] < on_disk[1] < on_disk[2] < on_disk[3] < 40
    on_device = [counts(device, 64)["device"] for device in (48, 24, 16, 8)]
    assert 40 == on_device[0] > on_device[1] > on_device[2] > on_device[3]


@pytest.mark.parametrize(
    ("build", "device", "host", "size"),
    [
        (hollow.build_h3, 24, 32, {"width": 1344, "height": 768, "num_frames": 124}),
        pytest.param(
            hollow.build_ltx2, 24, 32, {"width": 1536, "height": 1024, "num_frames": 121}, marks=pytest.mark.slow
        ),
        (hollow.build_flux2, 8, 16, {"width": 1024, "height": 1024}),
        *(
            pytest.param(build, 8, 16, {"width": 1024, "height": 1024}, marks=pytest.mark.slow)
            for build in (hollow.build_flux3, hollow.build_krea2, hollow.build_z_image)
        ),
    ],
)
def test_models_and_text_encoders_larger_than_the_card_plan_to_fit(
    folders, plan, tmp_path, monkeypatch, build, device, host, size
):
    monkeypatch.setitem(folders, "large", folder := build_hollow(monkeypatch, build, tmp_path / "model"))
    assert (folder / "text_encoder/model.safetensors").stat().st_size > 0.95 * device * GB
    made = plan("large", machine(device, host=host), **size)
    assert made["peak"]["device_bytes"] < device * GB
    assert made["peak"]["host_bytes"] < host * GB
    assert not made["approximations"]
    assert made["blocks"].keys() - {"prompt_upsampler"} == {"text_encoder", "transformer"}
    assert made["blocks"]["text_encoder"]["device"] == 0


def test_as_memory_shrinks_each_saving_comes_in_its_turn_and_tiles_last(plan):
    first_seen, size = {}, 50.0
    request = {"width": 1920, "height": 1088, "num_frames": 1, "dtype": "float32", "vae_dtype": "float32"}
    while True:
        try:
            made = plan("1.3B", machine(size, host=64), **request)
        except anyreel.UnsupportedError:
            break
        first_seen.setdefault(made["offload"], size)
        first_seen.setdefault("strips" if "strips" in made["decoding"] else "whole", size)
        assert any("blended tiles" in warning for warning in made["warnings"]) == ("tiles" in made["decoding"])
        size *= 0.75
    assert first_seen["none"] > first_seen["components"] > first_seen["host"]
    assert first_seen["components"] > first_seen["strips"]


def test_tiles_are_announced_and_decoder_full_forbids_them(plan):
    request = {"width": 2048, "height": 2048}
    tiled = plan("flux", machine(6, host=64), **request)
    assert "tiles" in tiled["decoding"]
    assert any("blended tiles" in warning for warning in tiled["warnings"])
    with pytest.raises(anyreel.UnsupportedError, match="decoder auto, which allows blended tiles"):
        plan("flux", machine(6, host=64), decoder="full", **request)


def test_the_tiny_decoder_is_planned_for_in_place_of_the_vae(plan, generator_on, tmp_path):
    Reference().save(file := tmp_path / "taew2_1.safetensors")
    own, tiny = (plan("1.3B", machine(80), offload="components", decoder=name) for name in ("auto", file))
    assert tiny["stages"]["decode"]["device_bytes"] < own["stages"]["decode"]["device_bytes"] - GB
    retries = whole_plan(generator_on("1.3B", machine(80), decoder=file)).memory.placements
    assert {placement.decoding.describe() for placement in retries} == {"whole frames"}


def test_a_model_says_what_it_lacks(plan):
    notes = {name: " ".join(plan(name, machine(80))["notes"]) for name in ("1.3B", "flux", "sd")}
    assert notes == {
        "1.3B": "",
        "flux": "This pipeline has no decoding in exact strips.",
        "sd": "This pipeline has no chunked activations and no decoding in exact strips.",
    }


@pytest.mark.parametrize("name", small_families.FAMILIES)
def test_every_known_model_is_measured(name, tmp_path):
    build_pipeline, request = small_families.FAMILIES[name]
    build_pipeline().save_pretrained(tmp_path)
    assert "rough" not in " ".join(anyreel.Generator(tmp_path, device="cpu", **request).plan()["memory"]["notes"])


def test_a_model_that_cannot_be_measured_gets_a_rough_estimate_and_says_so(plan, monkeypatch):
    def estimates():
        return [plan(model, machine(80), offload="none") for model in ("flux", "sd")]

    measured = estimates()
    monkeypatch.setattr(probing, "remembered", lambda kind, key, compute: compute())
    monkeypatch.setattr(torch.nn.Module, "__call__", lambda *_, **__: 1 / 0)
    for exact, rough in zip(measured, estimates(), strict=True):
        assert re.search("(transformer|unet) could not be measured, .* rough estimates", " ".join(rough["notes"]))
        assert rough["stages"]["denoise"] == pytest.approx(exact["stages"]["denoise"], 0.25)


@pytest.mark.parametrize(
    ("model", "hardware", "settings", "there_is"),
    [
        ("14B", machine(24, host=64), {"offload": "none"}, "The card has 24.0 GB available"),
        ("14B", machine(24, host=16), {"offload": "host"}, "of host memory to .*, and 16.3 GB is available"),
        ("14B", machine(64), {"memory_limit": "6GB"}, "memory_limit is 6.00 GB"),
        ("1.3B", machine(16), {"width": 16384, "height": 16384, "num_frames": 4093}, "has 16.3 GB"),
        pytest.param(
            "flux", machine(8, host=64), {"width": 16384, "height": 16384}, "has 8.00 GB", marks=pytest.mark.slow
        ),
        ("sd", machine(8), {"width": 16384, "height": 16384}, "has 8.30 GB"),
    ],
)
def test_a_refusal_says_what_is_needed_and_each_setting_it_offers_fits(plan, model, hardware, settings, there_is):
    with pytest.raises(anyreel.UnsupportedError, match=rf"it needs [\d,.]+ GB .*{there_is}") as refusal:
        plan(model, hardware, **settings)
    _, *remedies = str(refusal.value).splitlines()
    assert remedies
    for remedy in remedies:
        plan(model, hardware, **settings | dict(re.findall(r"(\w+) ([\w.]+)(?: and |,.*|$)", remedy)))


def test_the_frames_on_offer_are_the_most_that_fit_and_need_no_new_measurement(plan, monkeypatch):
    with pytest.raises(anyreel.UnsupportedError):  # So it has tried chunks, and each quantization.
        plan("14B", machine(1, host=64), num_frames=1)
    monkeypatch.setattr(probing, "measure", lambda *_, **__: pytest.fail("it was measured again"))
    with pytest.raises(anyreel.UnsupportedError) as refusal:
        plan("14B", machine(6, host=64))
    frames = int(re.search(r"num_frames (\d+)", str(refusal.value))[1])
    with pytest.raises(anyreel.UnsupportedError):
        plan("14B", machine(6, host=64), num_frames=frames + 4)


def test_a_small_request_is_measured_at_fewer_sizes_and_planned_as_by_all(generator_on, monkeypatch):
    def denoising():
        stages = [stage for stage, _ in whole_plan(generator_on("1.3B", machine(80), **SMALL)).memory.work]
        return next(stage.each for stage in stages if stage.name == "denoise")

    counts, points = [], probing.Prober._points
    monkeypatch.setattr(probing.Prober, "_points", lambda *given: counts.append(len(given[2])) or points(*given))
    by_few = denoising()
    assert max(counts) == 3
    monkeypatch.setattr(probing, "_FEWEST_SIZES", 5)
    by_all = denoising()
    assert max(counts) == 5
    assert (by_few.peak, by_few.operations) == (by_all.peak, pytest.approx(by_all.operations))


def test_what_the_process_already_holds_counts_against_the_limit(plan):
    request = {"memory_limit": "8GB", "num_frames": 17}
    assert plan("1.3B", machine(64), **request)["offload"] == "components"
    assert plan("1.3B", machine(64, used=5), **request)["offload"] == "disk"


@pytest.mark.parametrize("stage", ["load", "encode", "denoise", "decode"])
def test_each_retry_needs_less_in_the_stage_that_failed_and_a_named_offload_stays(generator_on, stage):
    for offload in ("auto", "host"):
        memory = whole_plan(generator_on("14B", machine(80, host=128), offload=offload)).memory
        assert pickle.loads(pickle.dumps(memory)) == memory
        chain = [memory.placements[0]]
        while smaller := memory.smaller(chain[-1], stage):
            chain.append(smaller)
        sizes = [memory.describe(placement)["stages"] for placement in chain]
        sizes = [[peak for name, peak in stages.items() if stage in (name, "load")] for stages in sizes]
        totals = [tuple(sum(peak[key] for peak in peaks) for key in ("device_bytes", "host_bytes")) for peaks in sizes]
        assert len(chain) > 1
        assert all(before > after for before, after in pairwise(totals))
        assert offload == "auto" or {placement.offload for placement in chain} == {"host"}
        assert stage in ("load", "decode") or all(placement.decoding.exact for placement in chain)


def test_ranks_divide_the_activations_and_shards_the_weights(plan, generator_on):
    def denoising(workers, **parallel):
        made = plan("14B", machine(80, host=64), offload="components", workers=workers, parallel=parallel)
        return made["stages"]["denoise"]["device_bytes"]

    def shards(memory):
        hardware = machine(memory / GB, host=64)
        return generator_on("14B", hardware, workers=8, parallel={"ulysses": 8}).plan()["parallel"]["shard"]

    blocks, alone, split = 40 * 703e6, denoising(1), denoising(8, ulysses=8, shard=False)
    assert blocks < split < alone - 2 * GB
    assert denoising(8, ulysses=8, shard=True) == pytest.approx(split - blocks * 7 / 8 + 2 * 703e6, 0.02)
    needed = 1.1 * split + 0.7 * GB
    assert (shards(0.99 * needed), shards(1.01 * needed)) == (True, False)


def test_a_second_request_is_planned_like_the_first(wan):
    with anyreel.Generator(wan, device="cpu", num_inference_steps=1, **SMALL) as generator:
        first = generator.generate("a fox").report["memory"]
        assert generator.plan("a fox")["memory"]["budget"] == first["budget"]


class LiveTensors(TorchDispatchMode):
    """The most bytes that tensors made inside have held at once: what an accelerator's allocator would report."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if _is_plain(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if _is_plain(x)):
            if (address := storage.data_ptr()) not in given and address not in self.sizes:
                self.sizes[address] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, address, None)
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def _is_plain(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


@pytest.mark.parametrize("quantize", slow_but(["none", "int8", "int4"], "none", "int8"))
def test_running_one_block_and_layer_of_each_kind_measures_what_running_all_does(tmp_path, monkeypatch, quantize):
    def both_ways(function, blocks, **options):
        results.append((measure(function, blocks=blocks, **options), measure(function, **options)))
        raise InterruptedError  # One size is enough.

    transformer, results = small_models.wan_transformer(num_attention_heads=8, ffn_dim=256, num_layers=3), []
    small_models.wan_pipeline(transformer=transformer).save_pretrained(tmp_path)
    monkeypatch.setattr(probing, "remembered", lambda kind, key, compute: compute())
    monkeypatch.setattr(probing, "measure", both_ways)
    anyreel.Generator(tmp_path, device="cpu", quantize=quantize, **SMALL).plan()
    assert any(whole.attention for _, whole in results)
    for repeated, whole in results:
        assert (repeated.peak, repeated.operations) == (pytest.approx(whole.peak, 0.05), whole.operations)


@pytest.mark.parametrize("in_core", [True, False], ids=["row-wise steps in C++", "in torch"])
@pytest.mark.parametrize(
    ("dtype", "limit"), [("float32", 128), pytest.param("float32", 4096, marks=pytest.mark.slow), ("bfloat16", 256)]
)
def test_wan_s_working_memory_is_that_of_the_tensors_it_makes(tmp_path, monkeypatch, dtype, limit, in_core):
    if not in_core:
        monkeypatch.setattr("anyreel.kernels.rowwise.usable_core", lambda: None)
    # Wide enough to outweigh the sampler's history, which is planned for but which one step does not make.
    transformer = small_models.wan_transformer(num_attention_heads=16, ffn_dim=1400, num_layers=2)
    small_models.wan_pipeline(transformer=transformer).save_pretrained(tmp_path)
    monkeypatch.setattr(rows, "_CPU_ROWS", limit)
    request = {"width": 256, "height": 256, "num_frames": 13, "num_inference_steps": 1, "guidance_scale": 1}
    generator, live = anyreel.Generator(tmp_path, device="cpu", dtype=dtype, prompt="a fox", **request), LiveTensors()

    def watch(progress):
        if (progress.stage, progress.done) == ("denoise", 0):
            live.__enter__()
        elif (progress.stage, progress.done) == ("denoise", 1):
            live.__exit__(None, None, None)
            raise InterruptedError

    with pytest.raises(InterruptedError):
        generator.generate(on_progress=watch)
    stages = [stage for stage, _ in whole_plan(generator).memory.work]
    assert 0.95 <= next(stage.each.peak for stage in stages if stage.name == "denoise") / live.peak <= 1.3


def test_the_command_plans_a_hub_model_without_its_weights_and_keeps_its_measurement(
    wan, cache, tmp_path, monkeypatch, capsys, no_loading
):
    monkeypatch.setattr(speed, "_SECONDS_EACH", 0)
    with FakeHub() as hub:
        hub.install(monkeypatch, tmp_path)
        hub.publish("org/wan", wan)
        flags = [f"--{name}={value}" for name, value in SMALL.items()]
        assert main(["plan", "--model", "org/wan", "--device", "cpu", "--json", *flags]) == 0
        assert not [path for path in hub.downloads if path.endswith(".safetensors")]
    plan = json.loads(capsys.readouterr().out)
    assert plan["memory"]["download_bytes"] >= sum(file.stat().st_size for file in wan.rglob("*.safetensors"))
    assert re.search(r"Request +96×64×9, 50 steps.*denoise +\d\.\d\d GB .* s\n", render(plan), re.DOTALL)

    monkeypatch.setattr(speed, "_rates", lambda *_: pytest.fail("it was measured again"))
    generator, seconds = anyreel.Generator(wan, device="cpu", **SMALL), plan["memory"]["expected_seconds"]
    longer = generator.plan(num_inference_steps=100)["memory"]["expected_seconds"]
    assert (longer["denoise"], longer["decode"]) == pytest.approx((2 * seconds["denoise"], seconds["decode"]))
    for file in (cache.parent / "speed").iterdir():
        file.write_text('{"linear": 0')
    assert generator.plan()["memory"]["expected_seconds"] is None


def test_the_command_refuses_with_status_2(wan, capsys, no_loading):
    assert main(["plan", "--model", str(wan), "--memory-limit", "100MB", "--width", "96", "--height", "64"]) == 2
    assert "memory_limit is 0.10 GB" in " ".join(capsys.readouterr().err.split())


def test_speed_is_not_measured_on_a_worker_s_card_and_a_full_card_fails_no_plan(wan, cache, monkeypatch):
    def full(*_):
        tried.append(True)
        raise torch.OutOfMemoryError

    config, tried = whole_plan(anyreel.Generator(wan, device="cpu", **SMALL)).config, []
    monkeypatch.setattr(speed, "_rates", full)
    hardware = Hardware.of(cpu := resolve_device("cpu"))
    assert speed.find_speed(config, cpu, hardware, 1e15) is None
    card = SimpleNamespace(name=cpu.name, torch_device=torch.device("cuda"))
    assert speed.find_speed(config, card, replace(hardware, in_workers=True), 1e15) is None
    assert tried == [True]
