"""The peak resident memory of each attention method and of int8, against that of Q, K, V and the output.

Run: python -m benchmarks.attention_memory [--heads 12]. Exits 1 if one is over the target.
"""

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import torch

from anyreel import AnyreelError, kernels, platforms
from anyreel.attention import AttentionContext, VMoBA
from benchmarks.attention import Sizes, random_inputs
from benchmarks.methods import NAMES, attend_with

_GRID = (21, 45, 80)  # Wan at 720p and 81 frames: 75,600 tokens
_WARM_UP_GRID = (4, 8, 8)
_HEAD_DIM = 128
_TARGET = 4


def measure(name: str, grid: list[int], heads: int, dtype: str) -> dict[str, Any]:
    """`peak` is the inputs' bytes plus the most that a call adds to this process; `tensors` is Q, K, V and output."""
    device = platforms.resolve_device("cpu")
    # Each of vmoba's layers chunks the video in another way, and the finest needs the most.
    layers = len(VMoBA().chunks) if name == VMoBA.name else 1

    def inputs(grid: Sequence[int]) -> list[torch.Tensor]:
        return random_inputs(Sizes(1, heads, math.prod(grid), math.prod(grid), _HEAD_DIM), getattr(torch, dtype))

    def run(tensors: list[torch.Tensor], grid: Sequence[int]) -> None:
        for layer in range(layers):
            attend_with(name, *tensors, grid, AttentionContext(step=0, steps=1, layer=layer, layers=layers))

    run(inputs(_WARM_UP_GRID), _WARM_UP_GRID)  # The libraries' code is paged in once, whatever the size.
    tensors = inputs(grid)
    device.release_memory(collect_garbage=True)
    if not device.reset_peak_memory():
        sys.exit("This system cannot restart its count of peak memory. Use Linux.")
    before = device.memory().peak
    with kernels.recording() as usage:
        run(tensors, grid)
    each = tensors[0].nbytes
    return {
        "peak": 3 * each + device.memory().peak - before,
        "tensors": 4 * each,
        "kernel": ", ".join(sorted({row["kernel"] for row in usage.summary()})),
    }


def _afresh(*case: object) -> dict[str, Any]:
    """In a process of its own, whose heap holds nothing from another method."""
    command = [sys.executable, "-m", "benchmarks.attention_memory", "--case", json.dumps(case)]
    return json.loads(subprocess.check_output(command))


def _answer(case: str) -> dict[str, Any]:
    try:
        return measure(*json.loads(case))
    except AnyreelError as error:
        return {"refused": str(error)}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention_memory", description=__doc__)
    add = parser.add_argument
    add("--heads", type=int, default=1, help="default: 1, where what the heads share weighs the most")
    add("--grid", type=int, nargs=3, default=_GRID, metavar=("FRAMES", "HEIGHT", "WIDTH"), help="default: 21 45 80")
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="default: bfloat16, the stricter")
    add("--only", nargs="+", choices=("dense", *NAMES), default=("dense", *NAMES), metavar="METHOD")
    add("--case", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.case:
        print(json.dumps(_answer(options.case)))
        return 0

    tokens, missed = math.prod(options.grid), False
    print(f"{tokens:,} tokens, {options.heads}×{_HEAD_DIM} channels, {options.dtype}", flush=True)
    for name in options.only:
        seen = _afresh(name, options.grid, options.heads, options.dtype)
        if "refused" in seen:
            print(f"{name:13} not measured: {seen['refused']}", flush=True)
            continue
        ratio = seen["peak"] / seen["tensors"]
        line = f"{name:13} {seen['kernel']:9} {seen['peak'] / 1e6:6.0f} MB, {ratio:.2f}× Q, K, V and the output"
        if tokens == math.prod(_GRID):
            missed |= ratio > _TARGET
            line += f" (target {_TARGET}×: {'MISSED' if ratio > _TARGET else 'met'})"
        print(line, flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
