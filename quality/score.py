"""Scores any way of running the demo model on the fixed prompts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from quality.metrics import psnr, ssim
from quality.prompts import PROMPT_SET, Scene
from quality.reader import Reading, read_clip

ATTRIBUTES = ("colour", "shape", "direction")

# From a prompt and a seed to uint8 [frames, height, width, 3].
Render = Callable[[str, int], np.ndarray]


@dataclass(frozen=True)
class Score:
    """One prompt's outcome. `psnr` and `ssim` are None when there was no exact run to compare with."""

    scene: Scene
    reading: Reading
    psnr: float | None = None
    ssim: float | None = None

    def is_right(self, attribute: str) -> bool:
        return getattr(self.reading, attribute) == getattr(self.scene, attribute)


def score(
    render: Render, exact: Render | None = None, scenes: Sequence[Scene] = PROMPT_SET, seed: int = 0
) -> Iterator[Score]:
    """Renders and scores each scene in turn; scene i gets `seed + i`."""
    for scene_seed, scene in enumerate(scenes, start=seed):
        frames = render(scene.prompt, scene_seed)
        if exact is None:
            yield Score(scene, read_clip(frames))
        else:
            reference = exact(scene.prompt, scene_seed)
            yield Score(scene, read_clip(frames), psnr(frames, reference), ssim(frames, reference))


def summarise(scores: Sequence[Score]) -> str:
    """A Markdown table of adherence, followed by the distance from the exact run where that was measured."""
    groups = {
        "All": scores,
        "Seen in training": [each for each in scores if not each.scene.held_out],
        "Held out": [each for each in scores if each.scene.held_out],
    }
    lines = ["| Prompts | Colour | Shape | Direction |", "|---|---|---|---|"]
    for name, group in groups.items():
        if group:
            counts = [f"{sum(each.is_right(attribute) for each in group)}/{len(group)}" for attribute in ATTRIBUTES]
            lines.append(f"| {name} | {' | '.join(counts)} |")
    if psnrs := [each.psnr for each in scores if each.psnr is not None]:
        ssims = [each.ssim for each in scores if each.ssim is not None]
        lines += [
            "",
            f"PSNR against the exact run: median {median(psnrs):.1f} dB, worst {min(psnrs):.1f} dB",
            f"SSIM against the exact run: median {median(ssims):.4f}, worst {min(ssims):.4f}",
        ]
    return "\n".join(lines)
