"""The C++ core: loading it, lending it torch's threads, choosing its instruction set, and its attention kernel."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from anyreel import env, kernels
from anyreel.errors import SettingsError, UnsupportedError, dtype_name, suggest
from anyreel.kernels import cpp_abi as abi
from anyreel.kernels import pool
from anyreel.kernels.protocol import AttentionInputs, AttentionOutput, Kernel, Needs, Unavailable
from anyreel.kernels.registry import AttentionProblem
from anyreel.kernels.self_check import measure_errors, report_fault

AMX = "amx"
INSTRUCTION_SETS = (AMX, "avx512_bf16", "avx512", "avx2", "neon")
_VARIABLE = "ANYREEL_CPU_ISA"

# The queries from which this kernel beats SDPA, measured on AVX2. In bfloat16 SDPA has to convert too.
_FEWEST_QUERIES = {"float32": 64, "bfloat16": 16}
# Below this, about half a millisecond of work, the fixed cost of a call outweighs the gain in float32.
_LEAST_FLOPS = 50_000_000
# The largest error in any element of the self-check's output: a few times what rounding gives.
_CHECK_LIMITS = {"native": {"float32": 1e-5, "bfloat16": 2e-2}, "int8": {"float32": 4e-2, "bfloat16": 4e-2}}

_FILE_NAME = "libanyreel.dll" if sys.platform == "win32" else "libanyreel.so"
_REINSTALL = "reinstall anyreel with pip's --force-reinstall --no-deps --no-cache-dir"
_SLICE_SECONDS = 0.25  # Python handles Ctrl-C only between calls
_IMPORTED_BY = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC

# The low-level interface, because the first call of a `custom_op` imports torch._dynamo, which takes seconds.
_OPERATORS = torch.library.Library("anyreel", "FRAGMENT")


class CppUnavailableError(UnsupportedError):
    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.why = Unavailable(reason, fix)

    def __str__(self) -> str:
        return f"The cpp attention kernel cannot run here: {self.why.reason} ({self.why.fix})."


class Library:
    """One build of csrc/."""

    def __init__(self, path: Path) -> None:
        try:
            self._c = ctypes.CDLL(str(path))
            version = self._c.anyreel_abi_version()
            if version == abi.VERSION:
                abi.declare(self._c)
        except (OSError, AttributeError) as error:
            raise CppUnavailableError(f"its library does not load: {error}", _REINSTALL) from error
        if version != abi.VERSION:
            raise CppUnavailableError(f"{path} has interface version {version}, not {abi.VERSION}", _REINSTALL)

        self.built: list[str] = []  # instruction sets, widest first
        while name := self._c.anyreel_isa_name(len(self.built)):
            self.built.append(name.decode())
        self.supported = [name for index, name in enumerate(self.built) if self._c.anyreel_isa_supported(index)]
        self.cpu_has_amx = bool(self._c.anyreel_cpu_has_amx())

    def int8_name(self, isa: str) -> str | None:
        """The instructions that int8 uses with `isa` on this CPU, if it can run."""
        name: bytes | None = self._c.anyreel_int8_name(self.built.index(isa))
        return name.decode() if name else None

    def peak_loop(self, isa: str, dtype: str, iterations: int) -> float:
        """Run the multiply-add that attention uses, on registers alone. Returns the number of operations."""
        return float(self._c.anyreel_peak_loop(self.built.index(isa), abi.DTYPES.index(dtype), iterations))

    def attention(self, isa: str, inputs: AttentionInputs) -> AttentionOutput:
        """`Kernel.run`, and like it trusts its arguments."""
        q, k, v, _, key_bias, table, _, return_lse = inputs
        batch, queries, heads, head_dim = q.shape
        rows = queries if table is None else table.output_rows(queries)
        out = pool.empty(q, batch, rows, heads, head_dim)
        lse = q.new_empty(batch, rows, heads, dtype=torch.float32) if return_lse else None
        # `inputs` keeps any copy alive during the call. A lazily negated view's memory holds the wrong sign.
        key_bias = None if key_bias is None else key_bias.resolve_neg().contiguous()
        inputs = inputs._replace(q=q.resolve_neg(), k=k.resolve_neg(), v=v.resolve_neg(), key_bias=key_bias)
        problem = describe(self.built.index(isa), inputs, out, lse)

        job, status = ctypes.c_void_p(), abi.PAUSED
        try:
            while status == abi.PAUSED:
                status = self._c.anyreel_attention_run(problem, _SLICE_SECONDS, job)
        finally:
            self._c.anyreel_attention_free(job)
        if status == abi.OK:
            return out, lse
        size = f"{problem.queries:,} queries and {problem.keys:,} keys of size {head_dim}"
        if status == abi.OUT_OF_MEMORY:
            raise MemoryError(f"Out of memory for attention over {size}. Free some memory, or use fewer tokens.")
        raise UnsupportedError(f"The cpp attention kernel cannot take {size} on {isa} here.")

    def call(self, isa: str, problem: abi.Problem, dtype: torch.dtype, **arrays: Tensor | None) -> None:
        """Solve a problem whose sizes are filled in. `arrays` are its pointers by name. Their sizes are trusted."""
        problem.isa, problem.dtype = self.built.index(isa), abi.DTYPES.index(dtype_name(dtype))
        problem.threads, problem.parallel = torch.get_num_threads(), openmp_entry()
        for name, array in arrays.items():
            if array is not None and not array.is_cpu:
                raise ValueError(f"This layer was prepared for the CPU, and cannot take a tensor on {array.device}.")
            setattr(problem, name, None if array is None else array.data_ptr())
        status = getattr(self._c, problem.function)(problem)
        if status == abi.OUT_OF_MEMORY:
            raise MemoryError(f"Out of memory in {problem.function}. Free some memory, or ask for a smaller size.")
        if status != abi.OK:
            raise UnsupportedError(f"{problem.function} cannot take these sizes on {isa} here.")


def describe(isa: int, inputs: AttentionInputs, out: Tensor, lse: Tensor | None) -> abi.AttentionArgs:
    """The problem as the library reads it. It points into the tensors, and does not keep them alive."""
    q, k, v, scale, key_bias, table, precision, _ = inputs
    batch, rows, heads, head_dim = out.shape
    dtype = abi.DTYPES.index(dtype_name(q.dtype))
    problem = abi.AttentionArgs(isa, dtype, torch.get_num_threads(), openmp_entry(), batch, heads, rows, k.shape[1])
    problem.head_dim, problem.scale, problem.precision = head_dim, scale, abi.PRECISIONS.index(precision)
    problem.q, problem.k, problem.v = (abi.Tokens(x.data_ptr(), *x.stride()) for x in (q, k, v))
    problem.out = out.data_ptr()
    if lse is not None:
        problem.lse = lse.data_ptr()
    if key_bias is not None:
        problem.key_bias = _per_head(key_bias)
    if table is not None:
        problem.sparse = True
        problem.query_block_count, problem.width = table.selected.shape[2:]
        problem.key_block_count = table.key_blocks.shape[2]
        if table.key_rows is not None:
            problem.keys = table.key_rows.shape[2]
        for name in abi.TABLE_ARRAYS:
            if (array := getattr(table, name)) is not None:
                setattr(problem, name, _per_head(array))
    return problem


def _per_head(array: Tensor) -> abi.PerHead:
    return abi.PerHead(array.data_ptr(), *(array.stride(axis) if array.shape[axis] > 1 else 0 for axis in (0, 1)))


@cache
def load_library() -> Library:
    """The installed library, or a CppUnavailableError. An editable install keeps it apart from the Python files."""
    folders = [Path(folder) / "lib" for folder in kernels.__path__]
    for folder in folders:
        if (folder / _FILE_NAME).exists():
            return Library(folder / _FILE_NAME)
    logs = [log for folder in folders if (log := folder / "build-failed.log").exists()]
    reason = f"it did not compile when anyreel was installed, as {logs[0]} shows" if logs else "it was never compiled"
    raise CppUnavailableError(reason, f"install a C++17 compiler (GCC, Clang or MSVC), then {_REINSTALL}")


def openmp_entry() -> int | None:
    """The address of `GOMP_parallel` in torch's OpenMP runtime, or None where the kernels must start threads.

    Torch's workers spin for a while after each operation, so threads of our own would compete with them for cores.
    """
    return _find_entry(os.getpid())


@cache
def _find_entry(pid: int) -> int | None:
    if pid != _IMPORTED_BY or _was_forked():  # libgomp would wait for ever on workers that stayed in the parent
        return None
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        try:  # The lookup covers the library's dependencies. LLVM's and Intel's runtimes have this entry too.
            return ctypes.cast(ctypes.CDLL(str(path)).GOMP_parallel, ctypes.c_void_p).value
        except (OSError, AttributeError):
            continue
    return None


def _was_forked() -> bool:
    """Sees a fork that came before this module's import."""
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(after_name[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False


def named_isa() -> str:
    return (env.read(_VARIABLE) or "auto").lower()


def why_no_amx(library: Library) -> Unavailable | None:
    if (name := named_isa()) not in ("auto", AMX):
        return Unavailable(f"{_VARIABLE} is {name}", "unset it")
    return _amx_absence(library)


def _amx_absence(library: Library) -> Unavailable | None:
    if AMX in library.supported:
        return None
    if not library.cpu_has_amx:
        return Unavailable("this CPU lacks AMX", "use the cpp kernel")
    if AMX not in library.built:
        return Unavailable("this build of anyreel lacks AMX", f"on Linux, with binutils 2.36 or later, {_REINSTALL}")
    return Unavailable("the system refuses this process AMX", "use Linux 5.16 or later, in a VM that passes it all on")


def choose_isa(library: Library) -> str:
    """The instruction set named by ANYREEL_CPU_ISA, or else the fastest that works here."""
    if (name := named_isa()) == "auto":
        return _fastest_isa(library)
    if name not in INSTRUCTION_SETS:
        raise SettingsError(f"{_VARIABLE} cannot be {name!r}. {suggest(name, ('auto', *INSTRUCTION_SETS))}")
    if name == AMX and library.cpu_has_amx and (why := _amx_absence(library)):
        raise SettingsError(f"{_VARIABLE} is {name}, but {why}.")
    if name not in library.supported:
        lacking = "this CPU" if name in library.built else "this build of anyreel"
        choices = ", ".join(("auto", *library.supported))
        raise SettingsError(f"{_VARIABLE} is {name}, which {lacking} lacks. Choose from: {choices}.")
    if failure := self_check(library, name):
        raise SettingsError(f"{_VARIABLE} is {name}, but {failure}. Choose auto.")
    return name


@cache
def _fastest_isa(library: Library) -> str:
    failures = []
    for name in library.supported:
        if name == AMX:  # only where it has been timed: see kernels/amx.py and `winograd.core_for`
            continue
        if name == "avx512_bf16" and library.cpu_has_amx:  # on these cores vdpbf16ps is slower than fp32 arithmetic
            continue
        if (failure := self_check(library, name)) is None:
            return name
        failures.append(failure)
    if failures:
        raise CppUnavailableError("; ".join(failures), "reinstall anyreel with another compiler, named in CXX")
    raise CppUnavailableError("this CPU lacks AVX2 with FMA", "use a newer CPU, or pass its features on to this VM")


@cache
def self_check(library: Library, isa: str, precision: str = "native") -> str | None:
    """How an instruction set gets a tiny problem wrong, if it does. Compilers and CPUs vary more than tests can."""
    for dtype, limit in _CHECK_LIMITS[precision].items():
        # These sizes have whole and partial strips, tiles and panels.
        problem = AttentionProblem("cpu", dtype, 1, 1, queries=81, keys=141, head_dim=75, precision=precision)
        error = measure_errors(lambda inputs: library.attention(isa, inputs), problem, scale=1 / 8).largest
        if not error <= limit:
            code = isa if precision == "native" else f"{isa} {precision}"
            failure = f"its {code} code failed a self-check, with an error of {error:.1e} in {dtype}"
            report_fault(f"The cpp attention kernel will not use {code}: {failure}.")
            return failure
    return None


class Core(NamedTuple):
    """A library, and the instruction set to use: what the kernels other than attention run on."""

    library: Library
    isa: str


SelfCheck = Callable[[Core], str | None]  # how a kernel gets a tiny problem wrong, if it does


def checked_core(check: SelfCheck) -> Core | None:
    """The core, if it is there and `check` finds no fault with it."""
    try:
        core = Core(library := load_library(), choose_isa(library))
    except CppUnavailableError:  # Attention's choice of kernel reports this.
        return None
    if failure := check(core):
        report_fault(f"A slower kernel takes the place of the C++ one, because {failure}.")
        return None
    return core


def define_operator(schema: str, launch: Callable[..., None], check: SelfCheck) -> Callable[..., None]:
    """Register `launch(core, out, ...)` as `torch.ops.anyreel.NAME`, which on meta tensors does nothing.

    Returns a function like `launch` that takes abstract tensors too.
    """

    def on_cpu(*arguments: Any) -> None:
        if (core := checked_core(check)) is None:
            raise UnsupportedError(f"anyreel::{name} needs a C++ kernel that cannot run here. See `anyreel doctor`.")
        launch(core, *arguments)

    def run(core: Core, out: Tensor, *arguments: Any) -> None:
        if is_abstract(out):
            getattr(torch.ops.anyreel, name)(out, *arguments)
        else:  # The dispatcher would slow down a small call.
            launch(core, out, *arguments)

    name = _OPERATORS.define(schema)
    _OPERATORS.impl(name, on_cpu, "CPU")
    _OPERATORS.impl(name, lambda *_: None, "Meta")
    return run


def is_abstract(tensor: Tensor) -> bool:
    """Whether it has only a shape: a meta tensor, which stands for one on the CPU, or a fake CPU tensor."""
    return tensor.is_meta or (type(tensor) is FakeTensor and tensor.is_cpu)


class CppKernel(Kernel):
    needs = Needs(
        device_types=("cpu",),
        dtypes=abi.DTYPES,
        head_dims=range(1, abi.MAX_HEAD_DIM + 1),
        precisions=abi.PRECISIONS,
        features=("table", "key_bias", "lse"),
    )
    uses_pool = True

    def isa(self) -> str:
        return choose_isa(load_library())

    def unavailable(self, device: str) -> Unavailable | None:
        """A forced instruction set that cannot be used is the user's mistake: that raises, and `auto` stops too."""
        try:
            self.isa()
        except CppUnavailableError as error:
            return error.why
        return None

    def unsupported_reason(self, problem: AttentionProblem) -> str | None:
        if (reason := self.needs.mismatch(problem)) or problem.precision == "native":
            return reason
        library, isa = load_library(), self.isa()
        if library.int8_name(isa) is None:
            return f"int8 needs dot-product instructions beside {isa}, which this CPU or this build of anyreel lacks"
        return self_check(library, isa, problem.precision)

    def variant(self, problem: AttentionProblem) -> str:
        isa = self.isa()
        if problem.precision == "int8":
            return load_library().int8_name(isa) or ""
        return "avx512" if isa in (AMX, "avx512_bf16") and problem.dtype == "float32" else isa

    def slower_than_sdpa(self, problem: AttentionProblem) -> str | None:
        if problem.dtype == "bfloat16" and load_library().cpu_has_amx and self.isa() != AMX:
            return "SDPA uses this CPU's AMX units for bfloat16"
        if problem.queries < (fewest := _FEWEST_QUERIES[problem.dtype]):
            return f"fewer than {fewest} queries do not repay packing the keys"
        flops = 4 * problem.batch * problem.heads * problem.queries * problem.keys * problem.head_dim
        if problem.dtype == "float32" and flops < _LEAST_FLOPS:
            return "so few products do not repay setting up the call"
        return None

    def run(self, inputs: AttentionInputs) -> AttentionOutput:
        return load_library().attention(self.isa(), inputs)


KERNEL = CppKernel()
