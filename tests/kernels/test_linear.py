import copy
import gc
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import AotEagerAndRecordGraphs

from anyreel import SettingsError, UnsupportedError, platforms
from anyreel.kernels import timing
from anyreel.kernels.linear import choice, onednn
from anyreel.kernels.linear.build import LinearPlan, build_linear, linear_from_values, plan_linears
from anyreel.kernels.linear.layers import CppLinear, OnednnLinear, PackedLinear
from anyreel.kernels.linear.quantized import BYTES_PER_WEIGHT, Int4Linear, Nvfp4Linear
from anyreel.settings import EngineSettings, parse
from tests.kernels.reference import convrot

LIMITS = {"packed": 1e-5, "here": 0.02, "onednn": 0.02, "int_mm": 0.02, "dequantize": 0.012, "int4": 0.12}
LIMITS |= {"fp8": 0.035}  # its weights alone
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
KINDS = [pytest.param("packed", marks=needs_onednn), *list(LIMITS)[1:]]


def cpu():
    return platforms.resolve_device("cpu")


def packed(layer):
    layer.pack()
    return layer


def make(kind, weight, bias=None):
    if kind == "packed":
        return packed(PackedLinear(weight, bias))
    if kind == "onednn":
        if (sums := onednn.int8_sums(cpu())) is None:
            pytest.skip("oneDNN has no int8 here")
        kind = choice.ONEDNN if sums == "wide" else choice.ONEDNN_NARROW
    if kind == "int4":
        return Int4Linear(weight, bias)
    if kind == "here":
        return build_linear(weight, bias, plan_linears(cpu(), weight.dtype, "int8"))
    quantize, kernel = ("fp8", "dequantize") if kind == "fp8" else ("int8", kind)
    return build_linear(weight, bias, LinearPlan(quantize, kernel, 1))


def problem(rows=40, inputs=192, outputs=72, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, weight, bias = (
        torch.randn(*shape, generator=generator) for shape in ((rows, inputs), (outputs, inputs), (outputs,))
    )
    return x, weight / inputs**0.5, bias


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("sums", ["narrow", None])
def test_a_plan_for_vnni_is_refused_where_its_sums_would_overflow(monkeypatch, sums):
    monkeypatch.setattr(onednn, "int8_sums", lambda _: sums)
    with pytest.raises(UnsupportedError, match=r"planned for a CPU with VNNI.*oldest CPU"):
        make(choice.ONEDNN, problem()[1])


def simulated(name, capability=None, quantizations=("int8", "int4")):
    return SimpleNamespace(
        name="Simulated",
        platform=SimpleNamespace(name=name),
        torch_device=torch.device("meta"),
        capability=capability,
        supports=replace(cpu().supports, quantizations=frozenset(quantizations)),
    )


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(rows=st.integers(1, 70), inputs=st.integers(33, 300), outputs=st.integers(50, 300), biased=st.booleans())
def test_any_shape_matches_the_float_product(kind, rows, inputs, outputs, biased):
    x, weight, bias = problem(2 * rows, inputs, outputs)
    x, bias = x.view(2, rows, inputs).transpose(0, 1), bias if biased else None
    assert error(make(kind, weight, bias)(x), F.linear(x, weight, bias)) < LIMITS[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_long_inputs_and_wide_layers_are_taken_in_parts(kind):
    for sizes in ((2100, 64, 16), (3, 4096, 300)):
        x, weight, bias = problem(*sizes)
        assert error(make(kind, weight, bias)(x), F.linear(x, weight, bias)) < LIMITS[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_each_token_and_channel_has_its_own_scale(kind):
    x, weight, _ = problem()
    tokens, channels = torch.logspace(-8, 8, len(x))[:, None], torch.logspace(-6, 6, len(weight))
    output = make(kind, weight * channels[:, None])(x * tokens)
    assert error(output / tokens / channels, F.linear(x, weight)) < LIMITS[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_stay_zero_and_a_nan_shows_in_its_own_row(kind):
    x, weight, bias = problem()
    x[0], x[1, 5], weight[3] = 0, torch.nan, 0
    before = x.clone()
    layer = make(kind, weight, bias)
    output = layer(x)
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(output[0], bias)
    torch.testing.assert_close(output[2:, 3], bias[3].expand(len(x) - 2))
    assert output[1].isnan().all()
    assert output[2:].isfinite().all()
    assert layer(x[:0]).shape == (0, len(weight))


def test_rotation_tames_outlier_channels():
    x, weight, _ = problem(inputs=256)
    x[:, 7] = 60
    weight[:, 7] = 0
    step = x.abs().amax(1, keepdim=True) / 127
    unrotated = error(F.linear((x / step).round() * step, weight), F.linear(x, weight))
    layer = make("int_mm", weight)
    # The rotated weights' own rounding is not the subject here.
    assert error(layer(x), make("dequantize", weight)(x)) < unrotated / 5


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 8), (7, 320, 33), (130, 1536, 96), (2, 8960, 64)])
def test_the_largest_integers_do_not_saturate(rows, inputs, outputs):
    """After the rotation, every activation and every weight is at the top of its range."""
    flat = torch.ones(inputs)  # which the rotation leaves as it is
    x, weight = flat.expand(rows, -1), flat * torch.tensor([1.0, -1.0]).repeat(outputs)[:outputs, None]
    for kind in ("here", "onednn"):
        assert error(make(kind, weight)(x), F.linear(x, weight)) < 0.01


def test_the_probe_tells_whether_full_weights_saturate():
    sums = onednn.int8_sums(cpu())
    if sums is None:
        pytest.skip("oneDNN has no int8 here")
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randint(-127, 128, (rows, 512), generator=generator) for rows in (100, 96))
    output = onednn.PackedWeight(weight.to(torch.int8), torch.ones(96)).multiply((x + 128).byte(), None, torch.float32)
    assert torch.equal(output.long(), x @ weight.T) == (sums == "wide")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_half_precision_whether_built_so_or_cast_later(kind, dtype):
    x, weight, bias = problem()
    expected = F.linear(x, weight, bias)
    for layer in (make(kind, weight.to(dtype), bias.to(dtype)), make(kind, weight, bias).to(dtype)):
        output = layer(x.to(dtype))
        assert output.dtype == layer.weight.dtype == dtype
        assert error(output, expected) < LIMITS[kind]


@pytest.mark.parametrize("rounds_in_cpp", [False, True])
def test_onednn_writes_bfloat16_where_that_is_native(rounds_in_cpp):
    x, weight, bias = (tensor.bfloat16() for tensor in problem())
    layer = make("onednn", weight, bias)
    layer.backend = replace(layer.backend, native_bf16=True, rounds_in_cpp=rounds_in_cpp)
    assert error(layer(x), F.linear(x.float(), weight.float(), bias.float())) < 0.02


@pytest.mark.parametrize("kind", KINDS[1:])
def test_float16_weights_take_float32_beyond_their_range(kind):
    x, weight, _ = problem()
    output = make(kind, weight.half())(x * 1e6)
    assert output.dtype == torch.float32
    assert error(output, F.linear(x * 1e6, weight)) < LIMITS[kind]


def test_int_mm_is_given_only_shapes_that_cuda_takes(monkeypatch):
    real, calls = torch._int_mm, []

    def strict(a, b):
        calls.append(
            len(a) > 16 and a.shape[1] % 8 == b.shape[1] % 8 == 0 and a.is_contiguous() and b.T.is_contiguous()
        )
        return real(a, b)

    monkeypatch.setattr(torch, "_int_mm", strict)
    x, weight, bias = problem(1, 70, 13)
    make("int_mm", weight, bias)(x)
    assert calls == [True]


@pytest.mark.parametrize("kind", KINDS)
def test_layers_of_one_shape_share_one_whole_graph(kind):
    torch.compiler.reset()
    backend = AotEagerAndRecordGraphs()
    for seed in range(2):
        x, weight, bias = problem(seed=seed)
        layer = make(kind, weight, bias)
        torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend=backend)(x), layer(x))
    assert len(backend.graphs) == 1


@needs_onednn
@pytest.mark.parametrize(("kind", "operator"), [(OnednnLinear, "plain_linear"), (CppLinear, "float_linear")])
def test_a_plain_weight_layer_uses_its_kernel_only_where_nothing_is_lost(kind, operator):
    x, weight, bias = problem(256, 256, 256)
    layer = kind(256, 256)
    layer.load_state_dict({"weight": weight, "bias": bias})
    layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(256, -1), rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert layer._suits(x)
        backend = AotEagerAndRecordGraphs()
        for run in (layer, torch.compile(layer, fullgraph=True, backend=backend)):
            assert error(run(x.T[None]), F.linear(x.T[None], weight, bias)) < 1e-5
        # Inductor fails on oneDNN's own operator, unless the weights are constants.
        assert f"anyreel.{operator}" in backend.fw_graphs[0].code
        with torch.autocast("cpu"):
            assert layer(x).dtype == torch.bfloat16
        assert layer.double()(x.double()).dtype == torch.float64


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_lets_its_weights_go_and_can_be_copied(kind):
    x, weight, bias = problem(inputs=1024, outputs=512)
    layer, original = make(kind, weight, bias), weakref.ref(weight.untyped_storage())
    expected, twin = layer(x), copy.deepcopy(layer)
    planned = BYTES_PER_WEIGHT.get(layer.quantize, 4) * weight.numel()
    assert planned <= layer.nbytes <= planned + 24_000
    del weight, layer
    gc.collect()
    assert original() is None
    assert torch.equal(twin(x), expected)


@pytest.mark.parametrize("kind", ["here", "onednn"])
def test_int8_for_the_cpu_follows_a_move_to_another_device(kind):
    x, weight, bias = problem()
    layer = make(kind, weight, bias).to("meta")
    assert layer.values.is_meta
    assert layer(x.to("meta")).shape == (len(x), len(weight))


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_a_gpus_layer_chooses_as_its_graph_runs_and_says_if_it_was_moved(quantize):
    x, weight, bias = problem()
    layer, said = build_linear(weight, bias, LinearPlan(quantize, choice.MEASURED, 1)), []
    with timing.Ledger(said.append).in_force():
        found = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, "silu")
    assert error(found, F.silu(F.linear(x, weight, bias))) < LIMITS["fp8"]
    assert (layer.kernel, ["were moved" in each for each in said]) == ("dequantize", [True])


def test_misuse_is_refused():
    x, weight, bias = problem()
    layer = make("here", weight, bias)
    with pytest.raises(ValueError, match="takes 192 features, not 191"):
        layer(x[:, 1:])
    with pytest.raises(ValueError, match="its input on meta"):
        layer(x.to("meta"))
    with pytest.raises(UnsupportedError, match="cannot be saved"):
        layer.state_dict()
    with pytest.raises(UnsupportedError, match="no gradient"):
        layer(x.requires_grad_())


@pytest.mark.parametrize(
    ("encoding", "group", "scales"),
    [
        (torch.int8, 1, ()),
        (torch.int8, 16, (72,)),
        (torch.int8, 256, (72, 1)),
        (torch.int8, 1024, (72, 1)),
        (torch.float8_e4m3fn, 1, ()),
        (torch.float8_e5m2, 1, (72,)),
    ],
)
def test_a_layer_is_made_from_quantized_values(encoding, group, scales):
    x, weight, bias = problem(inputs=max(group, 272 if group < 64 else 512))
    values = (weight * (127 / weight.abs().max())).round().to(encoding)
    scale = torch.linspace(0.01, 0.02, torch.Size(scales).numel()).view(scales)
    expected = F.linear(x.double(), convrot(values.double() * scale.view(-1, 1), group), bias.double())
    kernel = choice.choose_kernel(cpu(), encoding)
    assert error(linear_from_values(values, scale, bias, kernel, torch.float32, group=group)(x), expected) < 0.02
    # With no 8-bit product nothing is rounded again.
    layer = linear_from_values(
        values, scale, bias, choice.choose_kernel(simulated("mps"), encoding), torch.float32, group=group
    )
    assert error(layer(x), expected) < 1e-6
    assert layer.nbytes < 1.25 * values.numel()


@pytest.mark.parametrize("encoding", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_finite_fp8_value_is_read_exactly(encoding):
    values = torch.arange(256, dtype=torch.uint8).view(encoding)
    values = values.float().nan_to_num(0, 0, 0).to(encoding)[:, None]
    layer = linear_from_values(values, torch.ones(()), None, "dequantize", torch.float32)
    assert torch.equal(layer(torch.ones(1, 1)), values.float().T)


def test_names():
    assert [EngineSettings(quantize=name).quantize for name in ("None", "INT8")] == ["none", "int8"]
    assert plan_linears(cpu(), torch.float32, "none") in {plan_linears(cpu(), torch.float32, None)}
    with pytest.raises(SettingsError, match="should be 'none', 'exact', 'int8'"):
        parse(EngineSettings, {"quantize": "int_8"}, {"quantize": "flag"})


@pytest.mark.parametrize("device", [("cuda", (6, 1)), ("mps",)])
def test_the_plan_says_where_int8_saves_no_time(device):
    plan = plan_linears(simulated(*device), torch.bfloat16, "int8")
    assert plan.kernel == "dequantize"
    assert "not time" in plan.cautions[0]


def test_nvfp4_is_refused_with_the_reason(monkeypatch):
    name = "nvfp4"
    with pytest.raises(UnsupportedError, match=f"cannot run {name} weights. Choose quantize from: int8, int4"):
        plan_linears(cpu(), torch.bfloat16, name)
    device = simulated("cuda", (10, 0), [name])
    with pytest.raises(UnsupportedError, match="computes in bfloat16, not float16"):
        plan_linears(device, torch.float16, name)
    for module in ("torchao", "torchao.quantization", "torchao.prototype.mx_formats"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnsupportedError, match="pip install -U torchao"):
        plan_linears(device, torch.bfloat16, name)


def test_torchao_accepts_our_settings(monkeypatch):
    """The real library quantizes on the CPU, its hardware checks answered for it. Its products need a GPU."""
    pytest.importorskip("torchao")
    monkeypatch.setattr("torchao.prototype.mx_formats.inference_workflow.is_sm_at_least_100", lambda: True)
    _, weight, bias = (tensor.bfloat16() for tensor in problem(inputs=100, outputs=70))
    precision = torch.get_float32_matmul_precision()
    layer = packed(Nvfp4Linear(weight, bias))
    assert 0.01 < error(layer.inner.weight.dequantize()[:70, :100], weight) < 0.12
    assert torch.get_float32_matmul_precision() == precision


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "limit"), [("int8", 0.02), ("int4", 0.12), ("fp8", 0.06), ("nvfp4", 0.2)])
def test_on_an_accelerator(name, limit):
    device = platforms.resolve_device()
    if device.torch_device.type == "cpu" or name not in device.supports.quantizations:
        pytest.skip(f"no accelerator that runs {name}")
    if name == "nvfp4":
        pytest.importorskip("torchao")
    for sizes in ((1, 100, 70), (300, 1536, 512)):
        x, weight, bias = problem(*sizes)
        there = [tensor.to(device.torch_device, device.fastest_dtype().dtype) for tensor in (x, weight, bias)]
        assert (
            error(
                build_linear(*there[1:], plan_linears(device, there[1].dtype, name))(there[0]).cpu(),
                F.linear(x, weight, bias),
            )
            < limit
        )
