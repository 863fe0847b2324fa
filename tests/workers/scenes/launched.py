"""A script under torchrun. Every rank makes the same calls, and rank 0 prints what all of them saw."""

import json
import sys
import threading
from pathlib import Path

import torch

import anyreel
from anyreel.cli import main

model, request = sys.argv[1], json.loads(sys.argv[2])
generator = anyreel.Generator(model, device="cpu", dtype="float32", **request)
rank, seen = torch.distributed.get_rank(), {}

result = generator.generate("a fox", seed=1 + rank)
seen["saved"] = [path.name for path in result.save("fox.mp4")]
if rank == 0:
    torch.save({"latents": result.latents, "frames": torch.tensor(result.frames)}, "result.pt")

cancel = threading.Event()
for name, options in {
    "exists": {"output": "fox.mp4"},
    "cancelled": {"cancel": cancel, "on_progress": lambda update: update.stage == "denoise" and cancel.set()},
}.items():
    try:
        generator.generate("a fox", **options)
    except (anyreel.AnyreelError, anyreel.GenerationError) as error:
        seen[name] = type(error).__name__

flags = [f"--{name}={value}" for name, value in request.items()]
seen["exit code"] = main(
    ["generate", "a kite", "--model", model, "--device=cpu", *flags, "-o", "kite.gif", "--report", "run.json"]
)
everyone = generator.on_workers(lambda: seen)
if rank == 0:
    Path("seen.json").write_text(json.dumps(everyone))
