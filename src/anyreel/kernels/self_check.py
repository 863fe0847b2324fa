"""A kernel that rests on a GPU's compiler or on another package proves itself on the device before it is chosen."""

import logging
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from anyreel import platforms
from anyreel.kernels.protocol import Kernel, Unavailable
from anyreel.kernels.registry import AttentionProblem
from anyreel.kernels.requirements import Hardware, Package, unsuitable_hardware
from anyreel.kernels.tables import BlockTable

logger = logging.getLogger(__name__)

Run = Callable[..., tuple[Tensor, Tensor | None]]  # like `Kernel.run`

# Relative errors: a few times what rounding gives, and well below a wrong layout, scale or padding. TF32 fails float32.
_LIMITS = {"float32": 5e-5, "float16": 5e-3, "bfloat16": 2e-2, "int8": 0.08, "fp8": 0.12, "fp4": 0.3}
_COMPARED_ROWS = 150


class CheckedKernel(Kernel):
    hardware: tuple[Hardware, ...]
    package: Package

    def __init__(self) -> None:
        self._verdicts: dict[AttentionProblem, str | None] = {}

    def unavailable(self, device: str) -> Unavailable | None:
        if unsuitable := unsuitable_hardware(self.hardware, device):
            return unsuitable
        return self.package.entry if isinstance(self.package.entry, Unavailable) else None

    def refusal(self, problem: AttentionProblem) -> str | None:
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
            with torch.no_grad():
                fault = next(filter(None, (_fault(run, problem) for run in self.forms(problem))), None)
        except Exception as error:  # compilers and vendors' packages raise anything
            if platforms.is_out_of_memory(error):  # no fault of the kernel's, so not remembered
                raise
            logger.debug("The self-check of %s raised", type(self).__name__, exc_info=True)
            fault = f"it raised {type(error).__name__}: {error}"
        if fault is None:
            return None
        logger.warning("%s failed its self-check on %s: %s", self.package.distribution, problem.device, fault)
        return f"it failed its self-check in {problem.dtype} at head size {problem.head_dim}: {fault}"


def _fault(run: Run, problem: AttentionProblem) -> str | None:
    """How the kernel departs from float64 attention on the CPU, if it does."""
    tokens, device = problem.keys, problem.device
    shape = (3, problem.batch, tokens, problem.heads, problem.head_dim)
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    inputs[1] += 0.5  # centring these keys moves the log-sum-exp
    inputs = inputs.to(getattr(torch, problem.dtype))
    scale = 0.5 * problem.head_dim**-0.5  # not the default, which a kernel might use regardless

    hidden, table, key_bias = masking(problem, masked_keys=40)
    given = inputs.to(device, copy=True)
    out, lse = run(
        *given, scale=scale, key_bias=key_bias, table=table, precision=problem.precision, return_lse=problem.lse
    )
    if not torch.equal(given.cpu(), inputs):
        return "it changed its inputs"
    if out.shape != shape[1:]:
        return f"its output is {list(out.shape)}, not {list(shape[1:])}"

    rows = slice(-_COMPARED_ROWS, None)
    q, k, v = inputs.double().transpose(2, 3)
    scores = (q[:, :, rows] @ k.mT * scale).masked_fill(hidden[rows], -math.inf)
    expected = (scores.softmax(-1) @ v).transpose(1, 2)
    errors = {"output": (out[:, rows].cpu().double() - expected).norm() / expected.norm()}
    if lse is not None:  # an absolute error in a logarithm is a relative one
        errors["log-sum-exp"] = (lse[:, rows].cpu().double() - scores.logsumexp(-1).mT).abs().mean()
    limit = _LIMITS[problem.dtype if problem.precision == "native" else problem.precision]
    for name, error in errors.items():
        if not error <= limit:
            return f"its {name} is off by {float(error):.2g}, where {limit:g} is allowed"
    return None


def masking(problem: AttentionProblem, masked_keys: int) -> tuple[Tensor, BlockTable | None, Tensor | None]:
    """The query-key pairs hidden in a test problem, and the table and key bias that hide them."""
    tokens, device = problem.keys, problem.device
    hidden = torch.zeros(tokens, tokens, dtype=torch.bool, device="cpu")
    table = key_bias = None
    if problem.table:  # the first 70 queries see only the keys after the first 70
        hidden[:70, :70] = True
        blocks = torch.tensor([[[[0, 70], [70, tokens - 70]]]], dtype=torch.int32, device=device)
        table = BlockTable.from_mask(torch.tensor([[[[False, True], [True, True]]]], device=device), blocks, blocks)
    if problem.key_bias:
        hidden[:, -masked_keys:] = True
        key_bias = torch.zeros(1, 1, tokens, dtype=torch.float32, device=device)
        key_bias[..., -masked_keys:] = -math.inf
    return hidden, table, key_bias
