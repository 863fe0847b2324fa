"""From the probe's profile to the few attention settings that deserve a video."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from anyreel.tuning.knobs import Knob, Level, label
from anyreel.tuning.probe import DENSE_STEPS, tile_counts
from anyreel.tuning.race import coarse

Profile = Mapping[str, Any]

TOLERANCES = (0.05, 0.1, 0.2)  # of a head's relative error, for sta
_HOPELESS_ERROR = 0.35
_METHODS_TRIED = 2
_SENSITIVE = 2.0  # A layer stays dense if it errs this many times as much as the median one.


class Estimate(NamedTuple):
    """One attention setting as the probe saw it."""

    level: Level
    time: float  # of attention, as a share of dense
    error: float  # relative, over all layers and heads


def estimates(profile: Profile) -> dict[str, list[Estimate]]:
    """Each method's settings, from mild to bold."""
    lines: dict[str, list[Mapping[str, Any]]] = {}
    for choice in profile["choices"]:
        if "refused" not in choice:
            lines.setdefault(choice["method"], []).append(choice)
    return {
        method: list((_strategies if method == "sta" else _by_layer)(profile, line)) for method, line in lines.items()
    }


def attention_knobs(profile: Profile) -> tuple[list[Knob], list[str]]:
    """The methods that save the most for their error, and why the others are passed over."""
    ranked: list[tuple[float, str, Knob]] = []
    notes = {choice["method"]: choice["refused"] for choice in profile["choices"] if "refused" in choice}
    for method, line in estimates(profile).items():
        kept: list[Estimate] = []
        for each in line:
            if each.error <= _HOPELESS_ERROR and each.level.step_cost < (kept[-1].level.step_cost if kept else 1):
                kept.append(each)
        if kept:
            merit = max(-math.log(each.level.step_cost) / max(each.error, 1e-3) ** 2 for each in kept)
            ranked.append((merit, method, Knob("attention", tuple(each.level for each in kept))))
        elif fast := [each for each in line if each.level.step_cost < 1]:
            notes[method] = f"Where it saves time, attention errs by {min(each.error for each in fast):.0%} or more."
        else:
            notes[method] = "It saves too little of a step."
    ranked.sort(key=lambda entry: -entry[0])
    notes |= {method: "Other methods save more for their error." for _, method, _ in ranked[_METHODS_TRIED:]}
    return [knob for *_, knob in ranked[:_METHODS_TRIED]], [f"attention {name}: {why}" for name, why in notes.items()]


def _estimate(profile: Profile, method: str, options: Mapping[str, Any], time: float, errors: np.ndarray) -> Estimate:
    step_cost = coarse(1 - profile["share"] * (1 - DENSE_STEPS) * (1 - time))
    settings = {"attention": method, "attention_options": {**options, "dense_steps": DENSE_STEPS}}
    return Estimate(Level(settings, step_cost), time, float(np.sqrt(np.square(errors).mean())))


def _by_layer(profile: Profile, line: list[Mapping[str, Any]]) -> Iterator[Estimate]:
    """The same layers stay dense at every level, so that a bolder one is nowhere more exact."""
    errors = np.array([choice["errors"] for choice in line])  # [levels, steps, layers, heads]
    of_layer = np.sqrt(np.square(errors).mean((0, 1, 3)))
    worst = np.argsort(-of_layer, kind="stable")[: len(of_layer) // 4]
    dense = sorted(int(layer) for layer in worst if of_layer[layer] > _SENSITIVE * np.median(of_layer))
    errors[:, :, dense] = 0
    for choice, own in zip(line, errors, strict=True):
        time = choice["time"] + (1 - choice["time"]) * len(dense) / len(of_layer)
        yield _estimate(profile, choice["method"], choice["options"] | {"dense_layers": dense}, time, own)


def _strategies(profile: Profile, line: list[Mapping[str, Any]]) -> Iterator[Estimate]:
    """For each tolerance, each head gets the smallest window within it, or else all the tiles."""
    tile = line[0]["options"]["tile"]
    line = sorted(line, key=lambda choice: math.prod(choice["options"]["window"]))
    windows = np.array([*(choice["options"]["window"] for choice in line), tile_counts(profile["grid"], tile)])
    # Seeing every tile through a table is no faster than dense attention, or than any smaller window.
    times = np.array([choice["time"] for choice in line] + [max(1.0, *(choice["time"] for choice in line))])
    errors = np.array([choice["errors"] for choice in line])  # [windows, steps, layers, heads]
    errors = np.concatenate([errors, np.zeros_like(errors[:1])])
    for tolerance in TOLERANCES:
        chosen = (errors <= tolerance).argmax(0)
        phases = [step / profile["of_steps"] for step in profile["steps"]]
        strategy = {"tolerance": tolerance, "phases": phases, "windows": windows[chosen].tolist()}
        own = np.take_along_axis(errors, chosen[None], 0)
        yield _estimate(profile, "sta", {"tile": tile, "strategy": strategy}, float(times[chosen].mean()), own)


def strategy_entries(strategy: Mapping[str, Any], steps: int) -> dict[str, list[int]]:
    """What `sta` reads from its file. Each of `steps` takes the windows of the nearest step that was probed."""
    entries: dict[str, list[int]] = {}
    for step in range(steps):
        nearest = int(np.abs(np.array(strategy["phases"]) - step / steps).argmin())
        for layer, heads in enumerate(strategy["windows"][nearest]):
            entries |= {f"{step}_{layer}_{head}": window for head, window in enumerate(heads)}
    return entries


def table(profile: Profile) -> list[tuple[str, float, float]]:
    """For the report: each setting with its time and error."""
    return [
        (label(each.level.settings), each.time, each.error) for line in estimates(profile).values() for each in line
    ]
