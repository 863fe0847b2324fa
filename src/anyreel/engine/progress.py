"""Follows one run: its stages and their times, cancellation, warnings and numbers gone wrong."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from anyreel.errors import CancelledError, GenerationError
from anyreel.platforms import Device, trace_memory

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 0.5
_COUNTS_BYTES = ("download", "load")


@dataclass(frozen=True)
class Progress:
    """Where a run is. `done` and `total` count bytes in download and load, steps in denoise, and frames in decode."""

    stage: str  # download, load, encode, denoise or decode
    done: float
    total: int
    elapsed_seconds: float
    remaining_seconds: float | None  # in this stage; None until there is a pace to go by


class Event(Protocol):
    def is_set(self) -> bool: ...


class RunMonitor:
    def __init__(self, device: Device, on_progress: Callable[[Progress], object] | None, cancel: Event | None) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.warnings: list[str] = []
        self._device, self._on_progress, self._cancel = device, on_progress, cancel
        self.stage: str | None = None
        self._stage_started = self._last_update = 0.0
        self._trace = ExitStack()
        self.callback_error: BaseException | None = None

    def __enter__(self) -> None:
        self._stage_started = time.perf_counter()

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is None:
            self._end_stage()
        else:
            self._trace.__exit__(*failure)

    def advance(self, stage: str, done: float, total: int) -> None:
        if self._cancel is not None and self._cancel.is_set():
            raise CancelledError(f"Cancelled during {stage}.")
        entering = stage != self.stage
        if entering:
            self._end_stage()
            self.stage = stage
            self._trace.enter_context(trace_memory(self._device, stage))
        now = time.perf_counter()
        milestone = entering or done == total or (done == int(done) and stage not in _COUNTS_BYTES)
        if self._on_progress is not None and (milestone or now - self._last_update >= _SECONDS_BETWEEN_UPDATES):
            self._last_update = now
            elapsed = self.seconds[stage] + now - self._stage_started
            remaining = elapsed * (total - done) / done if done else None
            try:
                self._on_progress(Progress(stage, done, total, elapsed, remaining))
            except Exception as error:
                self.callback_error = error
                raise

    def _end_stage(self) -> None:
        self._device.synchronize()
        self._trace.close()
        now = time.perf_counter()
        if self.stage is not None:
            self.seconds[self.stage] += now - self._stage_started
        self.stage, self._stage_started = None, now

    def check_finite(self, values: torch.Tensor, what: str) -> None:
        if not values.isfinite().all():
            raise GenerationError(
                f"NaN or infinity in {what}, so the run was stopped. Either the number format overflowed "
                "(try dtype and vae_dtype float32) or the checkpoint's weights are damaged."
            )

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            logger.warning(message)
