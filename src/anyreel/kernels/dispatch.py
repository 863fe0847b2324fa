"""The only way into an attention kernel: check the arguments, choose a kernel, run it, and record that."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from anyreel import platforms
from anyreel.errors import SettingsError, UnsupportedError, dtype_name
from anyreel.kernels import pool, samples, timing
from anyreel.kernels.protocol import AttentionInputs, AttentionOutput, Kernel, Unavailable
from anyreel.kernels.registry import BLOCKS, KERNELS, AttentionProblem, KernelChoice, check_kernel, check_precision
from anyreel.kernels.self_check import SelfCheckError, measure_errors, tolerance
from anyreel.kernels.tables import BlockTable

# Why the kernel of this name cannot compute the problem, if it cannot.
WhyNot = Callable[[str, AttentionProblem], str | None]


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
) -> AttentionOutput:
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
    blocks = BLOCKS if table is None or not q.is_cpu else table.mean_blocks(queries, keys)
    problem = _problem(device, q.dtype, (batch, heads, queries, keys, head_dim), precision, features, blocks)
    choice = select_kernel(problem, kernel)

    rows = queries if table is None else table.output_rows(queries)
    if 0 in (batch, heads, rows, keys) or (table is not None and _selects_nothing(table)):
        nothing = q[:, :0].sum() + k[:, :0].sum() + v[:, :0].sum()  # a zero that keeps the result in autograd's graph
        lse = torch.full((batch, rows, heads), -math.inf, dtype=torch.float32, device=device) if return_lse else None
        return q.new_zeros(batch, rows, heads, head_dim) + nothing, lse

    inputs = AttentionInputs(q, k, v, scale, key_bias, table, problem.precision, return_lse)
    if not (chosen := load_kernel(choice.name)).uses_pool:
        pool.make_room(q)
    result = chosen.run(inputs)
    if recordings := _RECORDINGS.get():
        pairs = None if table is None else table.pairs(batch, heads)
        for usage in recordings:
            usage.add(method, problem, choice, pairs)
    return result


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


def _check_bias(bias: Tensor, batch: int, heads: int, keys: int, device: torch.device) -> None:
    fits = bias.ndim == 3 and bias.shape[0] in (1, batch) and bias.shape[1] in (1, heads) and bias.shape[2] == keys
    if not fits or bias.dtype != torch.float32 or bias.device != device:
        raise SettingsError(
            f"key_bias must be float32 [{batch} or 1, {heads} or 1, {keys}] on {device}, "
            f"not {bias.dtype} {list(bias.shape)} on {bias.device}."
        )


@lru_cache(maxsize=1024)  # naming a device and a dtype takes as long as a small attention
def _problem(
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    precision: str,
    features: tuple[bool, ...],
    blocks: tuple[int, int],
) -> AttentionProblem:
    return AttentionProblem._make(
        (str(device), dtype_name(dtype), *sizes, check_precision(precision), *features, blocks)
    )


def _selects_nothing(table: BlockTable) -> bool:
    return any(part is not None and part.numel() == 0 for part in (table.selected, table.key_blocks, table.key_rows))


def select_kernel(problem: AttentionProblem, requested: str = "auto") -> KernelChoice:
    """The requested kernel, or for `auto` the fastest that computes the problem. Otherwise an UnsupportedError.

    An accelerator, or a CPU with AMX, times its kernels the first time that it meets the problem's class.
    """
    return _choice_by_rule(problem, requested) or _choice_by_time(problem)


def expected_kernel(problem: AttentionProblem, requested: str = "auto") -> KernelChoice:
    """`select_kernel`, as far as it shows without timing, or starting anything on an accelerator."""
    if _is_cpu(problem) and (choice := _choice_by_rule(problem, requested)):
        return choice
    problem, requested = _checked(problem, requested)
    if requested != "auto":
        return KernelChoice(_named(problem, requested, _evident_reason), "", {})
    seconds = _times(problem, measure=False) if _is_timed(problem) else None
    name, passed_over = _first_able(problem, seconds, _evident_reason)
    return KernelChoice("auto" if seconds == {} else name, "", passed_over, _finite(seconds))


def kernel_workspace(problem: AttentionProblem, requested: str = "auto") -> int:
    """In bytes: that of the expected kernel or, while they are still to be timed, the most that any may take."""
    name = expected_kernel(problem, requested).name
    return max(load_kernel(name).workspace(problem) for name in (_contenders(problem) if name == "auto" else [name]))


def kernel_versions(device: str) -> list[str]:
    """Of the packages behind this device's kernels. Times are taken again when one changes."""
    return sorted({kernel.version() for kernel in map(load_kernel, KERNELS) if kernel.needs.runs_on(device)} - {""})


@lru_cache(maxsize=1024)
def _choice_by_rule(problem: AttentionProblem, requested: str) -> KernelChoice | None:
    problem, requested = _checked(problem, requested)
    if requested != "auto":
        name, passed_over = _named(problem, requested, _unsupported_reason), dict[str, str]()
    elif _is_timed(problem):
        return None
    else:
        name, passed_over = _first_able(problem, None, _unsupported_reason)
    return KernelChoice(name, load_kernel(name).variant(problem), passed_over)


@timing.once_per_run
def _choice_by_time(problem: AttentionProblem) -> KernelChoice:
    problem, _ = _checked(problem, "auto")
    seconds = _times(problem, measure=True)
    name, passed_over = _first_able(problem, seconds, _unsupported_reason)
    if (winner := timing.fastest(seconds)) != name and math.isfinite(seconds[winner]) and winner in passed_over:
        timing.warn_of_substitute(samples.class_of(problem), winner, passed_over[winner])
    return KernelChoice(name, load_kernel(name).variant(problem), passed_over, _finite(seconds))


def _checked(problem: AttentionProblem, requested: str) -> tuple[AttentionProblem, str]:
    return problem._replace(precision=check_precision(problem.precision)), check_kernel(requested)


def _is_cpu(problem: AttentionProblem) -> bool:
    return problem.device_type == "cpu"


def _is_timed(problem: AttentionProblem) -> bool:
    """On an accelerator, tables and gradients have one fast kernel."""
    return (_is_cpu(problem) or not (problem.table or problem.gradients)) and len(_contenders(problem)) > 1


def _automatic(device: str) -> list[str]:
    return [name for name in KERNELS if load_kernel(name).automatic and load_kernel(name).needs.runs_on(device)]


def _contenders(problem: AttentionProblem) -> list[str]:
    """But for challengers a CPU goes by rule, so that a seed always gives it the same bits."""
    pairs = timing.size_class(problem.queries) * timing.size_class(problem.keys)
    names = _challengers(problem) if _is_cpu(problem) else _automatic(problem.device)
    names = [name for name in names if pairs >= load_kernel(name).timed_from and not _evident_reason(name, problem)]
    return [_first_able(problem, None, _unsupported_reason)[0], *names] if names and _is_cpu(problem) else names


def _challengers(problem: AttentionProblem) -> list[str]:
    return [name for name in KERNELS if load_kernel(name).challenges(problem)]


def _times(problem: AttentionProblem, *, measure: bool) -> dict[str, float]:
    device, names = platforms.resolve_device(problem.device), _contenders(problem)

    def prepare(name: str) -> timing.Call:
        sample = samples.sample_of(problem, device)
        if reason := _unsupported_reason(name, sample):
            raise SelfCheckError(reason)
        return partial(load_kernel(name).run, samples.inputs_of(sample))

    return timing.timings(
        device,
        samples.class_of(problem),
        {name: partial(prepare, name) for name in names},
        versions=kernel_versions(problem.device),
        sample=lambda: samples.describe(samples.sample_of(problem, device)),
        measure=measure,
    )


def _finite(seconds: dict[str, float] | None) -> dict[str, float] | None:
    return seconds and {name: taken for name, taken in seconds.items() if math.isfinite(taken)}


def _named(problem: AttentionProblem, name: str, why_not: WhyNot) -> str:
    if reason := why_not(name, problem):
        raise UnsupportedError(f"The {name} attention kernel cannot run here: {reason}. {_remedy(problem, why_not)}")
    return name


def _first_able(
    problem: AttentionProblem, seconds: dict[str, float] | None, why_not: WhyNot
) -> tuple[str, dict[str, str]]:
    """By time, or else in the registry's order. Kernels after the one that is taken need no self-check."""
    names, passed_over = _automatic(problem.device), {}
    if seconds:
        winner = timing.fastest(seconds)
        if _is_cpu(problem) and math.inf not in seconds.values():  # A challenger wins nothing by default.
            names += [name for name in _challengers(problem) if name in seconds]
        names.sort(key=lambda name: (name != winner, seconds.get(name, math.inf)))
        passed_over = {name: why for name in names if name not in seconds and (why := _evident_reason(name, problem))}
    for name in names:
        reason = why_not(name, problem)
        if reason is None and (slower := load_kernel(name).slower_than_sdpa(problem)):
            reason = None if why_not("sdpa", problem) else slower
        if reason is None:
            return name, passed_over
        passed_over[name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in passed_over.items())
    raise UnsupportedError(
        f"No attention kernel can run this on {problem.device} ({reasons}). {_remedy(problem, why_not)}"
    )


def _evident_reason(name: str, problem: AttentionProblem) -> str | None:
    return load_kernel(name).evident_reason(problem)


def _unsupported_reason(name: str, problem: AttentionProblem) -> str | None:
    kernel = load_kernel(name)
    if kernel.needs.runs_on(problem.device) and (missing := unavailability(name, problem.device)):
        return str(missing)
    return kernel.unsupported_reason(problem)


def _remedy(problem: AttentionProblem, why_not: WhyNot) -> str:
    def able(problem: AttentionProblem) -> str:
        return ", ".join(name for name in KERNELS if why_not(name, problem) is None)

    remedies = []
    if names := able(problem):
        remedies.append(f"Kernels that can, when named: {names}.")
    if problem.precision != "native" and (names := able(problem._replace(precision="native"))):
        remedies.append(f"Precision 'native' would work, on: {names}.")
    return " ".join(remedies) or "Use float32, bfloat16 or float16 inputs at precision 'native'."


@cache
def load_kernel(name: str) -> Kernel:
    """A kernel's module imports its optional dependencies lazily, so this works on any machine."""
    kernel: Kernel = resolve_name(KERNELS[name])
    return kernel


@cache
def unavailability(name: str, device: str) -> Unavailable | None:
    return load_kernel(name).unavailable(device)


def forget_choices() -> None:
    """Call this after changing anything that a kernel's hooks read, such as a forced instruction set."""
    for cached in (_choice_by_rule, unavailability, load_kernel):
        cached.cache_clear()
    timing.forget()


@dataclass
class _Tally:
    passed_over: dict[str, str] = field(default_factory=dict)
    calls: int = 0
    # By device, and added up there, so that recording never waits for it.
    pairs: dict[str, Tensor | int] = field(default_factory=dict)
    dense_pairs: int = 0


class Usage:
    """Calls, grouped by method, kernel, variant, precision and dtype."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, ...], _Tally] = defaultdict(_Tally)

    def add(self, method: str, problem: AttentionProblem, choice: KernelChoice, pairs: Tensor | None) -> None:
        """Count one call. `pairs` is the number of query-key products computed; None means all."""
        tally = self._tallies[method, choice.name, choice.variant, problem.precision, problem.dtype]
        dense_pairs = problem.batch * problem.heads * problem.queries * problem.keys
        tally.passed_over.update(choice.passed_over)
        tally.calls += 1
        tally.pairs[problem.device] = tally.pairs.get(problem.device, 0) + (dense_pairs if pairs is None else pairs)
        tally.dense_pairs += dense_pairs

    def summary(self) -> list[dict[str, Any]]:
        """JSON-able, the most work first. `keys_skipped` is the share of query-key products that were left out."""
        return [
            dict(
                zip(("method", "kernel", "variant", "precision", "dtype"), group, strict=True),
                calls=tally.calls,
                passed_over=dict(tally.passed_over),
                keys_skipped=1 - sum(map(int, tally.pairs.values())) / tally.dense_pairs,
            )
            for group, tally in sorted(self._tallies.items(), key=lambda item: -item[1].dense_pairs)
        ]


_RECORDINGS: ContextVar[tuple[Usage, ...]] = ContextVar("anyreel_kernel_usage", default=())


@contextmanager
def recording() -> Iterator[Usage]:
    """Collect the attention calls of this thread or task. Recordings may nest; each sees every call inside it."""
    usage = Usage()
    token = _RECORDINGS.set((*_RECORDINGS.get(), usage))
    try:
        yield usage
    finally:
        _RECORDINGS.reset(token)


@dataclass(frozen=True)
class KernelStatus:
    """What `anyreel doctor` says of a kernel."""

    name: str
    usable: bool
    variant: str = ""
    reason: str | None = None
    fix: str | None = None
    tolerance: float = 0.0  # the most that `self_test` gives where the kernel works


def kernel_statuses(device: str | torch.device) -> list[KernelStatus]:
    """Every kernel made for this kind of device, in the registry's order. Nothing is run."""
    statuses = []
    for name in KERNELS:
        kernel = load_kernel(name)
        if not kernel.needs.runs_on(str(device)):
            continue
        if missing := unavailability(name, str(device)):
            statuses.append(KernelStatus(name, False, reason=missing.reason, fix=missing.fix))
        else:
            problem = _tiny_problem(name, str(device))
            statuses.append(KernelStatus(name, True, kernel.variant(problem), tolerance=tolerance(problem).expected))
    return statuses


def self_test(name: str, device: str | torch.device) -> float:
    """A kernel's relative error on a tiny problem, against float64 on the CPU; infinite if its output is not finite.

    The problem has the first dtype and precision that the kernel declares, and a table and a mask if it takes them.
    """
    name = check_kernel(name)
    if name == "auto":
        raise SettingsError(f"Name the kernel to test: {', '.join(KERNELS)}.")
    problem = _tiny_problem(name, str(device))
    errors = measure_errors(lambda x: run_kernel(**x._asdict(), kernel=name), problem, scale=problem.head_dim**-0.5)
    return errors.relative if math.isfinite(errors.relative) else math.inf


def _tiny_problem(name: str, device: str) -> AttentionProblem:
    needs, tokens = load_kernel(name).needs, load_kernel(name).test_tokens
    head_dim = 64 if needs.head_dims is None or 64 in needs.head_dims else max(needs.head_dims)
    table, key_bias = "table" in needs.features, "key_bias" in needs.features
    return AttentionProblem(
        device, needs.dtypes[0], 1, 2, tokens, tokens, head_dim, needs.precisions[0], table, key_bias
    )
