import pytest
import torch

import anyreel
from anyreel import kernels
from anyreel.attention.registry import method_names
from tests import small_models
from tests.parity import psnr, relative_error, run_stock

WAN = {"prompt": "a fox"} | small_models.WAN_REQUEST
IMAGE = {"prompt": "a fox", "width": 32, "height": 32, "num_inference_steps": 2}


def run(pipeline, request):
    with kernels.recording() as usage:
        return *run_stock(pipeline, 1, **request), usage.summary()


@pytest.mark.parametrize(
    ("build", "request_", "denoiser"),
    [(small_models.wan_pipeline, WAN, "transformer"), (small_models.stable_diffusion_pipeline, IMAGE, "unet")],
)
def test_an_accelerated_pipeline_keeps_its_result_and_can_be_accelerated_again(build, request_, denoiser):
    pipeline, bystander = build(), build()
    latents, frames, _ = run(pipeline, request_)
    calls = set()
    for kernel in ("portable", "cpp"):
        report = anyreel.accelerate(pipeline, attention_kernel=kernel)
        assert {name: part["kernel"]["name"] for name, part in report["components"].items()} == {denoiser: kernel}
        our_latents, our_frames, ran = run(pipeline, request_)
        assert [entry["kernel"] for entry in ran] == [kernel]
        assert relative_error(our_latents, latents) <= 1e-4
        assert psnr(our_frames, frames) >= 50
        calls.add(ran[0]["calls"])
    assert len(calls) == 1
    assert run(bystander, request_)[2] == []


def test_wan_with_an_image_context_and_per_token_timesteps():
    torch.manual_seed(0)
    transformer = small_models.wan_transformer(image_dim=8, added_kv_proj_dim=64)
    inputs = torch.randn(2, 4, 2, 4, 6), torch.rand(2, 12) * 999, torch.randn(2, 512, 24), torch.randn(2, 5, 8)
    with torch.no_grad():
        expected = transformer(*inputs).sample
        anyreel.accelerate(transformer)
        assert relative_error(transformer(*inputs).sample, expected) < 1e-5


def test_a_custom_processor_is_kept():
    class Halved(type(small_models.wan_transformer().blocks[0].attn1.processor)):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) / 2

    pipeline = small_models.wan_pipeline()
    pipeline.transformer.set_attn_processor(Halved())
    latents, _, _ = run(pipeline, WAN)
    assert anyreel.accelerate(pipeline)["components"]["transformer"]["replaced"] == "SDPA calls"
    assert relative_error(run(pipeline, WAN)[0], latents) <= 1e-4


@pytest.mark.parametrize("method", [name for name in method_names() if name != "dense"])
def test_every_method_gives_the_same_video_in_the_engine_and_in_a_stock_pipeline(wan, method):
    options = {"dense_steps": 1, "dense_layers": 0} | ({"window": [1, 1, 1]} if method == "sta" else {})
    settings = {"attention": method, "attention_options": options}
    pipeline = small_models.wan_pipeline()
    anyreel.accelerate(pipeline, **settings)
    latents, _, ran = run(pipeline, WAN)
    assert torch.equal(run(pipeline, WAN)[0], latents), "state leaked from one request into the next"
    result = anyreel.Generator(wan, device="cpu", dtype="fp32", **settings).generate(seed=1, **WAN)
    assert relative_error(result.latents, latents) <= 1e-4
    assert method in [entry["method"] for entry in ran]
    assert not result.report["attention"]["exact"]


def test_dense_first_steps_and_layers_count_from_the_right_place(wan):
    def sparse_calls(**options):
        options |= {"sparsity": 0.8, "tile": [1, 2, 2]}
        generator = anyreel.Generator(wan, device="cpu", attention="VIDEO_SPARSE_ATTN", attention_options=options)
        report = generator.generate(**WAN).report
        assert any("trained" in warning for warning in report["warnings"])
        return sum(entry["calls"] for entry in report["attention"]["ran"] if entry["keys_skipped"] > 0.7)

    assert sparse_calls() == 3 * 2 * 2
    assert sparse_calls(dense_steps=2, dense_layers=1) == 1 * 2 * 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 32}, "does not take width"),
        ({"atention": "vsa"}, "Did you mean 'attention'"),
        ({"attention": "vsa"}, "Use attention 'dense'"),
        ({"attention_kernel": "sdpa", "attention_precision": "fp8"}, "would work"),
    ],
)
def test_a_refusal_leaves_the_pipeline_untouched(settings, message):
    pipeline = small_models.stable_diffusion_pipeline()
    with pytest.raises(anyreel.AnyreelError, match=message):
        anyreel.accelerate(pipeline, **settings)
    assert run(pipeline, IMAGE)[2] == []


def test_something_that_is_no_pipeline():
    with pytest.raises(anyreel.SettingsError, match="not a str"):
        anyreel.accelerate("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
