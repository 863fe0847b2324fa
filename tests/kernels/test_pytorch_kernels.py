import pytest
from hypothesis import given, settings

from anyreel.kernels import run_kernel
from tests.kernels.reference import cases

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("return_lse", [False, True])
@quick
@given(cases(max_tokens=300, max_head_dim=40))
def test_portable_matches_the_reference(return_lse, case):
    out, lse = run_kernel(case.q, case.k, case.v, **case.options, kernel="portable", return_lse=return_lse)
    assert (lse is not None) == return_lse
    case.check(out, lse)


@quick
@given(cases(max_tokens=70, max_head_dim=40, with_tables=False))
def test_sdpa_matches_the_reference(case):
    case.check(*run_kernel(case.q, case.k, case.v, **case.options, kernel="sdpa", return_lse=True))
