"""Kills `anyreel generate` at random moments, resumes it, and compares the frames with an uninterrupted run's.

python -m benchmarks.resume [--kills 10] [--seed 0]
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

import anyreel
from anyreel.checkpoints import open_checkpoint

_PROMPT = "a red circle moving left"
# Each lasts some seconds, so that several states are saved on the way.
_CASES = {
    "UniPC": {"num_inference_steps": 60, "seed": 1},
    "DMD's noise": {"num_outputs": 12, "seed": 1},
    "step cache": {"num_inference_steps": 120, "step_cache": 0.03, "seed": 1},
    "svg2": {"attention": "svg2", "attention_options": {"query_clusters": 4, "key_clusters": 16}, "seed": 1},
    "no seed": {"num_inference_steps": 60},
}


def kill_and_resume(model: Path | str, settings: dict, folder: Path, share: float) -> tuple[str, bool]:
    """Kill a run once `share` of its time has passed. Returns where it went on from, and whether the frames match."""
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"model": str(model), "prompt": _PROMPT} | settings))
    output, state = folder / "frame.png", folder / "frame.png.resume" / "state.zip"
    command = [sys.executable, "-m", "anyreel", "generate", "--config", folder / "run.json", "-o", output]
    with anyreel.Generator.from_config(folder / "run.json") as generator:
        seconds = generator.generate().report["seconds"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
            next(line for line in run.stderr if line.startswith("encode"))
            time.sleep(share * (seconds["denoise"] + seconds["decode"]))
            run.kill()
        if not state.exists() or any(folder.glob("*.png")):
            return "the end", False
        with zipfile.ZipFile(state) as archive:
            seed = json.loads(archive.read("run.json"))["identity"]["seed"]
        resumed = subprocess.run([*command, "--resume"], capture_output=True, text=True)
        if resumed.returncode:
            sys.exit(f"Resuming failed:\n{resumed.stderr}")
        expected = generator.generate(seed=seed).frames
    frames = np.stack([np.asarray(Image.open(path)) for path in resumed.stdout.splitlines()])
    identical = np.array_equal(frames.reshape(expected.shape), expected) and not state.parent.exists()
    return re.search(r"was killed.* as far as (.*?)\.", resumed.stderr)[1], identical


def _as_few_step(folder: Path) -> Path:
    shutil.copytree(open_checkpoint("demo").components["vae"].folder.parent, folder)
    profile = json.loads((folder / "anyreel.json").read_text())
    for name in ("num_inference_steps", "guidance_scale", "flow_shift"):
        profile["defaults"].pop(name, None)
    (folder / "anyreel.json").write_text(json.dumps(profile))
    index = folder / "model_index.json"
    index.write_text(index.read_text().replace("WanPipeline", "WanDMDPipeline"))
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, identical, kills = random.Random(arguments.seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        few_step = _as_few_step(Path(scratch, "few-step"))
        for attempt in range(3 * arguments.kills):
            name, settings = list(_CASES.items())[kills % len(_CASES)]
            share, model = chance.random(), few_step if name.startswith("DMD") else "demo"
            reached, same = kill_and_resume(model, settings, Path(scratch, str(attempt)), share)
            if reached == "the end":  # It finished before the kill, which shows nothing.
                continue
            kills, identical = kills + 1, identical + same
            print(f"{name:12} killed at {share:4.0%}, went on from {reached}: {'identical' if same else 'DIFFERENT'}")
            if kills == arguments.kills:
                break
    print(f"{identical} of {kills} identical (target: {arguments.kills})")
    return identical != arguments.kills


if __name__ == "__main__":
    sys.exit(main())
