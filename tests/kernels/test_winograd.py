"""The C++ convolution against torch's in float64: natively, and in the builds of tests/native."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import anyreel
from anyreel.errors import UnsupportedError, warn_once
from anyreel.kernels import winograd
from anyreel.kernels.cpp import Core, checked_core, load_library
from tests.kernels.cpp_problems import threads
from tests.kernels.reference import relative_error
from tests.native import drivers

BUILDS = [f"installed-{isa}" for isa in load_library().supported]
if drivers.ON_X86_LINUX:
    BUILDS += ["sanitized-avx2", "sanitized-avx512", "arm-neon"]
# In bfloat16, only the result is rounded.
LIMITS = {torch.float32: 3e-6, torch.bfloat16: 2**-9}


def problem(rows, width, inputs=16, outputs=16, windows=1, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (windows, rows + 2, width, inputs), (windows, 3, 3, inputs, outputs), (outputs,)
    frames, weights, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    return list(frames), weights / math.sqrt(inputs), bias


def expected(windows, weights, bias):
    frames, kernels = torch.cat(windows, 2).permute(2, 0, 1), torch.cat(list(weights), 2).permute(3, 2, 0, 1)
    bias = None if bias is None else bias.double()
    return F.conv2d(frames.double(), kernels.double(), bias, padding=(0, 1)).permute(1, 2, 0)


def convolved(core, windows, weights, bias, **how):
    rows, width, _ = windows[0].shape
    out = weights.new_full((rows - 2, width, weights.shape[-1]), math.nan)
    winograd.convolve(core, windows, weights, bias, out, **how)
    return out


@pytest.fixture
def core():
    return winograd.core_for(torch.float32)


def test_passes_its_self_check(build):
    assert winograd.self_check(build) is None


def test_any_size_and_every_option(build):
    sides, groups, flags = st.integers(1, 9), st.integers(1, 7), st.booleans()

    @settings(max_examples=10 if isinstance(build.library, drivers.Driver) else 60, derandomize=True, deadline=None)
    @given(sides, sides, groups, groups, st.integers(1, 3), st.sampled_from(list(LIMITS)), st.integers(0, 3), flags)
    @example(2, 3, 7, 13, 3, torch.float32, 0, True)  # several chunks of inputs and slabs of outputs, with short ends
    @example(2, 3, 7, 13, 3, torch.bfloat16, 3, False)
    @example(30, 61, 1, 1, 1, torch.float32, 1, False)  # several tasks
    def holds(rows, width, inputs, outputs, count, dtype, first_row, adds):
        windows, weights, bias = problem(rows, width, 16 * inputs, 16 * outputs, count, dtype)
        bias = None if adds else bias
        exact = expected(windows, weights, bias)
        out = torch.randn_like(exact, dtype=dtype).contiguous()
        exact += out * adds
        winograd.convolve(build, windows, weights, bias, out, adds=adds, first_row=first_row)
        assert relative_error(out, exact) < LIMITS[dtype]

    holds()


@pytest.mark.parametrize(("rows", "width", "first_row"), [(1, 1, 0), (3, 5, 2)])
def test_doubling_is_nearest_upsampling(build, rows, width, first_row):
    (window,), weights, bias = problem(rows, width)
    doubled = window.repeat_interleave(2, 0).repeat_interleave(2, 1)[1:-1]
    out = torch.empty(2 * rows, 2 * width, 16)
    winograd.convolve(build, [window], weights, bias, out, doubled=True, first_row=first_row)
    assert relative_error(out, expected([doubled], weights, bias)) < LIMITS[torch.float32]


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 33, 17), (2, 70, 300)])
def test_a_copy_between_layouts_writes_nothing_beside_it(build, shape):
    source = torch.randn(*shape[:2], shape[2] + 3)[:, :, 2:-1]
    found, wanted = torch.zeros(2, shape[0], shape[2], shape[1] + 1)
    winograd.copy(build, found.mT[:, 1:], source)
    wanted.mT[:, 1:] = source
    assert torch.equal(found, wanted)


def test_the_bits_depend_neither_on_threads_nor_on_cuts_between_tiles(core):
    windows, weights, bias = problem(23, 50, 32, 32, 2)
    with threads(1):
        whole = convolved(core, windows, weights, bias, first_row=1)
    with threads(3):
        assert torch.equal(convolved(core, windows, weights, bias, first_row=1), whole)
    assert torch.equal(convolved(core, [window[:13] for window in windows], weights, bias, first_row=1), whole[:11])
    assert torch.equal(convolved(core, [window[11:] for window in windows], weights, bias, first_row=12), whole[11:])


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_reaches_its_neighbours_and_stays_near(core, value):
    windows, weights, bias = problem(12, 12)
    windows[0][2, 1, 5] = value
    out = convolved(core, windows, weights, bias)
    assert not out[:3, :3].isfinite().any()
    assert out[4:].isfinite().all()
    assert out[:, 4:].isfinite().all()


def test_what_the_kernel_would_misread_is_refused(core):
    (window,), weights, bias = problem(4, 6)
    for wrong in (window.double(), window[:, :5], window.transpose(0, 1), window.to("meta")):
        with pytest.raises(ValueError, match="contiguous"):
            winograd.convolve(core, [wrong], weights, bias, torch.empty(4, 6, 16))
    with pytest.raises(UnsupportedError, match="cannot take these sizes"):
        convolved(core, *problem(4, 6, inputs=8))


def test_a_core_that_computes_wrongly_is_passed_over_aloud(core, monkeypatch, caplog):
    monkeypatch.setattr(type(core.library), "call", lambda *_, **__: None)
    warn_once.cache_clear()
    assert checked_core(winograd.self_check.__wrapped__) is None
    assert "convolution failed a self-check" in caplog.text


def test_every_later_report_says_that_it_was_passed_over(core, monkeypatch, wan):
    monkeypatch.setattr(winograd, "self_check", lambda _: "it is wrong")
    request = {"prompt": "a fox", "width": 32, "height": 32, "num_frames": 1, "num_inference_steps": 1}
    with anyreel.Generator(wan, device="cpu", dtype="float32", vae_dtype="float32") as generator:
        for report in (generator.generate(**request).report for _ in range(2)):
            assert report["warnings"] == ["A slower kernel takes the place of the C++ one, because it is wrong."]
            assert report["outcomes"]["decoder"]["convolution"] == "torch"


def test_bfloat16_is_left_to_onednn_on_amx_that_we_may_not_use(core, monkeypatch):
    monkeypatch.setattr(core.library, "cpu_has_amx", True)
    monkeypatch.setattr(core.library, "supported", [core.isa])
    assert (winograd.core_for(torch.bfloat16), winograd.core_for(torch.float16)) == (None, None)
    assert isinstance(winograd.core_for(torch.float32), Core)
