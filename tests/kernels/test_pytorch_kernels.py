"""The `portable` and `sdpa` kernels."""

import math

import pytest
import torch
from hypothesis import given, settings
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anyreel.kernels import BlockTable, portable, run_kernel, sdpa
from tests.kernels.reference import LAYOUTS, cases, reference_attention, relative_error


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


class Watch(TorchDispatchMode):
    """The largest tensor that any operation made, and every dtype."""

    def __init__(self):
        super().__init__()
        self.largest, self.dtypes = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.largest = max(self.largest, x.untyped_storage().nbytes() // x.element_size())
                self.dtypes.add(x.dtype)
        return result


@pytest.mark.parametrize(("return_lse", "budget"), [(False, 1 << 22), (True, 1 << 22), (True, 5000)])
@examples(50)
@given(cases(max_tokens=300, max_head_dim=40))
def test_portable_matches_the_reference(return_lse, budget, case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portable, "_CPU_ELEMENTS", budget)
        out, lse = run_kernel(case.q, case.k, case.v, **case.options, kernel="portable", return_lse=return_lse)
    assert (lse is not None) == return_lse
    case.check(out, lse)


@examples(60)
@given(cases(max_tokens=70, max_head_dim=40, with_tables=False))
def test_sdpa_matches_the_reference(case):
    case.check(*run_kernel(case.q, case.k, case.v, **case.options, kernel="sdpa", return_lse=True))


@examples(20)
@given(cases(max_tokens=70, max_head_dim=40, with_tables=False))
def test_sdpa_as_accelerators_call_it_when_simulated(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
        out, _ = run_kernel(case.q, case.k, case.v, **case.options, kernel="sdpa")
    case.check(out)


def check_gradients(case, kernel, everything):
    """With `everything`, also those of the bias and through the log-sum-exp."""

    def gradients(attention):
        q, k, v = (x.clone().requires_grad_() for x in (case.q, case.k, case.v))
        bias = case.key_bias.clone().requires_grad_(everything) if case.key_bias is not None else None
        out, lse = attention(q, k, v, **case.options | {"key_bias": bias})
        loss = out.sin().sum() + (lse[lse.isfinite()].sin().sum() if everything else 0)
        leaves = [x for x in (q, k, v, bias) if x is not None and x.requires_grad]
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    actual = gradients(lambda *args, **options: run_kernel(*args, **options, kernel=kernel, return_lse=everything))
    torch.testing.assert_close(actual, gradients(reference_attention), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("everything", [False, True])
@examples(20)
@given(cases(dtypes=[torch.float32], max_tokens=40, max_head_dim=8))
def test_portable_gradients(everything, case):
    check_gradients(case, "portable", everything)


@examples(15)
@given(cases(dtypes=[torch.float32], max_tokens=40, max_head_dim=8, with_tables=False))
def test_sdpa_gradients(case):
    check_gradients(case, "sdpa", everything=False)


@pytest.mark.parametrize("kernel", ["sdpa", "portable"])
@pytest.mark.parametrize("return_lse", [False, True])
def test_large_logits(kernel, return_lse):
    q, k, v = torch.randn(3, 1, 600, 1, 16, generator=torch.Generator().manual_seed(0))
    out, _ = run_kernel(30 * q, 30 * k, v, kernel=kernel, return_lse=return_lse)
    assert relative_error(out, reference_attention(30 * q, 30 * k, v)[0]) < 1e-4


@pytest.mark.parametrize(
    ("kernel", "return_lse"),
    [("sdpa", True), ("portable", False), ("portable", True)],
)
def test_no_tokens_squared_matrix_and_no_float64(kernel, return_lse, monkeypatch):
    monkeypatch.setattr(portable, "_CPU_ELEMENTS", 1 << 18)
    x = LAYOUTS["every other channel"](torch.ones(1, 2048, 1, 4))  # SDPA itself would not fuse this
    options = {"key_bias": torch.zeros(1, 1, 2048), "return_lse": return_lse}
    with sdpa_kernel(SDPBackend.MATH), Watch() as watch:
        run_kernel(x, x, x, kernel=kernel, **options)
    assert watch.largest <= 2048**2 // 8
    assert torch.float64 not in watch.dtypes


def test_autograd_keeps_no_scores():
    x = torch.ones(1, 1024, 1, 4, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        run_kernel(x, x, x, kernel="portable", return_lse=True)
    assert sum(saved) < 1024**2 // 16


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_sdpa_on_accelerators_slices_what_pytorch_would_not_fuse(backend, monkeypatch):
    monkeypatch.setattr(sdpa, "_UNFUSED_SCORES", 1 << 14)
    q, k, v = torch.randn(3, 1, 2, 512, 4, generator=torch.Generator().manual_seed(0))
    bias = torch.linspace(-2, 0, 512).view(1, 1, 1, 512)
    with sdpa_kernel(backend), Watch() as watch:
        out = sdpa.bounded_sdpa(q, k, v, 0.5, bias)
    assert watch.largest <= 1 << 14
    torch.testing.assert_close(out, (q @ k.mT * 0.5 + bias).softmax(-1) @ v)


def test_keys_outside_the_table_are_never_read():
    q, k, v = torch.randn(3, 1, 10, 1, 4, generator=torch.Generator().manual_seed(0))
    blocks = torch.tensor([[[[0, 2], [2, 3], [5, 5]]]], dtype=torch.int32)
    table = BlockTable.from_mask(torch.tensor([[[[0, 1, 0], [0, 1, 1], [0, 0, 1]]]]).bool(), blocks, blocks)
    expected, _ = reference_attention(q, k, v, table=table)
    k[:, :2] = v[:, :2] = math.nan
    torch.testing.assert_close(run_kernel(q, k, v, table=table, kernel="portable")[0], expected.float())
