"""Scoped choices of precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from anyreel.errors import SettingsError
from anyreel.platforms.switches import Switch


class PrecisionPolicy(NamedTuple):
    param_dtype: torch.dtype
    reduce_dtype: torch.dtype
    output_dtype: torch.dtype


_policy: ContextVar[PrecisionPolicy | None] = ContextVar("precision_policy", default=None)
_CUDNN_SDPA = Switch(
    torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.enable_cudnn_sdp
)


@contextmanager
def mixed_precision(
    param_dtype: torch.dtype, reduce_dtype: torch.dtype = torch.float32, output_dtype: torch.dtype | None = None
) -> Iterator[PrecisionPolicy]:
    """Declare the dtypes for the code inside, in this thread or task. It casts nothing itself.

    The output's dtype is the parameters' unless given.
    """
    policy = PrecisionPolicy(param_dtype, reduce_dtype, output_dtype or param_dtype)
    for name, dtype in policy._asdict().items():
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise SettingsError(f"{name} must be a floating-point dtype such as torch.bfloat16, not {dtype!r}.")
    token = _policy.set(policy)
    try:
        yield policy
    finally:
        _policy.reset(token)


def precision_policy() -> PrecisionPolicy | None:
    return _policy.get()


def compute_dtype() -> torch.dtype:
    """The parameters' dtype under the policy in force, or else torch's default dtype."""
    policy = _policy.get()
    return policy.param_dtype if policy else torch.get_default_dtype()


def cudnn_sdpa(enabled: bool) -> AbstractContextManager[None]:
    """Allow or forbid cuDNN's attention kernel, leaving SDPA's other backends as they are. It is process-wide."""
    return _CUDNN_SDPA.scope(enabled)
