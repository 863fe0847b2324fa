"""Adds up what is in memory during each stage, under one placement."""

from dataclasses import dataclass, replace
from typing import Self

from anyreel.families.base import Job
from anyreel.families.footprint import Footprint, ModelSize, Stage
from anyreel.families.loading import where_blocks_wait
from anyreel.media.scratch import IN_MEMORY_BYTES
from anyreel.optimize.placement import Placement

# What a video encoder keeps of each pixel of a frame: its look-ahead and reference frames. Measured with x264.
_ENCODER_BYTES_PER_FRAME_PIXEL, _ENCODER_FRAMES = 5, 60
_READ_BUFFER = 16 << 20


@dataclass(frozen=True)
class Peak:
    """Bytes of tensors and buffers. `pinned` is a part of `host`."""

    device: int = 0
    host: int = 0
    pinned: int = 0

    def __add__(self, other: Self) -> "Peak":
        return Peak(self.device + other.device, self.host + other.host, self.pinned + other.pinned)


def stage_peaks(footprint: Footprint, placement: Placement, job: Job, *, unified: bool) -> dict[str, Peak]:
    """By stage, in order. Models that are kept count in every stage, as they do from the second request on."""
    peaks: dict[str, Peak] = {}
    for stage in footprint.stages(placement):
        peak = Peak(host=footprint.host + (_frames(job) if stage.name == "decode" else 0))
        peak += _at_work(footprint.models[stage.model], stage, placement, job, unified)
        for name, model in footprint.models.items():
            if name != stage.model:
                peak += _idle(model, placement, job, makes_way=_makes_way(footprint, name, stage))
        before = peaks.get(stage.name, Peak())
        if unified:
            peaks[stage.name] = max(before, peak, key=lambda peak: peak.device + peak.host)
        else:
            sizes = zip(vars(before).values(), vars(peak).values(), strict=True)
            peaks[stage.name] = Peak(*map(max, sizes))
    return peaks


def source_of(model: ModelSize, placement: Placement, job: Job) -> str:
    """Where a model's blocks wait while it works: device, shards, host or disk."""
    return (
        where_blocks_wait(replace(job, placement=placement), denoises=model.role != "text") if model.flat else "device"
    )


def is_cached(model: ModelSize, placement: Placement, job: Job) -> bool:
    return model.cached[source_of(model, placement, job) == "disk"]


def _waiting(model: ModelSize, placement: Placement, job: Job) -> Peak:
    """A loaded model between two calls."""
    source = source_of(model, placement, job)
    on_device = {"device": model.blocks, "shards": model.flat // job.layout.size}.get(source, 0)
    on_host = model.flat if source == "host" else 0
    return Peak(model.outside + on_device, on_host, on_host)


def _at_work(model: ModelSize, stage: Stage, placement: Placement, job: Job, unified: bool) -> Peak:
    source, cached = source_of(model, placement, job), is_cached(model, placement, job)
    # While a streamed block computes, the next one lands beside it.
    running = Peak(stage.working + (0 if source == "device" else 2 * model.largest), stage.host)
    if source == "disk":
        running += Peak(0 if cached else model.loading, _READ_BUFFER)
    # Whatever reads every block passes each through one buffer. That is over before the work begins.
    through_host = model.largest if cached or source == "host" else 0
    through_device = model.largest if source in ("device", "shards") and not (unified and through_host) else 0
    loading = Peak(model.loading + through_device, through_host + _READ_BUFFER)
    if unified:
        extra = max(running, loading, key=lambda peak: peak.device + peak.host)
    else:
        extra = Peak(max(running.device, loading.device), max(running.host, loading.host))
    return _waiting(model, placement, job) + extra


def _idle(model: ModelSize, placement: Placement, job: Job, *, makes_way: bool) -> Peak:
    # An expert whose blocks wait in host memory takes little of the device, and is slow to pin again.
    if placement.release or model.role == "passing" or (makes_way and placement.offload != "host"):
        return Peak(model.outside if model.stays else 0)
    return _waiting(model, placement, job)


def _makes_way(footprint: Footprint, name: str, stage: Stage) -> bool:
    denoisers = [other for other, model in footprint.models.items() if model.role == "denoiser"]
    resident = stage.model if stage.model in denoisers else next(iter(denoisers), None)
    return footprint.one_denoiser_at_a_time and name in denoisers and name != resident


def _frames(job: Job) -> int:
    request = job.request
    pixels, frames = (request.width or 0) * (request.height or 0), request.num_frames or 1
    stored = 3 * pixels * frames * request.num_outputs
    encoding = pixels * min(frames, _ENCODER_FRAMES) * _ENCODER_BYTES_PER_FRAME_PIXEL
    return (stored if stored <= IN_MEMORY_BYTES else 0) + encoding
