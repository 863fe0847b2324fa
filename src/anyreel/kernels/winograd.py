"""3×3 convolutions on a CPU in a quarter of the multiplications, by the C++ core's Winograd kernel.

With the instruction set `amx`, the same call convolves bfloat16 directly, on the matrix units and in less memory.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyreel.kernels import cpp_abi as abi
from anyreel.kernels import samples, timing
from anyreel.kernels.cpp import AMX, Core, checked_core, define_operator, is_abstract, why_no_amx
from anyreel.kernels.self_check import real_tensors, report_fault
from anyreel.platforms import cpu_info, resolve_device

TILE = 4
# For the same outputs, its products take this share of a direct convolution's.
SHARE_OF_PRODUCTS = 1 / 4
# With fewer inputs or outputs, the mixing costs more than it saves.
FEWEST_CHANNELS = 32
# As in csrc/convolution/job.cpp.
_POINTS, _MOST_CHUNK, _MOST_SLAB, _MOST_TASK_TILES = 36, 288, 192, 48
# The channels, rows and columns of a thread's sample of each level of Wan's decoder, and how many make a frame.
_LEVELS, _MOST_THREADS = ((96, 64, 832), (192, 32, 416), (384, 16, 208)), 8


def core_for(dtype: torch.dtype) -> Core | None:
    """The core, if its kernel is the fastest way for this dtype on this CPU."""
    core = checked_core(self_check) if dtype in (torch.float32, torch.bfloat16) else None
    if core is None or dtype == torch.float32 or core.isa == AMX:
        return core
    # Winograd's products are in float32. AMX and Arm's matrix instructions are 4× as fast in bfloat16, or more.
    if core.library.cpu_has_amx:
        return _faster_than_onednn(Core(core.library, AMX))
    return None if "bf16" in cpu_info().flags else core


def _faster_than_onednn(core: Core) -> Core | None:
    if why_no_amx(core.library):
        return None
    if failure := self_check(core):
        report_fault(f"oneDNN takes the place of the C++ kernel, because {failure}.")
        return None
    subject, threads = "the VAE's 3×3 convolutions in bfloat16", min(torch.get_num_threads(), _MOST_THREADS)

    def prepare(which: int) -> timing.Call:
        calls = [rivals(core, channels, rows * threads, width)[which] for channels, rows, width in _LEVELS]
        return lambda: [call() for call in calls]

    seconds = timing.timings(resolve_device("cpu"), subject, {"torch": partial(prepare, 0), AMX: partial(prepare, 1)})
    return core if timing.fastest(seconds) == AMX and math.inf not in seconds.values() else None


def rivals(core: Core, channels: int, rows: int, width: int) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    """torch's convolution and ours, of the same random bfloat16 frame, as a decoder calls them."""
    shapes = (rows + 2, width, channels), (1, 3, 3, channels, channels), (channels,)
    window, weights, bias = (samples.random_tensor(shape, torch.bfloat16, "cpu") for shape in shapes)
    kernel = weights[0].permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    def theirs() -> Tensor:
        return F.conv2d(window[None].permute(0, 3, 1, 2), kernel, bias, padding=(0, 1))[0].permute(1, 2, 0)

    def ours() -> Tensor:
        convolve(core, [window], weights, bias, out := window.new_empty(rows, width, channels))
        return out

    return theirs, ours


def method(core: Core, dtype: torch.dtype) -> str:
    return AMX if (core.isa, dtype) == (AMX, torch.bfloat16) else "winograd"


def suits(inputs: int, outputs: int) -> bool:
    return all(channels >= FEWEST_CHANNELS and channels % abi.CHANNEL_GROUP == 0 for channels in (inputs, outputs))


def scratch_bytes(channels: int, outputs: int, pixels: int, threads: int) -> int:
    """What a call holds while it runs. `channels` counts those of all windows."""
    slab = math.ceil(outputs / math.ceil(outputs / _MOST_SLAB))
    tiles = min(threads * _MOST_TASK_TILES, math.ceil(pixels / TILE**2))
    return _POINTS * (channels * slab + tiles * (min(channels, _MOST_CHUNK) + slab)) * torch.float32.itemsize


def convolve(
    core: Core,
    windows: Sequence[Tensor],
    weights: Tensor,
    bias: Tensor | None,
    out: Tensor,
    *,
    adds: bool = False,
    doubled: bool = False,
    first_row: int = 0,
) -> None:
    """Write to `out` [rows, width, outputs], or add to it, the sum of the convolutions of up to three `windows`.

    Each is [rows + 2, width, inputs], with its own kernel in `weights` [windows or more, 3, 3, inputs, outputs].
    Columns are padded. If `doubled`, each pixel of a window stands for 2×2, less the outermost row above and below.

    Tiles start at rows that are multiples of `TILE`, counting `out`'s first as `first_row`. A frame that is cut only
    there gets the same result to the bit. On meta tensors it allocates the kernel's scratch memory, and frees it.
    """
    (rows, width, outputs), inputs = out.shape, weights.shape[3]
    window = (rows // (1 + doubled) + 2, width // (1 + doubled), inputs)
    shapes = [(out, out.shape), (weights[: len(windows)], (len(windows), 3, 3, inputs, outputs))]
    shapes += [*((each, window) for each in windows), *([] if bias is None else [(bias, (outputs,))])]
    abstract = is_abstract(out)
    for tensor, shape in shapes:
        is_readable = (abstract or tensor.is_cpu) and tensor.is_contiguous()
        if (tensor.shape, tensor.dtype) != (shape, out.dtype) or not is_readable:
            raise ValueError(f"Expected a contiguous {out.dtype} {list(shape)} on the CPU, not {list(tensor.shape)}.")
    scratch = None
    if abstract:
        threads = min(torch.get_num_threads(), cpu_info().threads)
        scratch = out.new_empty(scratch_bytes(len(windows) * inputs, outputs, rows * width, threads), dtype=torch.uint8)
    _operator(core, out, windows, weights, bias, adds, doubled, first_row)
    del scratch


def copy(core: Core, to: Tensor, source: Tensor) -> None:
    """`to.copy_(source)` for float32 with three axes. If the last two are swapped in memory, torch is far slower."""
    if to.stride(2) == source.stride(1) == 1:
        to, source = to.mT, source.mT
    if not (to.stride(1) == source.stride(2) == 1 and to.shape == source.shape and to.dtype == source.dtype):
        to.copy_(source)
        return
    problem = abi.TranspositionArgs(**dict(zip(("matrices", "rows", "columns"), source.shape, strict=True)))
    problem.from_matrix_stride, problem.from_row_stride, _ = source.stride()
    problem.to_matrix_stride, _, problem.to_column_stride = to.stride()
    core.library.call(core.isa, problem, to.dtype, source=source, to=to)


def _launch(core: Core, out: Tensor, windows: list[Tensor], weights: Tensor, bias: Tensor | None, *how: int) -> None:
    adds, doubled, first_row = how
    (rows, width, outputs), inputs = out.shape, weights.shape[3]
    problem = abi.ConvolutionArgs(rows=rows, width=width, inputs=inputs, outputs=outputs, window_count=len(windows))
    problem.phase, problem.doubled, problem.adds = first_row % TILE, doubled, adds
    arrays = dict(zip(abi.WINDOWS, windows, strict=False))
    core.library.call(core.isa, problem, out.dtype, weights=weights, bias=bias, out=out, **arrays)


@cache
@real_tensors()
def self_check(core: Core) -> str | None:
    failure = _check(core, torch.float32, (16, 80), 1e-4) or _check_copy(core)
    return failure or (_check(core, torch.bfloat16, (48, 48), 2e-2) if core.isa == AMX else None)


def _check_copy(core: Core) -> str | None:
    given, found = np.arange(2 * 19 * 35, dtype=np.float32).reshape(2, 19, 35), np.zeros((2, 35, 19), np.float32)
    copy(core, torch.from_numpy(found).mT, torch.from_numpy(given))
    return None if np.array_equal(found.swapaxes(1, 2), given) else f"its {core.isa} transposition failed a self-check"


def _check(core: Core, dtype: torch.dtype, channels: tuple[int, int], limit: float) -> str | None:
    # NumPy, and small, so that no torch operation here starts OpenMP, which hangs in a forked process.
    generator = np.random.default_rng(0)
    sizes = (11, 10, channels[0]), (1, 3, 3, *channels)
    # In sixteenths, which bfloat16 holds exactly.
    window, weights = (np.round(16 * generator.standard_normal(size, np.float32)) / 16 for size in sizes)
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(window, ((0, 0), (1, 1), (0, 0))), (3, 3), (0, 1))
    expected = np.einsum("yxcij,ijco->yxo", patches.astype(np.float64), weights[0])
    frame, kernel, out = (torch.from_numpy(x).to(dtype) for x in (window, weights, np.zeros(expected.shape)))
    convolve(core, [frame], kernel, None, out)
    error = abs(out.float().numpy() - expected).max() / expected.std()
    return None if error <= limit else f"its {core.isa} convolution failed a self-check, with an error of {error:.1e}"


_SCHEMA = "(Tensor(a!) out, Tensor[] windows, Tensor weights, Tensor? bias, bool adds, bool doubled, int row) -> ()"
_operator = define_operator(f"winograd{_SCHEMA}", _launch, self_check)
