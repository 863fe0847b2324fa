"""A scheduler for one request, which shares no state with the last, and where in its loop it stands."""

from typing import Any


def fresh_scheduler(stored: Any, shift_option: str | None, flow_shift: float | None) -> Any:
    # That key would reset the values that a pipeline's constructor corrected, such as Stable Diffusion's offset.
    config = {name: value for name, value in stored.config.items() if name != "_use_default_values"}
    return type(stored).from_config(config | ({shift_option: flow_shift} if shift_option else {}))


def place_in_loop(scheduler: Any, timestep: Any) -> tuple[int, int] | None:
    """The step that a pass at `timestep` belongs to, from 0, and how many there are. None outside a sampling loop."""
    if getattr(scheduler, "num_inference_steps", None) is None:
        return None
    # Image-to-image begins part of the way through the schedule.
    first, timesteps = getattr(scheduler, "begin_index", None) or 0, scheduler.timesteps
    if hasattr(scheduler, "step_index"):
        index = first if scheduler.step_index is None else scheduler.step_index
    else:
        index = int((timesteps - timestep.max().item()).abs().argmin())
    return (index - first, len(timesteps) - first) if index < len(timesteps) else None
