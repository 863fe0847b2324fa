"""A scheduler for one request, which shares no state with the last, and where in its loop it stands."""

from dataclasses import dataclass
from typing import Any, NamedTuple

# More passes than this in one step mean that the scheduler we watch is not the one that steps.
_MOST_BRANCHES = 4


def fresh_scheduler(stored: Any, shift_option: str | None, flow_shift: float | None) -> Any:
    # That key would reset the values that a pipeline's constructor corrected, such as Stable Diffusion's offset.
    config = {name: value for name, value in stored.config.items() if name != "_use_default_values"}
    return type(stored).from_config(config | ({shift_option: flow_shift} if shift_option else {}))


class Place(NamedTuple):
    step: int
    steps: int
    branch: int


@dataclass
class Loop:
    """One sampling loop, as a denoiser sees it. Guidance branches are told apart by their order in a step."""

    timesteps: Any
    step: int = -1
    branch: int = 0
    first: int = 0  # where in the schedule it began

    def follows(self, scheduler: Any) -> bool:
        """`set_timesteps` makes a new tensor, so this also notices a new request after an interrupted one."""
        return self.timesteps is scheduler.timesteps

    def enter(self, scheduler: Any, timestep: Any) -> Place | None:
        """Call once for each pass. None if it is no part of the scheduler's loop."""
        if getattr(scheduler, "num_inference_steps", None) is None:
            return None
        timesteps, begin = scheduler.timesteps, getattr(scheduler, "begin_index", None)
        # Image-to-image begins part of the way through the schedule, and not every pipeline tells its scheduler.
        self.first = self.first if begin is None else begin
        if not hasattr(scheduler, "step_index"):
            index = int((timesteps - timestep.max().item()).abs().argmin())
        elif (index := scheduler.step_index) is None:
            if begin is None and len(found := (timesteps == timestep.max().item()).nonzero()):
                self.first = int(found[0])
            index = self.first
        step = index - self.first
        self.step, self.branch = step, self.branch + 1 if step == self.step else 0
        is_running = index < len(timesteps) and self.branch < _MOST_BRANCHES
        return Place(step, len(timesteps) - self.first, self.branch) if is_running else None
