"""What an attention kernel declares and implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from anyreel.kernels.registry import FEATURES, AttentionProblem
from anyreel.kernels.tables import BlockTable

AttentionOutput = tuple[Tensor, Tensor | None]  # the output, and the log-sum-exp if it was asked for


class AttentionInputs(NamedTuple):
    """Checked by `run_kernel`: no size is zero, and q, k and v share a dtype and a device. Strides may be any."""

    q: Tensor  # [batch, queries, heads, head_dim]
    k: Tensor  # [batch, keys, heads, head_dim]
    v: Tensor
    scale: float  # any finite number, zero and negative included
    key_bias: Tensor | None = None  # float32 [batch|1, heads|1, keys], by the row of k; -inf masks a key
    table: BlockTable | None = None  # None selects every key
    precision: str = "native"
    return_lse: bool = False


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The problems that a kernel takes. None stands for any."""

    device_types: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")
    head_dims: Collection[int] | None = None  # a range or a tuple
    precisions: tuple[str, ...] = ("native",)
    features: tuple[str, ...] = ()  # keys of `registry.FEATURES`

    def runs_on(self, device: str) -> bool:
        return self.device_types is None or device.partition(":")[0] in self.device_types

    def mismatch(self, problem: AttentionProblem) -> str | None:
        """How the problem lies outside these needs, if it does."""
        if not self.runs_on(problem.device):
            return f"it runs on {_either(self.device_types or ())}, not {problem.device_type}"
        if problem.precision not in self.precisions:
            return f"it computes in precision {_either(self.precisions)}, not {problem.precision}"
        if problem.dtype not in self.dtypes:
            return f"it takes {_either(self.dtypes)}, not {problem.dtype}"
        if self.head_dims is not None and problem.head_dim not in self.head_dims:
            return f"it takes head sizes {_either(self.head_dims)}, not {problem.head_dim}"
        missing = [text for flag, text in FEATURES.items() if getattr(problem, flag) and flag not in self.features]
        return f"it does not support {_either(missing)}" if missing else None


def _either(choices: Collection[object]) -> str:
    if isinstance(choices, range):
        return f"{choices[0]} to {choices[-1]}" + (f" in steps of {choices.step}" if choices.step > 1 else "")
    return " or ".join(str(choice) for choice in choices)


@dataclass(frozen=True)
class Unavailable:
    """Why a kernel cannot run on this machine at all. Both are lower-case clauses with no full stop."""

    reason: str
    fix: str

    def __str__(self) -> str:
        return f"{self.reason} ({self.fix})"


class Kernel(ABC):
    """Block-sparse attention. The answers of the hooks are cached until `dispatch.forget_choices()`."""

    needs: Needs
    automatic = True  # False keeps `auto` from picking it
    # The query-key pairs in a head from which `auto` times it. Below these, a call takes no longer than its launch.
    timed_from: float = 1 << 19
    test_tokens = 150  # of the self-check's problem
    uses_pool = False  # whether its result is from `pool.empty`

    def unavailable(self, device: str) -> Unavailable | None:
        """What is missing from this installation or device. Asked only of device types in `needs`."""
        return None

    def unsupported_reason(self, problem: AttentionProblem) -> str | None:
        """Why it cannot compute this problem. Extend it for limits that `needs` cannot express."""
        return self.needs.mismatch(problem)

    def evident_reason(self, problem: AttentionProblem) -> str | None:
        """As much of `unavailable` and `unsupported_reason` as shows without starting anything on the device."""
        return self.unsupported_reason(problem)

    def version(self) -> str:
        """The name and version of the package behind it, if that is installed."""
        return ""

    def workspace(self, problem: AttentionProblem) -> int:
        """The most bytes that a call holds besides its inputs and its output."""
        return 0

    def slower_than_sdpa(self, problem: AttentionProblem) -> str | None:
        """Why `auto` should leave this problem to SDPA. Heeded only where the `sdpa` kernel can take it."""
        return None

    def challenges(self, problem: AttentionProblem) -> bool:
        """For one that is not `automatic`: whether a CPU times it against the usual kernel, and takes it if it wins."""
        return False

    def variant(self, problem: AttentionProblem) -> str:
        """The form of the kernel that this problem gets, such as the instruction set."""
        return ""

    @abstractmethod
    def run(self, inputs: AttentionInputs) -> AttentionOutput:
        """softmax(scale·q·kᵀ + key_bias)·v over the keys that the table selects. Inputs are never written to.

        Returns the output [batch, rows, heads, head_dim] in q's dtype and, if asked for, the natural log-sum-exp,
        float32 [batch, rows, heads]. `rows` is the length of `table.query_rows` if there is one, else `queries`.
        A row in no query block or with no visible key gives zeros and -inf.
        """
