"""Decides whether a run may go on from the state that an earlier one saved."""

import hashlib
import json
import logging
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from PIL import Image

import anyreel
from anyreel.engine.journal import Journal, Record
from anyreel.engine.plan import Plan, plain
from anyreel.errors import ResumeError
from anyreel.optimize.placement import Placement

logger = logging.getLogger(__name__)

# Told apart by their contents, since a path says nothing of what is there now.
_BY_CONTENT = ("weights", "lora", "image")


def take_up(journal: Journal, plan: Plan, resume: bool) -> tuple[Plan, bytes | None]:
    """The plan to run, with the earlier run's seed if none was given, and the state to start from."""
    try:
        earlier, state = journal.read() or (None, None)
    except ResumeError as error:
        if resume:
            raise
        logger.warning("The state of an earlier run cannot be read, and will be replaced. %s", error)
        earlier = state = None
    if earlier is None:
        journal.begin(_record(plan), None, None)
        return plan, None
    if not resume:
        logger.warning(
            "%s This run starts again; to go on instead, stop it and pass --resume (resume=True in Python).",
            earlier.summary(journal.output),
        )
        journal.begin(_record(plan), None, earlier)
        return plan, None

    if plan.sources["seed"] == "random":
        request = plan.request.model_copy(update={"seed": earlier.identity["seed"]})
        plan = replace(plan, job=replace(plan.job, request=request))
    if state is not None:
        plan = _cut_as_before(plan, earlier.rounding)
    record = _record(plan)
    _refuse_another_run(earlier.identity, record.identity, journal)
    logger.info("%s Going on from there.", earlier.summary(journal.output))
    changed = [name for name, value in record.rounding.items() if earlier.rounding.get(name, value) != value]
    if changed and state is not None:
        note = f"This run differs from the interrupted one in its {' and '.join(changed)}, which may change rounding."
        plan = replace(plan, warnings=(*plan.warnings, note))
    journal.begin(replace(record, seconds=earlier.seconds, reached=earlier.reached), state, None)
    return plan, state


def _cut_as_before(plan: Plan, rounding: dict[str, Any]) -> Plan:
    """Free memory differs from one start to the next, and the way in which work is cut up decides its last bits."""
    choices = plan.memory.choices
    for index, choice in enumerate(choices):
        if choice.placement.decoding.exact and _cuts(choice.placement).items() <= rounding.items():
            memory = replace(plan.memory, choices=choices[index:])
            return replace(plan, job=replace(plan.job, placement=choice.placement), memory=memory)
    return plan


def _cuts(placement: Placement) -> dict[str, Any]:
    return {"chunking of activations": placement.chunked, "decoding": placement.decoding.describe()}


def _refuse_another_run(then: dict[str, Any], now: dict[str, Any], journal: Journal) -> None:
    # A setting that the earlier version did not have cannot have differed.
    differences = [
        f"its {name} differed" if name in _BY_CONTENT else f"its {name} was {then[name]!r}, not {value!r}"
        for name, value in now.items()
        if then.get(name, value) != value
    ]
    if differences:
        raise ResumeError(
            f"Cannot resume the earlier run for {journal.output.name}: {'; '.join(differences)}. "
            "Use the same as it did, or leave --resume out to start again."
        )


def _record(plan: Plan) -> Record:
    described, speedups = plan.to_dict(), plan.execution.speedups
    identity = {name: _comparable(value) for name, value in plan.request if name != "fps"} | {
        "weights": plan.weights,
        "lora": plan.job.adapters.fingerprint,
        "kind of device": plan.execution.device.platform.name,  # The state's tensors lie on one.
        "dtype": described["execution"]["dtype"],
        "attention": {key: described["attention"][key] for key in ("method", "options", "precision")},
        "quantize": speedups.quantize,
        "step_cache": speedups.step_cache,
        "parallel": plan.job.layout.describe() | {"shard": None},
    }
    rounding = {
        "device": plan.execution.device.name,
        "attention kernel": described["attention"].get("planned"),
        "compile": speedups.compile,
        **_cuts(plan.job.placement),
        # The image is encoded again.
        "vae_dtype": None if plan.request.image is None else described["execution"]["vae_dtype"],
        "versions": [anyreel.__version__, version("torch"), version("diffusers")],
    }
    return Record(*json.loads(json.dumps([identity, rounding, described])))


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().float().numpy()
    if isinstance(value, Image.Image | np.ndarray):
        pixels = np.ascontiguousarray(value)
        return f"{pixels.shape} {hashlib.sha256(pixels.data).hexdigest()[:16]}"
    return plain(value)
