"""The one place that chooses a kernel."""

from functools import cache, lru_cache
from importlib import import_module

from anyreel.errors import UnsupportedError
from anyreel.kernels.protocol import Kernel, Unavailable
from anyreel.kernels.registry import KERNELS, AttentionProblem, KernelChoice, check_kernel, check_precision


@cache
def load_kernel(name: str) -> Kernel:
    """A kernel's module imports its optional dependencies lazily, so this works on any machine."""
    module, _, attribute = KERNELS[name].partition(":")
    kernel: Kernel = getattr(import_module(module), attribute)
    return kernel


@cache
def unavailability(name: str, device: str) -> Unavailable | None:
    return load_kernel(name).unavailable(device)


@lru_cache(maxsize=1024)
def select_kernel(problem: AttentionProblem, requested: str = "auto") -> KernelChoice:
    """The requested kernel, or for `auto` the fastest that computes the problem. Otherwise an UnsupportedError."""
    requested = check_kernel(requested)
    problem = problem._replace(precision=check_precision(problem.precision))
    if requested != "auto":
        if obstacle := _obstacle(requested, problem):
            raise UnsupportedError(f"The {requested} attention kernel cannot run here: {obstacle}. {_remedy(problem)}")
        return KernelChoice(requested, load_kernel(requested).variant(problem), {})

    passed_over: dict[str, str] = {}
    for name in KERNELS:
        kernel = load_kernel(name)
        if not kernel.automatic or not kernel.needs.runs_on(problem.device):
            continue
        reason = _obstacle(name, problem)
        if reason is None and _obstacle("sdpa", problem) is None:
            reason = kernel.slower_than_sdpa(problem)
        if reason is None:
            return KernelChoice(name, kernel.variant(problem), passed_over)
        passed_over[name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in passed_over.items())
    raise UnsupportedError(f"No attention kernel can run this on {problem.device} ({reasons}). {_remedy(problem)}")


def forget_choices() -> None:
    """Call this after changing anything that a kernel's hooks read, such as a forced instruction set."""
    for cached in (select_kernel, unavailability, load_kernel):
        cached.cache_clear()


def _obstacle(name: str, problem: AttentionProblem) -> str | None:
    kernel = load_kernel(name)
    if kernel.needs.runs_on(problem.device) and (missing := unavailability(name, problem.device)):
        return f"{missing.reason} ({missing.fix})"
    return kernel.refusal(problem)


def _remedy(problem: AttentionProblem) -> str:
    def able(problem: AttentionProblem) -> str:
        return ", ".join(name for name in KERNELS if _obstacle(name, problem) is None)

    remedies = []
    if names := able(problem):
        remedies.append(f"Kernels that can, when named: {names}.")
    if problem.precision != "native" and (names := able(problem._replace(precision="native"))):
        remedies.append(f"Precision 'native' would work, on: {names}.")
    return " ".join(remedies) or "Use float32, bfloat16 or float16 inputs at precision 'native'."
