"""One generation in this process, with the peak resident memory of each stage. Started by benchmarks.memory."""

import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import anyreel
from anyreel.platforms import host


def measure(settings: dict[str, Any], frames_file: str) -> dict[str, Any]:
    peaks: defaultdict[str, int] = defaultdict(int)
    stage = "start"

    def note(following: str) -> None:
        nonlocal stage
        peaks[stage] = max(peaks[stage], host.memory().peak)
        if following != stage:
            host.reset_peak_memory()
        stage = following

    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        generator = anyreel.Generator(device="cpu", **settings)
        predicted = generator.plan()["memory"]
        note("start")  # A run restarts the count.
        output = Path(scratch, "result.mp4" if settings.get("num_frames", 1) > 1 else "result.png")
        result = generator.generate(output=output, on_progress=lambda progress: note(progress.stage))
        seconds = result.report["seconds"] | {"total": time.perf_counter() - started}
        note("end")
        np.save(frames_file, result.frames)
    ran = result.report["memory"]["placement"]
    return {"predicted": predicted, "ran": ran, "peaks": peaks, "seconds": seconds}


if __name__ == "__main__":
    print(json.dumps(measure(json.loads(sys.argv[1]), sys.argv[2])))
