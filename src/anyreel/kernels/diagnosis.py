"""What `anyreel doctor` says about the attention kernels."""

import math
from dataclasses import dataclass

import torch

from anyreel.errors import SettingsError
from anyreel.kernels.dispatch import run_kernel
from anyreel.kernels.registry import KERNELS, AttentionProblem, check_kernel
from anyreel.kernels.selection import load_kernel, unavailability
from anyreel.kernels.self_check import masking

# By precision, or at native precision by dtype.
_TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2, "int8": 0.05, "fp8": 0.1, "fp4": 0.25}


@dataclass(frozen=True)
class KernelStatus:
    name: str
    usable: bool
    variant: str = ""
    reason: str | None = None
    fix: str | None = None
    tolerance: float = 0.0  # the most that `self_test` gives where the kernel works


def kernel_statuses(device: str | torch.device) -> list[KernelStatus]:
    """Every kernel made for this kind of device, in the order in which `auto` tries them. Nothing is run."""
    statuses = []
    for name in KERNELS:
        kernel = load_kernel(name)
        if not kernel.needs.runs_on(str(device)):
            continue
        if missing := unavailability(name, str(device)):
            statuses.append(KernelStatus(name, False, reason=missing.reason, fix=missing.fix))
        else:
            problem = _tiny_problem(name, str(device))
            tolerance = _TOLERANCES[problem.dtype if problem.precision == "native" else problem.precision]
            statuses.append(KernelStatus(name, True, kernel.variant(problem), tolerance=tolerance))
    return statuses


def self_test(name: str, device: str | torch.device) -> float:
    """A kernel's relative error on a tiny problem, against float64 on the CPU; infinite if its output is not finite.

    The problem has the first dtype and precision that the kernel declares, and a table and a mask if it takes them.
    """
    name = check_kernel(name)
    if name == "auto":
        raise SettingsError(f"Name the kernel to test: {', '.join(KERNELS)}.")
    problem = _tiny_problem(name, str(device))
    tokens = problem.keys
    shape = (3, problem.batch, tokens, problem.heads, problem.head_dim)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(shape, generator=generator, device="cpu").to(getattr(torch, problem.dtype))

    hidden, table, key_bias = masking(problem, masked_keys=9)
    q, k, v = inputs.to(device)
    out, _ = run_kernel(q, k, v, key_bias=key_bias, table=table, precision=problem.precision, kernel=name)
    q, k, v = inputs.double().transpose(2, 3)
    expected = ((q @ k.mT * problem.head_dim**-0.5).masked_fill(hidden, -math.inf).softmax(-1) @ v).transpose(1, 2)
    error = float((out.cpu().double() - expected).norm() / expected.norm())
    return error if math.isfinite(error) else math.inf


def _tiny_problem(name: str, device: str) -> AttentionProblem:
    needs, tokens = load_kernel(name).needs, load_kernel(name).test_tokens
    head_dim = 64 if needs.head_dims is None or 64 in needs.head_dims else max(needs.head_dims)
    table, key_bias = "table" in needs.features, "key_bias" in needs.features
    return AttentionProblem(
        device, needs.dtypes[0], 1, 2, tokens, tokens, head_dim, needs.precisions[0], table, key_bias
    )
