import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anyreel import platforms
from anyreel.errors import SettingsError
from tests.platforms.limited import RejectUnsupportedDtypes, limited_device

backends = torch.backends
NEW_API = [
    backends,
    backends.cudnn,
    backends.cuda.matmul,
    backends.cudnn.conv,
    backends.cudnn.rnn,
    backends.mkldnn.matmul,
]
OLD_GETTERS = [
    torch.get_float32_matmul_precision,
    lambda: backends.cuda.matmul.allow_tf32,
    lambda: backends.cudnn.allow_tf32,
]
changes = st.lists(
    st.tuples(st.sampled_from(NEW_API), st.just("fp32_precision"), st.sampled_from(["none", "ieee", "tf32"]))
    | st.tuples(st.sampled_from([backends.cuda.matmul, backends.cudnn]), st.just("allow_tf32"), st.booleans())
    | st.sampled_from(["highest", "high", "medium"]),
    max_size=5,
)


def apply(steps):
    for step in steps:
        torch.set_float32_matmul_precision(step) if isinstance(step, str) else setattr(*step)


def readings():
    """All that either API shows, a refusal to answer included."""
    shown = [owner.fp32_precision for owner in NEW_API]
    for getter in OLD_GETTERS:
        try:
            shown.append(getter())
        except RuntimeError:
            shown.append("raises")
    return shown


def reset():
    apply(["highest", *((owner, "fp32_precision", "none") for owner in NEW_API), (backends.cudnn, "allow_tf32", True)])


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(before=changes, enabled=st.booleans(), after=changes)
def test_tf32_leaves_no_trace_whatever_came_before_or_comes_after(before, enabled, after):
    try:
        reset()
        apply(before + after)
        unguarded = readings()

        reset()
        apply(before)
        earlier = readings()
        with platforms.tf32(enabled):
            inside = readings()
            with pytest.raises(KeyError), platforms.tf32(not enabled):
                raise KeyError
            assert readings() == inside
        assert inside[2:5] == ["tf32" if enabled else "ieee"] * 3
        assert inside[-3:] == ["high" if enabled else "highest", enabled, enabled]
        assert readings() == earlier
        apply(after)
        assert readings() == unguarded
    finally:
        reset()


def test_tf32_keeps_what_cudnn_inherits_in_a_new_process():
    """cuDNN's first state exists only until something sets it."""
    script = f"""
import sys, torch
sys.path.insert(0, {str(Path(platforms.__file__).parents[2])!r})
from anyreel.platforms import tf32
torch.backends.fp32_precision = "ieee"
before = torch.backends.cudnn.conv.fp32_precision
with tf32(True):
    pass
print(before, torch.backends.cudnn.conv.fp32_precision)
"""
    before, after = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert after == before


@pytest.mark.parametrize(
    ("guard", "read"),
    [(platforms.tf32, lambda: backends.cudnn.allow_tf32), (platforms.cudnn_sdpa, backends.cuda.cudnn_sdp_enabled)],
)
def test_scopes_that_overlap_as_two_threads_do_hold_until_the_last_ends(guard, read):
    with guard(True):
        with ExitStack() as first, ExitStack() as second:
            first.enter_context(guard(False))
            second.enter_context(guard(False))
            first.close()
            assert not read()
        assert read()


def test_cudnn_sdpa_nests_and_leaves_the_other_backends():
    def state():
        return backends.cuda.cudnn_sdp_enabled(), backends.cuda.flash_sdp_enabled()

    before = state()
    with platforms.cudnn_sdpa(False):
        with platforms.cudnn_sdpa(True):
            assert state() == (True, before[1])
        assert state() == (False, before[1])
    assert state() == before


def test_the_precision_policy_nests_and_stays_in_its_thread():
    with platforms.mixed_precision(torch.bfloat16), ThreadPoolExecutor(1) as pool:
        with platforms.mixed_precision(torch.float16, torch.float16, torch.float32):
            assert platforms.precision_policy() == (torch.float16, torch.float16, torch.float32)
        assert platforms.precision_policy() == (torch.bfloat16, torch.float32, torch.bfloat16)
        assert platforms.compute_dtype() == torch.bfloat16
        assert pool.submit(platforms.compute_dtype).result() == torch.float32
    assert (platforms.precision_policy(), platforms.compute_dtype()) == (None, torch.float32)


@pytest.mark.parametrize("dtype", ["bf16", torch.int8])
def test_a_policy_needs_floating_point_dtypes(dtype):
    with pytest.raises(SettingsError, match="reduce_dtype"), platforms.mixed_precision(torch.float16, dtype):
        pass


@pytest.mark.parametrize("work", [torch.Tensor.double, torch.view_as_complex])
def test_the_limited_device_rejects_what_it_lacks(monkeypatch, work):
    device = limited_device(monkeypatch, float64=False, complex=False)
    values = device.put(torch.ones(2, dtype=torch.float64))
    with RejectUnsupportedDtypes(device):
        assert values.sum() == 2
        with pytest.raises(TypeError, match="this device lacks"):
            work(values)
