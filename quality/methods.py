"""Prints what each approximation costs on the demo model, as a Markdown table."""

import argparse
import logging
from statistics import mean, median
from typing import Any

import numpy as np

from anyreel import Generator
from quality.prompts import PROMPT_SET
from quality.score import ATTRIBUTES, score

# The demo has 512 tokens, so blocks are shrunk until a method skips about what it does on a real model's grid.
SCALED_OPTIONS: dict[str, dict[str, Any]] = {
    "vsa": {"tile": (2, 2, 2)},
    "vsa_h3": {"tile": (1, 2, 4)},
    "sta": {"tile": (2, 1, 1), "window": (3, 5, 5)},
    "nabla": {"tile": (1, 2, 2), "window": (5, 1, 1)},
    "sla": {"query_block": 8, "key_block": 4},
    "bsa": {"tile": (2, 2, 2)},
    "vmoba": {"chunks": ((1, None, None), (None, 2, 2), (2, 2, 2))},
    "svg2": {"query_clusters": 16, "key_clusters": 48},
    # These keep the first frame whole, which is an eighth of the demo, so they need more sparsity to skip as much.
    "rainfusion": {"block": 8, "tile": (4, 4), "sparsity": 0.28},
    "block_sparse": {"block": 8, "stride": 4, "sparsity": 0.27},
}
_DENSE_STEPS = 0.2

VARIANTS: dict[str, dict[str, Any]] = {
    **{
        name: {"attention": name, "attention_options": options | {"dense_steps": _DENSE_STEPS, "dense_layers": 0}}
        for name, options in SCALED_OPTIONS.items()
    },
    "int8 attention": {"attention_precision": "int8"},
    "int8 weights": {"quantize": "int8"},
    "step_cache 0.1": {"step_cache": 0.1},
}


def row(name: str, exact: dict[str, np.ndarray]) -> str:
    """`exact` holds the exact clip of each of the first prompts."""
    reports = []
    with Generator("demo", dtype="float32", **VARIANTS[name]) as generator:

        def render(prompt: str, seed: int) -> np.ndarray:
            result = generator.generate(prompt, seed=seed)
            reports.append(result.report)
            return result.frames[0]

        scores = list(score(render, lambda prompt, seed: exact[prompt], PROMPT_SET[: len(exact)]))
    right = " | ".join(f"{sum(each.is_right(attribute) for each in scores)}/{len(scores)}" for attribute in ATTRIBUTES)
    return f"| {name} | {mean(map(_skipped, reports)):.0%} | {median(each.psnr for each in scores):.1f} | {right} |"


def _skipped(report: dict[str, Any]) -> float:
    """The share of steps that the cache skipped, or of keys that a method skipped in its sparse steps."""
    steps = report["settings"]["num_inference_steps"]["value"]
    if "skipped_steps" in report["outcomes"]:
        return len(report["outcomes"]["skipped_steps"][0]) / steps
    shares = [run["keys_skipped"] for run in report["attention"]["ran"] if run["method"] != "dense"]
    # The report averages over each kernel's calls, so where one kernel took the dense steps too, they dilute it.
    return shares[0] / (1 - _DENSE_STEPS) if len(shares) == 1 else max(shares, default=0.0)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m quality.methods", description=__doc__)
    parser.add_argument("--prompts", type=int, default=12, choices=range(1, len(PROMPT_SET) + 1), metavar="N")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="NAME")
    args = parser.parse_args(argv)
    with Generator("demo", dtype="float32") as generator:
        scenes = enumerate(PROMPT_SET[: args.prompts])
        exact = {scene.prompt: generator.generate(scene.prompt, seed=seed).frames[0] for seed, scene in scenes}
    print("| Setting | Skipped | Median PSNR, dB | Colour | Shape | Direction |\n|---|---|---|---|---|---|")
    for name in args.only:
        print(row(name, exact), flush=True)


if __name__ == "__main__":
    logging.getLogger("anyreel").setLevel(logging.ERROR)  # Each run would repeat that the demo was trained dense.
    main()
