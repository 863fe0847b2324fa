"""The work between matrix products: residuals, norms, modulation, rotary and activations.

Any run of these is one pass over memory: in the C++ core on a CPU, and in Triton on a GPU that has it. Elsewhere, and
for a compiler or a gradient, they are torch's operations.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from operator import gt
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from anyreel.kernels import cpp_abi as abi
from anyreel.kernels import rowwise_triton as gpu
from anyreel.kernels.cpp import Core, checked_core, define_operator, is_abstract
from anyreel.kernels.meta import counts_as_cpu, is_traced
from anyreel.kernels.rowwise_steps import MODULATIONS, Rotary, in_torch, rotate
from anyreel.kernels.rowwise_steps import FusedOps as FusedOps
from anyreel.kernels.self_check import real_tensors
from anyreel.kernels.triton_ops import DEVICE_TYPES, triton_unavailable

_DTYPES = (torch.float32, torch.bfloat16)  # in the core's order
_PLAIN = (Tensor, torch.nn.Parameter)

Path = Literal["triton", "cpp", "torch"]


class Status(NamedTuple):
    path: Path
    reason: str | None = None  # why no kernel takes torch's place, as a lower-case clause
    is_faulty: bool = False  # whether one failed its self-check


class _Recording(threading.local):
    calls: Counter[Path] | None = None


_recording = _Recording()


def status(device: torch.device) -> Status:
    """What runs the steps on a device. The first call there makes the kernels' self-checks."""
    if device.type == "cpu":
        return Status("cpp") if usable_core() else Status("torch", "the C++ kernel cannot run here")
    if device.type not in DEVICE_TYPES:
        return Status("torch", f"there is no kernel for {device.type}")
    reason = gpu.ROWS.obstacle(device) or gpu.HEADS.obstacle(device)
    return Status("torch", reason, triton_unavailable(str(device)) is None) if reason else Status("triton")


@contextmanager
def recording(device: torch.device) -> Iterator[dict[str, Any]]:
    """Yields a report's entry: this thread's calls on each path. Those inside compiled code are not seen."""
    before, _recording.calls = _recording.calls, (calls := Counter[Path]())
    entry: dict[str, Any] = {}
    try:
        yield entry
    finally:
        _recording.calls = before
    reason = calls["torch"] and (status(device).reason or "the kernel does not take some of the steps")
    entry.update(ran=dict(calls.most_common()), reason=reason or None)


def _ran(path: Path, x: Tensor) -> None:
    if not torch.compiler.is_compiling() and _recording.calls is not None and not x.is_meta:
        _recording.calls[path] += 1


def apply(x: Tensor, steps: FusedOps, dtype: torch.dtype | None = None, *, inplace: bool = False) -> Tensor:
    """The result in `dtype`, by default x's. With `inplace`, it may overwrite `x`."""
    dtype = dtype or x.dtype
    if dtype in gpu.DTYPES and _suits_triton(x, steps):
        _ran("triton", x)
        gpu.run_rows(x, steps, out := _result(x, dtype, inplace))
        return out
    steps = steps.folded()
    if dtype not in _DTYPES or (core := core_for(x, steps)) is None:
        _ran("torch", x)
        return in_torch(x.to(dtype) if dtype.itemsize > x.dtype.itemsize else x, steps).to(dtype)
    _ran("cpp", x)
    if steps.factor is None:
        return in_core(core, x, steps, _result(x, dtype, inplace))
    out = _result(x, dtype, inplace and steps.factor is not x)
    return in_core(core, x, replace(steps, factor=None), out).mul_(steps.factor)  # The core has no factor.


def apply_keeping_sum(x: Tensor, steps: FusedOps, *, inplace: bool = False) -> tuple[Tensor, Tensor]:
    """x + gate × added, which with `inplace` may overwrite `x`, and what the other steps make of that."""
    if _suits_triton(x, steps):
        total, out = _result(x, x.dtype, inplace), x.new_empty(x.shape)
        _ran("triton", x)
        gpu.run_rows(x, steps, out, total)
        return total, out
    first, rest = steps.split()
    return (total := apply(x, first, inplace=inplace)), apply(total, rest)


def apply_to_heads(x: Tensor, norm: FusedOps, per_head: bool, rotary: Rotary | None) -> Tensor:
    """Normalize [batch, tokens, heads, head_dim] over each head or over all of them, and turn it. `x` is spent."""
    head_dim, tables = x.shape[3], rotary[:2] if rotary else ()
    if rotary and (rotary.channels > head_dim or rotary.channels % 2 or rotary.cos.shape != rotary.sin.shape):
        raise ValueError(f"Rotary tables of {[list(each.shape) for each in tables]} do not fit heads of {head_dim}.")
    if not (rotary or norm.norm):
        return x
    if (
        not counts_as_cpu(x)
        and are_plain(x, (*norm.tensors().values(), *tables), gpu.DTYPES)
        and all(_broadcasts(table.shape[:-1], x.shape[:-1]) for table in tables)
        and all(each.shape == (head_dim * (1 if per_head else x.shape[2]),) for each in norm.tensors().values())
        and gpu.takes_heads(x, per_head or not norm.norm)
    ):
        out = x if x.stride(3) == 1 and all(x.stride()) else x.new_empty(x.shape)
        _ran("triton", x)
        gpu.run_heads(x, norm, per_head or not norm.norm, rotary, out)
        return out
    if per_head and norm.norm:
        x, norm = apply(x, norm, inplace=True), FusedOps()
    if rotary and not rotary.halves and rotary.channels == head_dim:  # The core turns these as it normalizes.
        norm, rotary = replace(norm, cos=rotary.cos.flatten(2), sin=rotary.sin.flatten(2)), None
    if norm.norm or norm.cos is not None:
        x = apply(x.flatten(2), norm, inplace=True).view(x.shape)
    if rotary is None:
        return x
    _ran("torch", x)
    return rotate(x, rotary).to(x.dtype)


def runs_in_triton(x: Tensor) -> bool:
    """Whether the steps on tensors like `x` make no temporaries, on a device that pays for each launch."""
    return _suits_triton(x, FusedOps())


def usable_core() -> Core | None:
    return checked_core(self_check)


def core_for(x: Tensor, steps: FusedOps) -> Core | None:
    """The core, if it can take these steps, which are `folded`."""
    if not counts_as_cpu(x) or steps.activation not in abi.ACTIVATIONS:
        return None
    tensors = steps.tensors().values()
    fits = are_plain(x, tensors, _DTYPES) and not any(_is_larger(tensor, x) for tensor in tensors)
    return usable_core() if fits else None


def are_plain(x: Tensor, others: Iterable[Tensor], dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether a kernel may take these tensors' memory as it is, with no compiler or gradient to tell."""
    if is_traced() or x.numel() == 0:
        return False
    abstract, device = is_abstract(x), x.device
    for each in (x, *others):
        # Subclasses, such as distributed tensors, may have no memory to read.
        is_plain = abstract or (type(each) in _PLAIN and each.device == device and not each.is_neg())
        if not is_plain or each.dtype not in dtypes or (each.requires_grad and torch.is_grad_enabled()):
            return False
    return True


def _suits_triton(x: Tensor, steps: FusedOps) -> bool:
    if counts_as_cpu(x) or not are_plain(x, (tensors := steps.tensors()).values(), gpu.DTYPES):
        return False
    if steps.index is not None:
        tables = [tensors.pop(name) for name in MODULATIONS if name in tensors]
        if any(table.ndim != 2 for table in tables) or not _broadcasts(steps.index.shape, x.shape[:-1]):
            return False
    return all(_broadcasts(tensor.shape, x.shape) for tensor in tensors.values()) and gpu.takes_rows(x, steps)


def _is_larger(tensor: Tensor, x: Tensor) -> bool:
    return tensor.ndim > x.ndim or any(map(gt, tensor.shape[::-1], x.shape[::-1]))


def _broadcasts(shape: torch.Size, onto: torch.Size) -> bool:
    """Triton would read past the end of a tensor that is too short, where torch says what is wrong."""
    return len(shape) <= len(onto) and all(side in (1, own) for side, own in zip(shape[::-1], onto[::-1], strict=False))


def _result(x: Tensor, dtype: torch.dtype, inplace: bool) -> Tensor:
    return x if inplace and x.dtype == dtype and x.is_contiguous() else x.new_empty(x.shape, dtype=dtype)


def in_core(core: Core, x: Tensor, steps: FusedOps, out: Tensor) -> Tensor:
    """All in float32, and rounded once. `out` has x's shape and evenly spaced, contiguous rows. It may be `x`."""
    *leading, width = x.shape
    if out.shape != x.shape or (width > 1 and out.stride(-1) != 1):
        raise ValueError(f"The result must go to contiguous rows of shape {list(x.shape)}.")
    rows, matrices = out.view(x.numel() // width, width), {}
    for name, tensor in {"x": x, **steps.tensors()}.items():
        if name == "row_scale":
            matrices[name] = tensor.expand(*leading, 1).float().contiguous()
            continue
        columns = tensor.shape[-1] if name in ("cos", "sin") else width
        matrix = (tensor if tensor.shape == x.shape else tensor.expand(*leading, columns)).reshape(-1, columns)
        matrices[name] = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    _operator(core, rows, [*matrices.values()], " ".join(matrices), steps.norm, steps.eps, steps.activation)
    return out


def _launch(
    core: Core, out: Tensor, tensors: list[Tensor], names: str, norm: str | None, eps: float, activation: str | None
) -> None:
    matrices = dict(zip(names.split(), tensors, strict=True))
    head_dim = matrices["cos"].shape[1] if "cos" in matrices and "sin" in matrices else 0
    problem = abi.RowwiseArgs(rows=out.shape[0], width=out.shape[1], head_dim=head_dim, out_stride=out.stride(0))
    problem.norm, problem.eps, problem.activation = abi.NORMS.index(norm), eps, abi.ACTIVATIONS.index(activation)
    for name, matrix in matrices.items():
        if name != "row_scale":
            setattr(problem, f"{name}_dtype", _DTYPES.index(matrix.dtype))
            setattr(problem, f"{name}_stride", matrix.stride(0))
    core.library.call(core.isa, problem, out.dtype, out=out, **matrices)


@cache
@real_tensors()
def self_check(core: Core) -> str | None:
    # Too small for torch to start OpenMP, which hangs in a forked process.
    generator = torch.Generator("cpu").manual_seed(0)
    x, added, weight, angles = torch.randn(4, 1, 84, generator=generator, dtype=torch.float32, device="cpu")
    cos, sin = angles[:, :42], angles[:, 42:]
    steps = FusedOps(None, added, weight, "layer", 1e-6, weight, added, cos=cos, sin=sin, activation="gelu")
    y = (x + added * weight).double()
    y = ((y - y.mean()) / (y.var(correction=0) + steps.eps).sqrt() * weight + added).view(2, -1)
    y = rotate(y, Rotary(cos, sin)).flatten()
    expected = y / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (y + 0.044715 * y**3)))
    error = float((in_core(core, x, steps, torch.empty_like(x)) - expected).abs().max())
    return None if error <= 1e-4 else f"its {core.isa} norm failed a self-check, with an error of {error:.1e}"


_SCHEMA = "rowwise(Tensor(a!) out, Tensor[] matrices, str names, str? norm, float eps, str? activation) -> ()"
_operator = define_operator(_SCHEMA, _launch, self_check)
