"""LoRAs and single files through a Generator: the right result, and nothing left over for the next request."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import anyreel
from anyreel.errors import CheckpointError
from anyreel.optimize.lora.merge import Merge
from tests import small_families, small_models
from tests.checkpoints.originals import converted, original_weights
from tests.optimize.lora_files import added, random_lora, write
from tests.parity import assert_parity, relative_error, run_stock

FAMILIES = {
    "wan": (small_models.wan_pipeline, {"width": 32, "height": 32, "num_frames": 5, "guidance_scale": 5}),
    "flux": (small_families.flux_pipeline, {"width": 48, "height": 32, "guidance_scale": 3.5}),
}


class Case:
    """A checkpoint and LoRAs for it. `stock` and the file `single` have the first one's delta in their weights."""

    def __init__(self, family, folder):
        build, request = FAMILIES[family]
        self.request = request | {"prompt": "a fox on ice", "num_inference_steps": 2, "seed": 1}
        self.folder, self.base, self.stock = folder, folder / "base", build()
        self.stock.save_pretrained(self.base)
        original = original_weights(self.stock.transformer)
        first, deltas = random_lora(original, "kohya", alpha=8.0)
        self.first = write(folder / "first.safetensors", first) + ":0.5"
        self.second = write(folder / "second.safetensors", random_lora(original, "comfy", seed=1, only="blocks")[0])
        self.single = write(folder / "single.safetensors", added(original, deltas, 0.5), {"format": "pt"})
        # It passes every check of its header, and fails when half of the model has been read.
        last = max(name for name in first if "blocks" in name and "lora_up" in name)
        self.failing = write(folder / "failing.safetensors", first | {last: first[last] * torch.nan})
        self.stock.transformer.load_state_dict(converted(self.stock.transformer, added(original, deltas, 0.5)))

    def generator(self, **settings):
        return anyreel.Generator(self.base, device="cpu", dtype="float32", vae_dtype="float32", **settings)


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp(request.param))


def assert_identical(result, expected):
    assert torch.equal(result.latents, expected.latents)
    assert np.array_equal(result.frames, expected.frames)


@pytest.mark.parametrize("offload", ["auto", "disk"])
def test_parity_with_the_delta_in_stock_diffusers_weights(case, offload):
    expected = run_stock(case.stock, **case.request)
    with case.generator(offload=offload) as generator:
        result = generator.generate(**case.request, lora=[case.first])
        assert_parity(result, *expected)
        assert relative_error(generator.generate(**case.request).latents, expected[0]) > 1e-2
    (row,) = result.report["lora"]
    assert (row["strength"], row["unused_keys"]) == (0.5, [])
    with case.generator(transformer=case.single, offload=offload) as generator:
        assert_parity(generator.generate(**case.request), *expected)


def test_each_expert_runs_with_its_own_lora(tmp_path):
    stock = small_models.wan_pipeline(transformer_2=small_models.wan_transformer(), boundary_ratio=0.8)
    stock.save_pretrained(tmp_path / "wan")
    for seed, (word, expert) in enumerate({"high": stock.transformer, "low": stock.transformer_2}.items()):
        original = original_weights(expert)
        lora, deltas = random_lora(original, "comfy-down-up", seed=seed)
        write(tmp_path / f"pair/{word}_noise_model.safetensors", lora)
        expert.load_state_dict(converted(expert, added(original, deltas)))
    request = FAMILIES["wan"][1] | {"prompt": "a fox", "num_inference_steps": 4, "guidance_scale_2": 3, "seed": 1}
    with anyreel.Generator(tmp_path / "wan", device="cpu", dtype="float32", vae_dtype="float32") as generator:
        result = generator.generate(**request, flow_shift=3, lora=[tmp_path / "pair"])
    assert_parity(result, *run_stock(stock, **request))


def test_it_is_merged_before_quantization(case, tmp_path):
    # Whole differences are added without rounding of their own, so both models quantize the very same weights.
    weights = type(case.stock.transformer).from_pretrained(case.base / "transformer").state_dict()
    deltas = {name: delta.float() for name, delta in random_lora(weights)[1].items()}
    lora = write(tmp_path / "diff.safetensors", {name.replace(".weight", ".diff"): x for name, x in deltas.items()})
    merged = write(tmp_path / "merged.safetensors", added(weights, deltas))
    with (
        case.generator(quantize="int8", lora=[lora]) as ours,
        case.generator(quantize="int8", transformer=merged) as it,
    ):
        assert_identical(ours.generate(**case.request), it.generate(**case.request))


def test_a_then_b_then_a_gives_a_exactly(case):
    with case.generator(lora=[case.first]) as generator:
        first = generator.generate(**case.request)
        for other in ({"lora": [case.second]}, {"lora": []}, {"lora": [case.first, case.second], "height": 48}):
            result = generator.generate(**case.request | other)
            assert "height" in other or relative_error(result.latents, first.latents) > 1e-2
            assert_identical(generator.generate(**case.request), first)
        for failing in (case.failing, case.single, case.folder / "gone.safetensors"):
            with pytest.raises(CheckpointError):
                generator.generate(**case.request, lora=[failing])
            assert_identical(generator.generate(**case.request), first)


def test_two_threads_with_different_loras(case):
    with case.generator(lora=[case.first]) as generator, ThreadPoolExecutor(2) as pool:

        def run(options):
            try:
                return generator.generate(**case.request, **options)
            except CheckpointError:
                return None

        requests = [{}, {"lora": [case.second]}, {"lora": [case.failing]}]
        alone = [run(options) for options in requests]
        assert [result is None for result in alone] == [False, False, True]
        for result, expected in zip(pool.map(run, requests * 2), alone * 2, strict=True):
            assert (result is None) == (expected is None)
            if expected is not None:
                assert_identical(result, expected)


def test_nothing_grows_with_the_number_of_loras(case):
    def held():
        gc.collect()
        kinds = [type(thing) for thing in gc.get_objects()]
        return sum(issubclass(kind, torch.Tensor) for kind in kinds), kinds.count(Merge)

    with case.generator() as generator:
        for strength in range(1, 41):  # the planner remembers a few dozen components' headers
            generator.plan(**case.request, lora=[f"{case.second}:{strength}"])
        counts = []
        for strengths in ((0.1, 0.2), (0.3, 0.4, 0.5)):
            for strength in strengths:
                generator.generate(**case.request, lora=[f"{case.second}:{strength}"])
            counts.append(held())
    assert counts[1][0] <= counts[0][0]
    assert counts[1][1] <= counts[0][1]


def test_a_file_that_is_saved_over_is_read_again(case, tmp_path):
    weights = case.stock.transformer.state_dict()
    with case.generator() as generator:
        results = []
        for only in ("to_q", "blocks"):
            lora = write(tmp_path / "training.safetensors", random_lora(weights, only=only)[0])
            results.append(generator.generate(**case.request, lora=[lora]))
    assert relative_error(results[0].latents, results[1].latents) > 1e-2
