"""`python -m training`: trains the demo model and writes its checkpoint. Run it again to resume."""

import argparse
import logging
from pathlib import Path

import torch

from training.export import export
from training.loop import train
from training.transformer import TransformerStage
from training.vae import DecoderStage, EncoderStage

_STAGES = {"transformer": (TransformerStage, 5000), "decoder": (DecoderStage, 2000), "encoder": (EncoderStage, 1000)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m training", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--state", type=Path, default=Path("out/training"), help="folder for the resumable state")
    parser.add_argument("--output", type=Path, default=Path("out/demo"), help="folder for the checkpoint")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights, the clips and the noise")
    for name, (_, steps) in _STAGES.items():
        parser.add_argument(f"--{name}-steps", type=int, default=steps, help=f"training steps of the {name}")
    args = parser.parse_args(argv)

    args.state.mkdir(parents=True, exist_ok=True)
    stages = {name: build(args.seed) for name, (build, _) in _STAGES.items()}
    for name, stage in stages.items():
        for _ in train(stage, args.state / f"{name}.pt", steps=getattr(args, f"{name}_steps"), seed=args.seed):
            pass
    export(args.output, seed=args.seed, **stages)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    # Denormal numbers slow training down several times over on x86.
    torch.set_flush_denormal(True)
    main()
