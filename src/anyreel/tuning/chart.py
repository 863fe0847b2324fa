"""The report's plot of quality against speed, as SVG."""

import math
from collections.abc import Sequence
from html import escape

from anyreel.tuning.knobs import STEPS, label
from anyreel.tuning.search import Search, Trial

_WIDTH, _HEIGHT = 720, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 24, 16, 48
_SPEED_TICKS = (1, 1.25, 1.5, 2, 3, 4, 6, 10, 20, 50, 100, 1000)


def render_chart(search: Search, bound: float) -> str:
    """Speed is the inverse of the work, on a logarithmic axis."""
    trials = list(search.trials.values())
    fastest = max([1.5, *(1.1 / trial.cost for trial in trials)])
    psnrs = [bound, *(trial.psnr for trial in trials)]
    low, high = 5 * math.floor((min(psnrs) - 1) / 5), 5 * math.ceil((max(psnrs) + 1) / 5)

    def x(speed: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * math.log(speed) / math.log(fastest), 1)

    def y(psnr: float) -> float:
        return round(_TOP + (_HEIGHT - _TOP - _BOTTOM) * (high - psnr) / (high - low), 1)

    def level(psnr: float, kind: str) -> str:
        return f'<path class="{kind}" d="M{_LEFT} {y(psnr)}H{_WIDTH - _RIGHT}"/>'

    def line(points: Sequence[Trial], kind: str) -> str:
        places = " ".join(f"{x(1 / trial.cost)},{y(trial.psnr)}" for trial in points)
        return f'<polyline class="{kind}" points="{places}"/>'

    parts = []
    for psnr in range(low, high + 1, 5):
        parts += [level(psnr, "grid"), f'<text x="{_LEFT - 8}" y="{y(psnr) + 4}" text-anchor="end">{psnr}</text>']
    for speed in (speed for speed in _SPEED_TICKS if speed <= fastest):
        parts.append(f'<path class="grid" d="M{x(speed)} {_TOP}V{y(low)}"/>')
        parts.append(f'<text x="{x(speed)}" y="{y(low) + 18}" text-anchor="middle">{speed:g}×</text>')
    parts += [
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}" text-anchor="middle">Speed of denoising, from the work done</text>',
        f'<text transform="translate(14 {y((low + high) / 2)}) rotate(-90)" text-anchor="middle">PSNR, dB</text>',
        level(bound, "bound"),
        f'<text x="{_LEFT + 6}" y="{y(bound) - 6}">bound</text>',
        line(sorted(filter(_is_fewer_steps, trials), key=lambda trial: trial.cost), "steps"),
    ]
    for trial in trials:
        place = f'cx="{x(1 / trial.cost)}" cy="{y(trial.psnr)}"'
        if search.winner and trial.settings == search.winner.settings:
            parts.append(f'<circle class="winner" {place} r="10"/>')
        kind, title = "steps" if _is_fewer_steps(trial) else "other", f"{label(trial.settings)}: {trial.psnr:.1f} dB"
        parts.append(f'<circle class="{kind}" {place} r="5"><title>{escape(title)}</title></circle>')
    opening = (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="PSNR against speed for each setting tried">'
    )
    return "\n".join([opening, *parts, "</svg>"])


def _is_fewer_steps(trial: Trial) -> bool:
    return set(trial.settings) == {STEPS}
