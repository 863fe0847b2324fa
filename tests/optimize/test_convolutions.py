"""Any model's convolutions on the Winograd kernel, against torch's and stock Diffusers."""

import copy
import pickle

import diffusers
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import anyreel
from anyreel.kernels.cpp import load_library
from anyreel.optimize import convolutions
from anyreel.optimize.convolutions import kernels_used, route_convolutions
from anyreel.parallel import ProcessGroup
from anyreel.vae import decoder_class
from anyreel.vae.base import DecodePlan, scale_factors
from tests import small_models
from tests.parity import assert_parity, relative_error, run_stock
from tests.vae import other_vaes, small_vaes, wan_vaes

REQUEST = {"prompt": "a fox", "width": 32, "height": 32, "num_inference_steps": 2, "guidance_scale": 5.0}


@pytest.fixture
def any_size(monkeypatch):
    """Small frames take the kernel too, in bands of a few rows."""
    for name, value in {"_FEWEST_PIXELS": 0, "_BAND_PIXELS": 16, "_FEWEST_CHANNELS": 0}.items():
        monkeypatch.setattr(convolutions, name, value)


def routed(model):
    model = copy.deepcopy(model)
    assert route_convolutions(model)
    return model


@pytest.mark.parametrize("kernel", ["winograd", "im2col"])
@torch.no_grad()
def test_any_layout_padding_and_size(any_size, monkeypatch, kernel):
    if kernel == "im2col":
        if "avx2" not in load_library().supported:
            pytest.skip("the float32 product is AVX2's")
        monkeypatch.setenv("ANYREEL_CPU_ISA", "avx2")
        monkeypatch.setattr(convolutions, "_FEWEST_PIXELS", 512)
    most, outputs = (19, 48) if kernel == "winograd" else (5, 512)
    sides, flags, modes = st.integers(3, most), st.booleans(), st.sampled_from(["zeros", "replicate", "reflect"])

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.integers(0, 3), st.integers(1, 2), sides, sides, st.integers(0, 1), modes, flags, flags, flags)
    @example(3, 2, 9, 4, 1, "zeros", True, True, False)
    def holds(span, batch, height, width, padding, mode, x_is_last, weight_is_last, is_cut):
        options = {"padding_mode": mode, "bias": is_cut}
        if span:
            layer, last = (
                nn.Conv3d(32, outputs, (span, 3, 3), 1, (0, padding, padding), **options),
                torch.channels_last_3d,
            )
        else:
            layer, last = nn.Conv2d(32, outputs, 3, 1, padding, **options), torch.channels_last
        x = torch.randn(batch, 32, *[span + 1] * bool(span), height, width + is_cut)
        x = (x.contiguous(memory_format=last) if x_is_last else x)[..., :width]
        layer = layer.to(memory_format=last) if weight_is_last else layer
        found, exact = (ours := routed(layer))(x), layer.double()(x.double())
        assert kernels_used(ours) == [kernel]
        assert found.shape == exact.shape
        assert found.is_contiguous(memory_format=last if x_is_last or weight_is_last else torch.contiguous_format)
        assert relative_error(found, exact) < 3e-6

    holds()


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": "same"}, {"padding": 2}, {"padding": (1, 0)}]
)
def test_other_convolutions_are_left_alone(options):
    assert not route_convolutions(nn.Conv2d(64, 64, 3, **options))


@pytest.mark.parametrize(
    "change",
    [
        {"dilation": (2, 2), "padding": (2, 2)},
        {"dilation": 2, "padding": 2},
        {"stride": (2, 2)},
        {"padding": (0, 1)},
        {"padding": (1, 0)},
        {"padding": (0, 0)},
        {"padding_mode": "circular", "_reversed_padding_repeated_twice": [1, 1, 0, 0]},
    ],
    ids=str,
)
@torch.no_grad()
def test_a_layer_may_be_changed_after_it_was_routed(any_size, change):
    ours, x = routed(stock := nn.Conv2d(32, 32, 3, padding=1)), torch.randn(1, 32, 9, 7)
    for layer in (ours, stock):
        vars(layer).update(change)
    torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=1e-4)


def test_a_users_own_padding_is_kept():
    layer = nn.Conv2d(64, 64, 3, padding=1)
    layer._conv_forward = (lambda self, x, weight, bias: x.roll(1, 3)).__get__(layer)
    assert not route_convolutions(layer)


def test_what_only_torch_can_do_is_left_to_it(any_size):
    stock, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 6, 6)
    ours = pickle.loads(pickle.dumps(routed(stock)))
    assert torch.equal(*(torch.autograd.grad(layer(x).sum(), layer.weight)[0] for layer in (ours, stock)))
    with torch.no_grad():
        assert torch.equal(torch.compile(ours, fullgraph=True, backend="eager")(x), stock(x))
        assert torch.equal(ours(x[0]), stock(x[0]))
        with torch.autocast("cpu"):
            assert torch.equal(ours(x), stock(x))
        with pytest.raises(RuntimeError, match="to have 32 channels"):
            ours(x[:, :16])
        assert torch.equal(ours.double()(x.double()), stock.double()(x.double()))
        assert not kernels_used(ours)
        ours.float()(x)
    assert [kernels_used(ours), kernels_used(ours)] == [["winograd"], []]


def wide(name, **config):
    torch.manual_seed(0)
    return getattr(diffusers, name)(**other_vaes.CONFIGS[name] | config).eval()


@pytest.mark.parametrize(
    "build",
    [
        lambda: wide("AutoencoderKLHunyuanVideo", block_out_channels=(32,) * 4),
        lambda: wide("AutoencoderKLCogVideoX", block_out_channels=(32,) * 4),
        lambda: small_vaes.hunyuan_video15_vae(block_out_channels=(4, 8, 16, 32, 32)),
        lambda: small_vaes.ltx2_vae(decoder_block_out_channels=(16, 32, 64)),
    ],
    ids=["HunyuanVideo", "CogVideoX", "HunyuanVideo 1.5", "LTX-2"],
)
@torch.no_grad()
def test_video_decoders_with_padding_of_their_own(any_size, build):
    ours, z = routed(stock := build()), torch.randn(1, stock.config.latent_channels, 2, 2, 3)
    assert relative_error(ours.decode(z).sample, stock.decode(z).sample) < 2e-5
    assert kernels_used(ours) == ["winograd"]


@pytest.mark.parametrize(
    ("build", "frames"),
    [
        (lambda: wide("AutoencoderKL", block_out_channels=(32, 32, 64)), 1),
        (lambda: wide("AutoencoderKLHunyuanVideo15", block_out_channels=(32, 32, 32, 32, 32)), 6),
    ],
    ids=["whole", "in chunks"],
)
def test_a_decoders_expected_work_is_what_is_left_after_routing(any_size, monkeypatch, build, frames):
    vae, cpu, how = routed(build()), wan_vaes.CPU, DecodePlan()
    kind, (time, space) = decoder_class(type(vae).__name__), scale_factors(vae.config)
    z, size = other_vaes.latents_for(vae, frames, 4, 4), (1 + (frames - 1) * time, 4 * space, 4 * space)
    counted = wan_vaes.flops_of(lambda: kind(vae, cpu).decode(z, how, ProcessGroup(), wan_vaes.ignore), monkeypatch)
    wide_cost, narrow_cost = (
        kind.cost(wan_vaes.component_of(vae), size, cpu, dtype, how, 1) for dtype in (torch.float32, torch.bfloat16)
    )
    assert wide_cost.flops == pytest.approx(counted, rel=0.15)
    assert narrow_cost.winograd_flops == 0 < wide_cost.winograd_flops < wide_cost.flops < narrow_cost.flops / 2
    monkeypatch.setattr(convolutions, "_FEWEST_PIXELS", size[1] * size[2])  # as with many threads
    assert kind.cost(wan_vaes.component_of(vae), size, cpu, torch.float32, how, 1).winograd_flops == 0


def test_a_unet_and_its_vae_in_the_engine_and_in_a_stock_pipeline(tmp_path, monkeypatch):
    monkeypatch.setattr(convolutions, "_FEWEST_PIXELS", 0)  # It depends on the machine's threads.
    parts = small_models.stable_diffusion_pipeline().components
    parts["unet"] = type(parts["unet"]).from_config(parts["unet"].config, block_out_channels=(64, 16))
    parts["vae"] = wide("AutoencoderKL", block_out_channels=(8, 8, 64))
    pipeline = diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False)
    pipeline.save_pretrained(tmp_path)
    latents, frames = run_stock(pipeline, 1, **REQUEST)
    with anyreel.Generator(tmp_path, device="cpu", dtype="float32", vae_dtype="float32") as generator:
        result = generator.generate(**REQUEST, seed=1)
    assert_parity(result, latents, frames)
    assert result.report["outcomes"]["convolutions"] == {"unet": ["winograd"], "vae": ["winograd"]}
    assert "decoder" not in result.report["outcomes"]

    replaced = anyreel.accelerate(pipeline)["components"]
    assert all("convolutions" in replaced[name]["replaced"] for name in ("unet", "vae"))
    assert relative_error(run_stock(pipeline, 1, **REQUEST)[0], latents) <= 1e-4
