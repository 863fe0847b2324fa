import weakref
from types import SimpleNamespace

import pytest
import torch
from diffusers import FluxTransformer2DModel, WanPipeline, WanTransformer3DModel
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModelWithProjection, UMT5Config, UMT5EncoderModel

from anyreel import UnsupportedError, platforms
from anyreel.checkpoints import load_model, load_pipeline, open_checkpoint
from anyreel.kernels.linear import cpp_floats, onednn
from anyreel.kernels.linear.build import build_linear, plan_linears
from anyreel.kernels.linear.frozen import FrozenLinear
from anyreel.kernels.linear.int4 import Int4Linear
from anyreel.optimize.linears import block_linears, describe_linears, replace_group
from anyreel.optimize.offload import preparing
from anyreel.optimize.offload.loading import load_blocks
from benchmarks import linear as benchmark
from tests.checkpoints.tiny import save_wan


def cpu():
    return platforms.resolve_device("cpu")


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    save_wan(folder)
    pipeline = WanPipeline.from_pretrained(folder)
    pipeline.transformer = WanTransformer3DModel.from_config(
        pipeline.transformer.config, attention_head_dim=32, ffn_dim=128
    )
    pipeline.text_encoder = UMT5EncoderModel(
        UMT5Config(vocab_size=64, d_model=64, d_kv=32, d_ff=128, num_layers=2, num_heads=2)
    )
    folder = tmp_path_factory.mktemp("wide")
    pipeline.save_pretrained(folder)
    return open_checkpoint(str(folder))


def load(component, on_progress=lambda *_: None, **options):
    model, blocks = load_blocks(component, device=cpu(), warn=pytest.fail, **options)
    blocks.place(None, on_progress)
    return model


def stock(component):
    return load_model(component, dtype=torch.float32, device=torch.device("cpu"))


def denoise(model, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    latents, text = torch.randn(1, 4, 2, 4, 4, generator=generator), torch.randn(1, 5, 16, generator=generator)
    return model(latents.to(dtype), torch.tensor([500]), text.to(dtype)).sample


def fused(model):
    groups = {name: sources for name, sources in block_linears(model).items() if ".attn1.to_" not in name}
    for index in range(len(model.blocks)):
        groups[f"blocks.{index}.attn1.to_qkv"] = [f"blocks.{index}.attn1.to_{part}" for part in "qkv"]
    return groups


@pytest.mark.parametrize(("quantize", "least", "most"), [(None, 0, 1e-5), ("int8", 1e-4, 0.01), ("int4", 0.005, 0.1)])
def test_a_fused_model_gives_the_stock_output(checkpoint, quantize, least, most):
    component, progress = checkpoint.components["transformer"], []
    model = load(
        component,
        dtype=torch.float32,
        quantize=quantize,
        groups=fused,
        on_progress=lambda *both: progress.append(both),
    )
    for block in model.blocks:
        assert not hasattr(block.attn1, "to_q")
        block.attn1.fused_projections = True
    assert least <= error(denoise(model), denoise(stock(component))) < most
    assert progress[-1][0] == progress[-1][1]


def test_only_one_layer_is_held_at_full_precision(checkpoint, monkeypatch):
    originals, alive = [], []

    def watched(weight, *rest, **options):
        originals.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(ref() is not None for ref in originals))
        return build_linear(weight, *rest, **options)

    monkeypatch.setattr(preparing, "build_linear", watched)
    monkeypatch.setenv("ANYREEL_CACHE_LIMIT", "0")
    load(checkpoint.components["transformer"], dtype=torch.float32, quantize="int8", groups=fused)
    assert alive == [1] * 14


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_float16_can_be_widened(checkpoint, quantize):
    component = checkpoint.components["transformer"]
    model = load(component, dtype=torch.float16, quantize=quantize, widen=True)
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)) * 1e6
    assert error(model.blocks[0].ffn(x), stock(component).blocks[0].ffn(x)) < (0.2 if quantize == "int4" else 0.02)


def test_the_text_encoder_is_quantized_around_a_mapped_table(checkpoint):
    component = checkpoint.components["text_encoder"]
    model = load(component, dtype=torch.bfloat16, quantize="int8", mapped=["shared"])
    table, ids = model.encoder.embed_tokens.weight, torch.arange(9)[None]
    assert table.dtype == torch.float32
    assert table.untyped_storage().nbytes() == max(component.weight_files.values())
    [row] = describe_linears(model)
    assert (row["format"], row["layers"], row["weights"]) == ("int8", 14, 2 * (4 * 64 * 64 + 3 * 64 * 128))
    output = model(inputs_embeds=table[ids].bfloat16()).last_hidden_state
    assert error(output, stock(component)(ids).last_hidden_state) < 0.04


def test_a_pipeline_is_quantized_while_it_loads(checkpoint):
    def quantized(component):
        if component.name == "vae":
            return None
        return load(component, dtype=torch.float32, quantize="int8")

    pipeline = load_pipeline(checkpoint, dtype=torch.float32, vae_dtype=torch.float32, load_instead=quantized)
    assert isinstance(pipeline.transformer.blocks[1].attn1.to_out[0], FrozenLinear)
    assert [describe_linears(model)[0]["format"] for model in (pipeline.transformer, pipeline.text_encoder)] == [
        "int8"
    ] * 2
    assert pipeline.transformer.dtype == pipeline.text_encoder.dtype == pipeline.vae.dtype == torch.float32


def test_the_default_rule_takes_attention_and_feed_forward_alone():
    with torch.device("meta"):
        flux = FluxTransformer2DModel(num_layers=1, num_single_layers=1)
        clip = CLIPTextModelWithProjection(CLIPTextConfig(num_hidden_layers=1))
    attention = ["to_q", "to_k", "to_v"]
    double = [
        f"attn.{name}" for name in (*attention, "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
    ]
    double += [f"{ff}.net.{name}" for ff in ("ff", "ff_context") for name in ("0.proj", "2")]
    single = ["proj_mlp", "proj_out", *(f"attn.{name}" for name in attention)]
    assert set(block_linears(flux)) == {f"transformer_blocks.0.{name}" for name in double} | {
        f"single_transformer_blocks.0.{name}" for name in single
    }
    assert {name.rpartition(".")[2] for name in block_linears(clip)} == {
        *("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2")
    }


def test_layers_with_and_without_bias_fuse_and_unlike_ones_do_not():
    model = nn.ModuleDict({"a": nn.Linear(8, 3, bias=False), "b": nn.Linear(8, 5), "c": nn.Linear(9, 5)})
    x = torch.randn(2, 8)
    expected = torch.cat([model.a(x), model.b(x)], dim=1)
    with pytest.raises(UnsupportedError, match="one input size"):
        replace_group(model, "bc", ["b", "c"], cpu(), None)
    replace_group(model, "ab", ["a", "b"], cpu(), None)
    assert set(model) == {"ab", "c"}
    torch.testing.assert_close(model.ab(x), expected)


def test_the_benchmark_checks_each_format_against_its_own_error(monkeypatch):
    monkeypatch.setattr(benchmark, "SIZES", ((8, 128, 64),))
    [comparison] = benchmark.sweep(torch.float32, rounds=1)
    assert [timing.agrees for timing in comparison.timings] == [True] * 4
    monkeypatch.setattr(benchmark, "build_linear", lambda weight, bias, *_: Int4Linear(weight, bias))
    [comparison] = benchmark.sweep(torch.float32, rounds=1)
    assert [timing.agrees for timing in comparison.timings] == [True, False, False, True]


@pytest.mark.parametrize(
    ("name", "isa", "kernel"),
    [("AMD EPYC", "avx2", "cpp avx2"), ("AMD EPYC", "avx512", "onednn packed"), ("Intel Xeon", "avx2", "torch")],
)
def test_the_kernel_for_float32(monkeypatch, name, isa, kernel):
    monkeypatch.setattr(cpp_floats, "checked_core", lambda _: SimpleNamespace(isa=isa))
    monkeypatch.setattr(onednn, "_available", lambda _: True)
    x86 = SimpleNamespace(architecture="x86_64")
    device = SimpleNamespace(name=name, torch_device=torch.device("cpu"), properties=x86)
    assert plan_linears(device, torch.float32, None).kernel == kernel
