"""What a kernel must show before it is trusted: the right hardware, its package, and a small problem solved."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module, metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from packaging.version import InvalidVersion, Version
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from anyreel import platforms
from anyreel.errors import AnyreelError, warn_once
from anyreel.kernels.protocol import AttentionInputs, AttentionOutput, Kernel, Unavailable
from anyreel.kernels.registry import AttentionProblem
from anyreel.kernels.tables import BlockTable

logger = logging.getLogger(__name__)

Run = Callable[[AttentionInputs], AttentionOutput]
#: What `report_fault` was told. A kernel is checked once in a process, but is missing from all of its later runs.
FAULTS: list[str] = []


def report_fault(message: str) -> None:
    """Say that a kernel is left out: now, and in every later report."""
    warn_once(message)
    if message not in FAULTS:
        FAULTS.append(message)


class Tolerance(NamedTuple):
    """Relative errors."""

    expected: float  # the most that a working kernel gives; `anyreel doctor` reports more
    usable: float  # beyond this a kernel is ruled out: well below a wrong layout, scale or padding


# By precision, or at native precision by dtype. TF32 fails float32.
_TOLERANCES = {
    "float32": Tolerance(1e-5, 5e-5),
    "float16": Tolerance(2e-3, 5e-3),
    "bfloat16": Tolerance(1e-2, 2e-2),
    "int8": Tolerance(0.05, 0.08),
    "fp8": Tolerance(0.1, 0.12),
    "fp4": Tolerance(0.25, 0.3),
}
_COMPARED_ROWS = 150
_FIRST_BLOCK = 70
_MASKED_KEYS = 40


class SelfCheckError(Exception):
    """How a kernel went wrong, as a lower-case clause."""


class KernelErrors(NamedTuple):
    relative: float  # of the whole output
    largest: float  # in any one element of it
    lse: float  # the mean absolute error, which in a logarithm is a relative one


def tolerance(problem: AttentionProblem) -> Tolerance:
    return _TOLERANCES[problem.dtype if problem.precision == "native" else problem.precision]


@contextmanager
def real_tensors() -> Iterator[None]:
    """For self-checks, which may first run under a fake mode or a memory tracker, and must not be seen by it."""
    with _disable_current_modes(), torch.no_grad():
        yield


@real_tensors()
def measure_errors(run: Run, problem: AttentionProblem, scale: float | None = None) -> KernelErrors:
    """Compare a kernel with float64 attention, on random inputs of the problem's sizes and features.

    The reference is NumPy's, because a large torch operation would start OpenMP, which hangs in a forked process.
    """
    random = np.random.default_rng(0)

    def draw(tokens: int, mean: float = 0) -> Tensor:
        values = random.normal(mean, 1, (problem.batch, tokens, problem.heads, problem.head_dim))
        return torch.from_numpy(values).to(getattr(torch, problem.dtype))

    # The keys have an offset, since centring them moves the log-sum-exp.
    originals = draw(problem.queries), draw(problem.keys, mean=0.5), draw(problem.keys)
    scale = scale or 0.5 * problem.head_dim**-0.5  # not the default, which a kernel might use regardless
    hidden, key_bias, table = _masking(problem)
    q, k, v = (x.to(problem.device, copy=True) for x in originals)
    out, lse = run(AttentionInputs(q, k, v, scale, key_bias, table, problem.precision, problem.lse))
    if not all(torch.equal(x.cpu(), original) for x, original in zip((q, k, v), originals, strict=True)):
        raise SelfCheckError("it changed its inputs")
    if out.shape != q.shape:
        raise SelfCheckError(f"its output is {list(out.shape)}, not {list(q.shape)}")

    def heads_first(x: Tensor) -> np.ndarray:
        return x.cpu().double().numpy().swapaxes(1, 2)

    rows = slice(-_COMPARED_ROWS, None)
    weights = np.exp(heads_first(q[:, rows]) @ heads_first(k).swapaxes(2, 3) * scale) * ~hidden[rows]
    totals = weights.sum(-1)
    expected = weights @ heads_first(v) / totals[..., None]
    difference = heads_first(out[:, rows]) - expected
    return KernelErrors(
        relative=float(np.linalg.norm(difference) / np.linalg.norm(expected)),
        largest=float(abs(difference).max()),
        lse=0.0 if lse is None else float(abs(heads_first(lse[:, rows]) - np.log(totals)).mean()),
    )


def _masking(problem: AttentionProblem) -> tuple[np.ndarray, Tensor | None, BlockTable | None]:
    """The query-key pairs hidden in a test problem, and the key bias and table that hide them."""
    hidden, device = np.zeros((problem.queries, problem.keys), bool), problem.device
    key_bias = table = None
    if problem.key_bias:
        hidden[:, -_MASKED_KEYS:] = True
        key_bias = torch.zeros(1, 1, problem.keys, dtype=torch.float32, device=device)
        key_bias[..., -_MASKED_KEYS:] = -math.inf
    if problem.table:  # two blocks each way, of which the first does not see itself
        hidden[:_FIRST_BLOCK, :_FIRST_BLOCK] = True
        spans = [[[0, _FIRST_BLOCK], [_FIRST_BLOCK, tokens - _FIRST_BLOCK]] for tokens in hidden.shape]
        queries, keys = torch.tensor(spans, dtype=torch.int32, device=device)[:, None, None]
        table = BlockTable.from_mask(torch.tensor([[[[False, True], [True, True]]]], device=device), queries, keys)
    return hidden, key_bias, table


@dataclass(frozen=True)
class DeviceRequirement:
    """Devices of one platform: all of them, those from a capability on, or those of the listed architectures."""

    platform: str
    since: tuple[int, int] | None = None
    architectures: tuple[str, ...] = ()

    def includes(self, device: platforms.Device) -> bool:
        return (
            device.platform.name == self.platform
            and (self.since is None or (device.capability or (0, 0)) >= self.since)
            and (not self.architectures or device.properties.architecture in self.architectures)
        )

    def __str__(self) -> str:
        if self.since:
            return f"{self.platform} capability {self.since[0]}.{self.since[1]} or later"
        return f"{self.platform} {'/'.join(self.architectures)}".strip()


def unsuitable_hardware(choices: Sequence[DeviceRequirement], name: str) -> Unavailable | None:
    try:
        device = platforms.resolve_device(name)
        if any(choice.includes(device) for choice in choices):
            return None
    except AnyreelError as error:
        return Unavailable(f"{name} is not available: {str(error).rstrip('.')}", "choose another device")
    found = " ".join(filter(None, (device.platform.name, device.properties.architecture)))
    return Unavailable(f"it needs {' or '.join(map(str, choices))}, but {device.name} is {found}", "use another kernel")


@dataclass(frozen=True)
class PackageRequirement:
    requirement: str  # "distribution", or "distribution>=oldest version"
    path: str  # "module:attribute"
    install: str  # a lower-case clause
    former_module: str | None = None  # where older releases have the attribute

    @property
    def distribution(self) -> str:
        return self.requirement.partition(">=")[0]

    @cached_property
    def version(self) -> Version | None:
        try:
            return Version(metadata.version(self.distribution))
        except (metadata.PackageNotFoundError, InvalidVersion):  # a fork or a checkout; the self-check will judge it
            return None

    @cached_property
    def entry(self) -> Any:
        """The attribute, or an `Unavailable`. It is tried once: a failed import can leave half a package behind."""
        found, oldest = self.version, self.requirement.partition(">=")[2]
        module, attribute = self.path.split(":")
        if found and oldest and found < Version(oldest):
            return Unavailable(f"{self.distribution} {found} is too old: {oldest} or later is needed", self.install)
        for name in filter(None, (module, self.former_module)):
            try:
                return getattr(import_module(name), attribute)
            except Exception as error:  # an extension built for another torch raises anything
                if _is_absence(error, name, attribute):
                    continue
                logger.debug("Importing %s failed", name, exc_info=True)
                reason = f"{name} is unusable, because importing it raised {type(error).__name__}: {error}"
                return Unavailable(reason, f"it may be built for another torch; {self.install}")
        lack = f"{found} has no {module}.{attribute}" if found else "is not installed"
        return Unavailable(f"{self.distribution} {lack}", self.install)


def _is_absence(error: Exception, module: str, attribute: str) -> bool:
    """Whether the module itself is missing, not something that it imports, or another package has taken its name."""
    if isinstance(error, ModuleNotFoundError):
        return f"{module}.".startswith(f"{error.name}.")
    return isinstance(error, AttributeError) and error.name == attribute


class CheckedKernel(Kernel):
    """Rests on a GPU's compiler or on another package, so it is checked on the device before it is chosen."""

    hardware: tuple[DeviceRequirement, ...]
    package: PackageRequirement

    def __init__(self) -> None:
        self._verdicts: dict[AttentionProblem, str | None] = {}

    def unavailable(self, device: str) -> Unavailable | None:
        return self.absent(device)

    def evident_reason(self, problem: AttentionProblem) -> str | None:
        missing = self.absent(problem.device) if self.needs.runs_on(problem.device) else None
        return str(missing) if missing else self.needs.mismatch(problem)

    def version(self) -> str:
        return f"{self.package.distribution} {self.package.version}" if self.package.version else ""

    def absent(self, device: str) -> Unavailable | None:
        """The part of `unavailable` that starts nothing on the device."""
        if unsuitable := unsuitable_hardware(self.hardware, device):
            return unsuitable
        return self.package.entry if isinstance(self.package.entry, Unavailable) else None

    def unsupported_reason(self, problem: AttentionProblem) -> str | None:
        if reason := self.needs.mismatch(problem) or self.limit(problem):
            return reason
        # One check serves every size. Its own length is a multiple of no tile, so that padding shows.
        small = problem._replace(batch=2, heads=2, queries=self.test_tokens, keys=self.test_tokens)
        if small not in self._verdicts:
            self._verdicts[small] = self._check(small)
        return self._verdicts[small]

    def limit(self, problem: AttentionProblem) -> str | None:
        """Why it cannot compute a problem that lies within `needs`."""
        return None

    def forms(self, problem: AttentionProblem) -> Iterator[Run]:
        """Every form of `run` that the problem might get."""
        yield self.run

    def _check(self, problem: AttentionProblem) -> str | None:
        try:
            for run in self.forms(problem):
                errors, limit = measure_errors(run, problem), tolerance(problem).usable
                for name, error in (("output", errors.relative), ("log-sum-exp", errors.lse)):
                    if not error <= limit:
                        raise SelfCheckError(f"its {name} is off by {error:.2g}, where {limit:g} is allowed")
            return None
        except Exception as error:  # compilers and vendors' packages raise anything
            if platforms.is_out_of_memory(error):  # no fault of the kernel's, so not remembered
                raise
            logger.debug("The self-check of %s failed", type(self).__name__, exc_info=True)
            fault = str(error) if isinstance(error, SelfCheckError) else f"it raised {type(error).__name__}: {error}"
        report_fault(f"{self.package.distribution} failed its self-check on {problem.device}: {fault}")
        return f"it failed its self-check in {problem.dtype} at head size {problem.head_dim}: {fault}"
