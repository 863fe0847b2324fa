"""Time `anyreel generate` for real on the Wan-1.3B shape, with int8 and vsa, against Diffusers' stages summed.

Diffusers would take hours and may not fit in memory, so it runs one block, one text layer and two latent frames, and
these are scaled up. What is left out of its figures, such as writing the video, counts in its favour. Needs Linux.
Exits 1 if the command fails. A missed target is printed, and is no failure.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import machine, report
from benchmarks.checkpoint import Shape, build
from benchmarks.memory import Workplace

STEPS, LEAST_SPEED_UP, MOST_MEMORY = 3, 6, 0.5
PROMPT = "a fox crossing a frozen lake at dawn, seen from above"
_ROOT = Path(__file__).parents[1]
_APPROXIMATIONS = "--quantize", "int8", "--attention", "vsa", "--attention-precision", "int8"


def ours(place: Workplace, model: Path, size: dict[str, int]) -> dict[str, Any]:
    """From the start of the process to its end, with an empty cache of prepared weights."""
    with tempfile.TemporaryDirectory(dir=place.folder) as scratch:
        command = [sys.executable, "-m", "anyreel", "generate", PROMPT, "--model", str(model), "--device", "cpu"]
        request = size | {"num_inference_steps": STEPS, "guidance_scale": 1, "seed": 0}
        command += [f"--{name.replace('_', '-')}={value}" for name, value in request.items()]
        command += [*_APPROXIMATIONS, "-o", f"{scratch}/fox.mp4", "--report", f"{scratch}/report.json"]
        started = time.perf_counter()
        subprocess.run(command, env=os.environ | {"ANYREEL_CACHE": scratch}, check=True)
        seconds = time.perf_counter() - started
        result = json.loads(Path(scratch, "report.json").read_text())
    return {"seconds": result["seconds"] | {"total": seconds}, "peak": result["peak_memory_bytes"], "report": result}


def stock(place: Workplace, shape: Shape, size: dict[str, int], dtype: str) -> dict[str, Any]:
    model = place.model("1.3b-1-1", partial(build, shape=replace(shape, layers=1, text_layers=1)))
    job = size | {"model": str(model), "dtype": dtype, "prompt": PROMPT, "steps": STEPS}
    job |= {"layers": shape.layers, "text_layers": shape.text_layers}
    command = [sys.executable, "-m", "benchmarks.whole_stock", json.dumps(job)]
    result: dict[str, Any] = json.loads(subprocess.check_output(command, cwd=_ROOT))
    return result


def _print(ours: dict[str, Any], stock: dict[str, Any]) -> None:
    for stage in ("load", "encode", "denoise", "decode", "total"):
        print(f"{stage:8} anyreel {ours['seconds'][stage]:7.1f} s, Diffusers {stock['seconds'][stage]:7.1f} s")
    print(f"peak     anyreel {ours['peak'] / 1e9:6.2f} GB, Diffusers {stock['peak'] / 1e9:6.2f} GB")
    for name, part in (("attention", "ran"), ("memory", "placement"), ("memory", "expected_seconds")):
        print(f"{name} {part}: {ours['report'][name][part]}")
    speed_up, share = stock["seconds"]["total"] / ours["seconds"]["total"], ours["peak"] / stock["peak"]
    print(f"{speed_up:.2f}× Diffusers, in {share:.2f} of its memory.")
    print(f"The targets, for a CPU with AVX-512 BF16 and no AMX: {LEAST_SPEED_UP}× and {MOST_MEMORY}.")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, help="keep the checkpoints here, for the next run (default: a temporary folder)")
    add("--video", type=int, nargs=3, default=(832, 480, 81), metavar=("WIDTH", "HEIGHT", "FRAMES"))
    options = parser.parse_args(arguments)
    size, shape = dict(zip(("width", "height", "num_frames"), options.video, strict=True)), Shape()
    print(report.machine_text(machine.describe()), flush=True)
    with ExitStack() as stack:
        place = Workplace((options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve())
        model = place.model(f"1.3b-{shape.layers}-{shape.text_layers}", partial(build, shape=shape))
        try:
            run = ours(place, model, size)
            print(f"anyreel's peak is {run['peak'] / 1e9:.2f} GB, and its seconds are {run['seconds']}", flush=True)
            _print(run, stock(place, shape, size, run["report"]["execution"]["dtype"]))
        except subprocess.CalledProcessError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
