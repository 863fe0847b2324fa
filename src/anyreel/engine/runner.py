"""Carries out plans on one device, keeping the model loaded between them."""

import hashlib
import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from torch import Tensor

from anyreel import kernels, platforms
from anyreel.engine.memory.budget import holding_to
from anyreel.engine.memory.slowdowns import slower_attention, slower_linears
from anyreel.engine.memory.speed import WORTH_MEASURING
from anyreel.engine.plan import Plan
from anyreel.errors import GenerationError
from anyreel.kernels import rowwise, self_check
from anyreel.kernels.linear.choice import MEASURED
from anyreel.kernels.timing import Ledger
from anyreel.media import scratch_file
from anyreel.models.base import Model
from anyreel.optimize.rows import chunked_activations
from anyreel.package import __version__
from anyreel.parallel import ProcessGroup, parallel_context
from anyreel.platforms import Device
from anyreel.runtime.events import Events
from anyreel.runtime.monitor import Monitor
from anyreel.runtime.pipeline import Made, Runtime
from anyreel.runtime.residency import Placement
from anyreel.runtime.state import Saver, map_tensors

REPORT_VERSION = 1


@dataclass(frozen=True)
class RunOutput:
    latents: Tensor | None
    report: dict[str, Any]
    vae_latents: Tensor | None = None


class RankOutOfMemory(GenerationError):
    """The other ranks may be waiting for this one inside a collective, so only their supervisor can try again."""

    smaller: Placement
    warning: str


class Runner:
    def __init__(self, model: Model, device: Device, group: ProcessGroup | None = None) -> None:
        self._model, self._device, self._group = model, device, group or ProcessGroup()
        self._runtime: Runtime | None = None

    def run(self, plan: Plan, events: Events, saved: bytes | None = None) -> RunOutput:
        """`saved` is what an earlier attempt at this plan last gave to `events.save_state`."""
        device, started = self._device, time.perf_counter()
        monitor = Monitor(device, self._group, events, plan.spec.progress_seconds)
        saver = Saver(device.torch_device, self._group, saved, events.save_state)
        ledger = Ledger(monitor.warn, self._group.store)
        for warning in plan.warnings:
            monitor.warn(warning)
        with device.activated(), monitor, ledger.in_force(), platforms.limit_threads() as threads:
            if saved is not None:
                ledger.restore(saver.latest()["timings"], attempt=hashlib.sha256(saved).hexdigest())
            self._try_out(plan, monitor)
            with (
                kernels.recording() as usage,
                rowwise.recording(device.torch_device) as steps,
                parallel_context(self._group, plan.spec.layout) as sent,
            ):
                device.reset_peak_memory()
                made, placement = self._run_within_memory(plan, monitor, saver)

        ran = replace(plan, spec=replace(plan.spec, placement=placement))
        report: dict[str, Any] = {"version": REPORT_VERSION} | ran.to_dict()
        report["attention"]["ran"] = usage.summary()
        report["parallel"]["sent_bytes"] = sent
        report |= {
            "rowwise": steps,
            "outcomes": made.outcomes,
            "timings": ledger.describe(),
            "warnings": monitor.warnings + self_check.FAULTS,
            "seconds": {**monitor.seconds, "total": time.perf_counter() - started},
            "peak_memory_bytes": device.memory().peak,
            "hardware": device.describe() | {"threads": threads},
            "versions": {"anyreel": __version__} | {name: version(name) for name in ("torch", "diffusers")},
        }
        # A tensor made in inference mode refuses in-place changes and autograd; its copy does not.
        latents, vae_latents = map_tensors(Tensor.clone, (made.latents, made.vae_latents))
        return RunOutput(latents, report, vae_latents)

    def _try_out(self, plan: Plan, monitor: Monitor) -> None:
        """What only the device can tell of the kernels, before any weight is read."""
        model, config, device = self._model.for_request(plan.request), plan.config, self._device
        options, measure = config.speed.attention, plan.memory.operations >= WORTH_MEASURING
        with platforms.tf32(False):
            # The device is at its emptiest now. A ring's shapes show only when it runs.
            if options.names_kernels or (plan.attention and plan.spec.layout.ring == 1):
                kernels.select_kernel(plan.self_attention._replace(device=str(device.torch_device)), options.kernel)
            for warning in (
                # Layers that time their own kernels tell of this themselves, for their real shapes.
                *slower_linears(model, config, device, measure=measure and config.linears.kernel != MEASURED),
                *slower_attention(model, config, device, plan.request, measure=measure),
            ):
                monitor.warn(warning)

    def _run_within_memory(self, plan: Plan, monitor: Monitor, saver: Saver) -> tuple[Made, Placement]:
        """When memory runs out, go on from the last saved state with the next placement that needs less there."""
        device, spec = self._device, plan.spec
        while True:
            try:
                with holding_to(device, plan.settings.memory_limit) as monitor.check_memory:
                    runtime = self._load(plan, monitor)
                    with device.inference_mode(), chunked_activations(spec.placement.chunked):
                        return runtime.run(spec, monitor, saver), spec.placement
            except Exception as error:
                if not platforms.is_out_of_memory(error) or error is monitor.callback_error:
                    raise
                stage = monitor.stage or "load"
                cause = f"{device.name} ran out of memory during {stage}."
                if (smaller := plan.memory.smaller(spec.placement, stage)) is None:
                    raise GenerationError(
                        f"{cause} Free some, set a lower memory_limit, or ask for a smaller size or fewer frames."
                    ) from error
                described = ", ".join(f"{name} {value}" for name, value in smaller.describe().items())
                warning = f"{cause} Trying again with {described}."
                if self._group.size > 1:
                    shortage = RankOutOfMemory(
                        f"{cause} Ranks that a launcher started cannot try again with less. Launch them again with a "
                        "lower memory_limit and resume, or let anyreel start the workers."
                    )
                    shortage.smaller, shortage.warning = smaller, warning
                    raise shortage from error
            # Outside the handler, whose traceback keeps the tensors of the failed attempt alive.
            runtime = None  # type: ignore[assignment]
            self.close()
            spec = replace(spec, placement=smaller)
            monitor.warn(warning)

    def close(self) -> None:
        if self._runtime is not None:
            self._runtime = None
            self._device.release_memory(collect_garbage=True)

    def _load(self, plan: Plan, monitor: Monitor) -> Runtime:
        def downloaded(done: int, total: int) -> None:
            monitor.advance("download", done, total, sync=False)

        # So that a lack of room for the decoder's temporary file shows before the work, and not after it.
        scratch_file(plan.memory.facts["scratch_bytes"], "The decoder's strips").close()
        if plan.spec.adapters.download_bytes:
            plan.spec.adapters.fetch(downloaded)
        checkpoint = self._model.checkpoint.to_fetch(plan.spec.unused)
        if self._runtime is None or (checkpoint.is_modular and checkpoint.download_bytes):
            checkpoint.fetch(downloaded if checkpoint.download_bytes else None)
        if self._runtime is None:
            if (tiny := plan.config.tiny_decoder) and tiny.file.download_bytes:
                tiny.file.fetch(downloaded)
            self._runtime = Runtime(self._model, plan.config, self._device, self._group)
        return self._runtime
