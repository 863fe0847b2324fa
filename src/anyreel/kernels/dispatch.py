"""The only way into a kernel: check the arguments, choose, run, record."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from anyreel.errors import SettingsError
from anyreel.kernels.registry import AttentionProblem, check_precision
from anyreel.kernels.selection import load_kernel, select_kernel
from anyreel.kernels.tables import BlockTable
from anyreel.kernels.usage import ACTIVE
from anyreel.messages import dtype_name


def check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.ndim != 4:
            found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise SettingsError(f"{name} must be a tensor [batch, tokens, heads, head_dim], not {found}.")
    (batch, _, heads, head_dim), keys = q.shape, k.shape[1]
    if not k.shape == v.shape == (batch, keys, heads, head_dim) or head_dim == 0:
        raise SettingsError(
            f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} do not fit together. Each is [batch, tokens, "
            "heads, head_dim], and only q's tokens may differ. For [batch, heads, tokens, head_dim], pass "
            "x.transpose(1, 2); for grouped heads, repeat those of k and v."
        )
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise SettingsError(f"q, k and v must share one floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if not q.device == k.device == v.device:
        raise SettingsError(f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}.")


def checked_scale(scale: float | None, head_dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_dim)
    if isinstance(scale, str) or not math.isfinite(scale):
        raise SettingsError(f"scale must be a finite number, not {scale!r}.")
    return float(scale)


def run_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_bias: Tensor | None = None,
    table: BlockTable | None = None,
    precision: str = "native",
    return_lse: bool = False,
    kernel: str = "auto",
    method: str = "dense",
) -> tuple[Tensor, Tensor | None]:
    """Attention as `Kernel.run` defines it. `scale` defaults to head_dim^-½; `method` only labels the recording."""
    check_inputs(q, k, v)
    (batch, queries, heads, head_dim), keys, device = q.shape, k.shape[1], q.device
    scale = checked_scale(scale, head_dim)
    if key_bias is not None:
        _check_bias(key_bias, batch, heads, keys, device)
    if table is not None:
        table.validate(batch, heads, queries, keys, device)

    tracking = torch.is_grad_enabled()
    bias_gradients = tracking and key_bias is not None and key_bias.requires_grad
    gradients = bias_gradients or (tracking and (q.requires_grad or k.requires_grad or v.requires_grad))
    features = (table is not None, key_bias is not None, return_lse, gradients, bias_gradients)
    problem = _problem(device, q.dtype, (batch, heads, queries, keys, head_dim), precision, features)
    choice = select_kernel(problem, kernel)

    rows = queries if table is None else table.output_rows(queries)
    if 0 in (batch, heads, rows, keys) or (table is not None and _selects_nothing(table)):
        nothing = q[:, :0].sum() + k[:, :0].sum() + v[:, :0].sum()  # a zero that keeps the result in autograd's graph
        lse = torch.full((batch, rows, heads), -math.inf, dtype=torch.float32, device=device) if return_lse else None
        return q.new_zeros(batch, rows, heads, head_dim) + nothing, lse

    result = load_kernel(choice.name).run(
        q, k, v, scale=scale, key_bias=key_bias, table=table, precision=problem.precision, return_lse=return_lse
    )
    if recordings := ACTIVE.get():
        pairs = None if table is None else table.pairs(batch, heads)
        for usage in recordings:
            usage.add(method, problem, choice, pairs)
    return result


@lru_cache(maxsize=1024)  # naming a device and a dtype takes as long as a small attention
def _problem(
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, int, int, int, int],
    precision: str,
    features: tuple[bool, bool, bool, bool, bool],
) -> AttentionProblem:
    return AttentionProblem(str(device), dtype_name(dtype), *sizes, check_precision(precision), *features)


def _selects_nothing(table: BlockTable) -> bool:
    return any(part is not None and part.numel() == 0 for part in (table.selected, table.key_blocks, table.key_rows))


def _check_bias(bias: Tensor, batch: int, heads: int, keys: int, device: torch.device) -> None:
    fits = bias.ndim == 3 and bias.shape[0] in (1, batch) and bias.shape[1] in (1, heads) and bias.shape[2] == keys
    if not fits or bias.dtype != torch.float32 or bias.device != device:
        raise SettingsError(
            f"key_bias must be float32 [{batch} or 1, {heads} or 1, {keys}] on {device}, "
            f"not {bias.dtype} {list(bias.shape)} on {bias.device}."
        )
