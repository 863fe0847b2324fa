import math

import numpy as np
import pytest

from quality.metrics import psnr, ssim
from quality.prompts import COLOURS, DIRECTIONS, PROMPT_SET
from quality.score import score, summarise
from tests.quality.test_reader import draw, line


def render(prompt, seed):
    _, colour, shape, _, direction = prompt.split()
    return draw(COLOURS[colour], shape, line(DIRECTIONS[direction]), radius=20 + seed)


def test_identical_clips():
    clip = render("a red circle moving left", 0)
    assert psnr(clip, clip) == math.inf
    assert ssim(clip, clip) == pytest.approx(1)


def test_metrics_match_their_formulas_on_flat_clips():
    dark, light = (np.full((2, 16, 16, 3), level, np.uint8) for level in (50, 100))
    assert psnr(dark, light) == psnr(light, dark) == pytest.approx(20 * math.log10(255 / 50))
    assert ssim(dark, light) == pytest.approx((2 * 50 * 100 + 2.55**2) / (50**2 + 100**2 + 2.55**2))


@pytest.mark.parametrize("metric", [psnr, ssim])
def test_one_bad_frame_counts(metric):
    exact = render("a red circle moving left", 0)
    damaged = exact.copy()
    damaged[-1] = exact[0]
    assert metric(damaged, exact) < metric(exact, exact)


@pytest.mark.parametrize("metric", [psnr, ssim])
def test_metrics_refuse_clips_that_do_not_match(metric):
    clip = render("a red circle moving left", 0)
    for other in (clip[:1], clip / 255):
        with pytest.raises(ValueError, match="two uint8 clips of one shape"):
            metric(other, clip)


def test_a_faithful_renderer_gets_full_marks():
    assert summarise(list(score(render, scenes=PROMPT_SET[:4]))).splitlines()[2:] == [
        "| All | 4/4 | 4/4 | 4/4 |",
        "| Seen in training | 3/3 | 3/3 | 3/3 |",
        "| Held out | 1/1 | 1/1 | 1/1 |",
    ]


def test_both_runs_get_the_same_seed():
    assert [each.psnr for each in score(render, render, PROMPT_SET[:2], seed=3)] == [math.inf] * 2


def test_a_clip_played_backwards_loses_its_direction_and_its_likeness():
    scores = list(score(lambda prompt, seed: render(prompt, seed)[::-1], render, PROMPT_SET[:2]))
    assert all(each.psnr < 25 and each.ssim < 0.95 for each in scores)
    summary = summarise(scores)
    assert "| All | 2/2 | 2/2 | 0/2 |" in summary
    assert f"worst {min(each.psnr for each in scores):.1f} dB" in summary
