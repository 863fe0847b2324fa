"""What the search can turn: settings in order from mild to bold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Settings = Mapping[str, Any]

STEPS, CACHE = "num_inference_steps", "step_cache"
# Mildest first.
FORMATS = {"quantize": ("int8", "fp8", "int4", "nvfp4"), "attention_precision": ("int8", "fp8", "fp4")}

_THRESHOLDS = (0.01, 0.02, 0.03, 0.045, 0.06, 0.08, 0.1, 0.14, 0.2, 0.3, 0.5)
_STEPS_KEPT = 0.86  # by each level, of the one before


class Level(NamedTuple):
    settings: Settings
    step_cost: float = 1.0  # the time of one computed step, as a share of the exact run's


@dataclass(frozen=True, eq=False)
class Knob:
    setting: str  # Knobs with the same setting are rivals, of which one at most is used.
    levels: tuple[Level, ...]


def cache_knob() -> Knob:
    return Knob(CACHE, tuple(Level({CACHE: threshold}) for threshold in _THRESHOLDS))


def steps_knob(steps: int) -> Knob:
    counts = []
    while steps > 1:
        steps = min(steps - 1, round(steps * _STEPS_KEPT))
        counts.append(steps)
    return Knob(STEPS, tuple(Level({STEPS: count}) for count in counts))


def label(settings: Settings) -> str:
    """In words, such as "12 steps, quantize int8"."""
    parts = []
    for name, value in settings.items():
        if name == STEPS:
            parts.append(f"{value} steps" if value > 1 else "1 step")
        elif name == "attention":
            options = settings["attention_options"]
            amounts = [f"{key} {options[key]:g}" for key in ("sparsity", "mass", "threshold") if key in options]
            amounts += [f"head error {options['strategy']['tolerance']:g}"] if "strategy" in options else []
            parts.append(f"attention {value} ({', '.join(amounts)})")
        elif name != "attention_options":
            parts.append(f"{name} {value}")
    return ", ".join(parts) or "exact"
