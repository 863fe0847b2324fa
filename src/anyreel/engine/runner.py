"""Carries out plans on one device, keeping the model loaded between them."""

import logging
import time
from importlib.metadata import version
from typing import Any

import anyreel
from anyreel import kernels, platforms
from anyreel.engine.plan import Plan
from anyreel.engine.progress import RunMonitor
from anyreel.engine.result import Result
from anyreel.errors import GenerationError
from anyreel.families.base import Execution, Family, Sample, Stages

logger = logging.getLogger(__name__)

REPORT_VERSION = 1
_BLACK = 2  # The brightest level that rounding can leave in a black picture.


class Runner:
    def __init__(self, family: Family, execution: Execution) -> None:
        self._family, self._execution = family, execution
        self._stages: Stages | None = None

    def run(self, plan: Plan, monitor: RunMonitor) -> Result:
        device, started = self._execution.device, time.perf_counter()
        for warning in plan.warnings:
            monitor.warn(warning)
        if plan.sources["seed"] == "random":
            logger.info("Seed: %d", plan.request.seed)
        with device.activated(), monitor, platforms.limit_threads() as threads, kernels.recording() as usage:
            device.reset_peak_memory()
            try:
                stages = self._load(monitor)
                # With TF32 on, float32 would not be exact.
                with device.inference_mode(), platforms.tf32(False):
                    sample = stages(plan.request, monitor)
            except Exception as error:
                if not platforms.is_out_of_memory(error):
                    raise
                raise GenerationError(
                    f"{device.name} ran out of memory during {monitor.stage}. Ask for a smaller size or fewer frames."
                ) from error
        _refuse_black(sample)

        report: dict[str, Any] = {"version": REPORT_VERSION} | plan.to_dict()
        report["attention"]["ran"] = usage.summary()
        report |= {
            "outcomes": sample.outcomes,
            "warnings": monitor.warnings,
            "seconds": {**monitor.seconds, "total": time.perf_counter() - started},
            "peak_memory_bytes": device.memory().peak,
            "hardware": device.describe() | {"threads": threads},
            "versions": {"anyreel": anyreel.__version__} | {name: version(name) for name in ("torch", "diffusers")},
        }
        # A tensor made in inference mode refuses in-place changes and autograd; its copy does not.
        return Result(sample.frames, None if sample.latents is None else sample.latents.clone(), report)

    def close(self) -> None:
        if self._stages is not None:
            self._stages = None
            self._execution.device.release_memory(collect_garbage=True)

    def _load(self, monitor: RunMonitor) -> Stages:
        if self._stages is None:
            checkpoint = self._family.checkpoint
            downloading = checkpoint.download_bytes > 0
            checkpoint.fetch((lambda done, total: monitor.advance("download", done, total)) if downloading else None)
            self._stages = self._family.load(self._execution, monitor)
        return self._stages


def _refuse_black(sample: Sample) -> None:
    for index, frames in enumerate(sample.frames):
        if all(frame.max() <= _BLACK for frame in frames):
            raise GenerationError(
                f"Output {index} came out entirely black, so nothing was saved. Either the decoder's number format "
                "overflowed (try vae_dtype float32) or the checkpoint's weights are damaged."
            )
