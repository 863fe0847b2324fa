"""The wrapper of each scheduler's `step`: progress, cancelling, the finite check, previews, saving and resuming.

A pipeline's loop cannot start in the middle, so resuming replays it. For a step that is done, the denoiser returns
NaN at once and each scheduler returns what it last did. Anything that the pipeline carries from one step's prediction
to the next, outside its schedulers, is then NaN too, so a replay cannot go wrong unseen.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from anyreel.errors import ResumeError
from anyreel.optimize.compiling import repeated_blocks
from anyreel.optimize.hooks import wrapped_in_class
from anyreel.optimize.linears import describe_linears
from anyreel.parallel.points import Arguments
from anyreel.runtime.components import Components
from anyreel.runtime.known import Holding
from anyreel.runtime.monitor import Monitor, check_finite
from anyreel.runtime.state import Saver, is_plain, map_tensors, new_call

_NOT_HISTORY = ("timesteps", "_steps_taken")  # `LoopState` follows the loop by these.


class Sampling:
    """The denoising of one request, over all the calls of its pipeline. It is the denoisers' `Driver`."""

    def __init__(
        self,
        components: Components,
        monitor: Monitor,
        saver: Saver,
        state: dict[str, Any],
        calls: int,
        preview: Callable[[Tensor], np.ndarray] | None,
    ) -> None:
        self.state = state
        self.holding: Holding | None = None
        self.last_stepped: Tensor | None = None
        self.warn = monitor.warn
        self.has_callbacks = any(map(callable, components.spec.request.pipeline_options.values()))
        self._components, self._loop, self._monitor, self._saver = components, components.loop, monitor, saver
        self._calls, self._previewer = calls, preview
        self._planned = components.model.loops(components.spec.request)
        self._carried: dict[Any, Any] | None = state.pop("loop")  # until the first pass that is not replayed
        self._steps_before = 0  # in this request's earlier loops
        self._call = self._steps_in_call = self._blocks_done = self._blocks_per_step = 0
        self._record = new_call()
        self._saved: list[dict[str, Any]] = []  # this call's loops, as far as an earlier run took them
        self._generators: list[torch.Generator] = []
        self._on_first_pass: Callable[[], None] | None = None
        self._stepped: list[tuple[Any, Any]] = []  # the schedulers that have taken this step, and their results
        self._noise: list[Tensor] = []
        self._preview: np.ndarray | None = None
        self._replaying = self._just_replayed = self._reported = self._is_stateful = False
        self._described: set[str] = set()
        self._timesteps: Tensor | None = None
        self._on_host: dict[int, Tensor] = {}  # a copy of each of them, by its address on the device

    @contextmanager
    def call(
        self, index: int, pipeline: Any, generators: list[torch.Generator], on_first_pass: Callable[[], None]
    ) -> Iterator[dict[str, Any]]:
        """Around one call of the pipeline. Yields its part of the state."""
        self.state["calls"] += [new_call() for _ in range(index + 1 - len(self.state["calls"]))]
        self._call, self._record, self._steps_in_call = index, self.state["calls"][index], 0
        self._saved = list(self._record["loops"])
        # Some pipelines draw part of their randomness from the global generator.
        self._generators, self._on_first_pass = [*generators, torch.default_generator], on_first_pass
        with ExitStack() as wrappers:
            for name in vars(pipeline).copy():  # A modular pipeline may make one that is not stored.
                if "scheduler" in name and hasattr(scheduler := getattr(pipeline, name, None), "step"):
                    wrappers.enter_context(wrapped_in_class(scheduler, "step", self._step))
            for name, hook in self._components.denoisers.items():
                hook.driver = self
                hook.check_blocks()
                wrappers.callback(setattr, hook, "driver", None)
                for block in repeated_blocks(self._components.parts[name]):
                    wrappers.enter_context(block.register_forward_pre_hook(self._before_block))
            yield self._record
            self.end_step()
        self._loop.forget()

    def skip_call(self, record: dict[str, Any]) -> None:
        """For one that an earlier run took as far as its decoding."""
        self._steps_before += sum(loop["steps"] for loop in record["loops"])

    def run_pass(self, name: str, call: Arguments, enter: Callable[[], None], compute: Callable[[], Any]) -> Any:
        self.end_step()
        enter()
        if (begin := self._on_first_pass) is not None:
            self._on_first_pass = None
            begin()
        loop, saved = self._loop, self._saved
        self._replaying = loop.running and loop.loop < len(saved) and loop.step < saved[loop.loop]["steps"]
        latents = next(value for value in tree_leaves(call) if isinstance(value, Tensor))
        kind = name, *latents.shape  # Stages differ in size, and some pipelines drop guidance part of the way.
        if self._replaying:
            return map_tensors(lambda x: _poison(x, latents.device), self.state["shapes"].get(kind, (latents,)))
        if loop.running and self._carried is not None:
            if self._just_replayed and loop.step and self._carried.get("denoiser", name) == name:
                loop.state.update(self._carried)
            self._carried = None
        self._components.use(name)
        if loop.running and not self._reported:
            self._reported = True
            self._advance(0, sync=True)
        elif loop.running and self._monitor.stage != "denoise":
            self._advance(0, sync=False)
        # An object that the denoiser fills, such as a key-value cache, would stay empty in a replay.
        refilled = self._components.denoisers[name].model.caches
        self._is_stateful = self._is_stateful or not is_plain([x for key, x in call.items() if key not in refilled])
        output = self.holding.predicted(loop.step, loop.branch, compute) if self.holding and loop.running else compute()
        if kind not in self.state["shapes"]:
            self.state["shapes"][kind] = map_tensors(
                lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), output
            )
        if name not in self._described:
            self._described.add(name)
            self.state["linears"][name] = describe_linears(self._components.parts[name])
        return output

    def _step(self, step: Any, /, *args: Any, **kwargs: Any) -> Any:
        loop, index = self._loop, len(self._stepped)
        if not loop.running:  # as in a loop that is longer than its schedule
            check_finite(_latents(result := step(*args, **kwargs)), "the latents")
            self._monitor.check_cancelled("denoise", sync=True)
            return result
        holding = self.holding if index == 0 else None  # The pictures' scheduler steps first.
        if holding and loop.step == 0:
            holding.begin(step, args, kwargs, loop.steps)
        if self._replaying:
            result = self._replayed(step.__self__, self._saved[loop.loop], index)
        elif holding and loop.step < holding.skipped:
            result = holding.skip(loop.step, step, args, kwargs)
            loop.forget()  # The step cache must not reach back to the pass at full noise.
        else:
            result = self._without_waiting(step, args, kwargs)
            if holding:
                holding.hold(loop.step, _latents(result))
            if index == 0 and self._previewer is not None and self._monitor.is_due:
                self._preview = self._previewer(_clean_latents(step.__self__, result, *args, **kwargs))
        # The pipeline may go on to change the result in place.
        self._stepped.append((step.__self__, map_tensors(Tensor.clone, result)))
        self._noise = [generator.get_state() for generator in self._generators]
        if index == 0:
            self._record["latents"] = self.last_stepped = _latents(self._stepped[0][1])
        return result

    def _without_waiting(self, step: Any, args: Any, kwargs: Any) -> Any:
        scheduler, device = step.__self__, self._components.device
        if device.torch_device.type == "cpu" or device.platform.package:  # A plug-in's tensors may have no address.
            return step(*args, **kwargs)
        timesteps = getattr(scheduler, "timesteps", None)
        # DDIM and its like look each timestep up in a table on the host.
        if hasattr(scheduler, "final_alpha_cumprod") and isinstance(timesteps, Tensor):
            if timesteps is not self._timesteps:
                self._timesteps = timesteps
                self._on_host = dict(zip(map(Tensor.data_ptr, timesteps), timesteps.cpu(), strict=True))
            args, kwargs = map_tensors(lambda x: x if x.ndim else self._on_host.get(x.data_ptr(), x), (args, kwargs))
        with _QueuedScalars():
            return step(*args, **kwargs)

    def _replayed(self, scheduler: Any, saved: dict[str, Any], index: int) -> Any:
        for generator, state in zip(self._generators, saved["noise"], strict=False):
            generator.set_state(state)
        if self._loop.step == saved["steps"] - 1 and saved["histories"]:
            vars(scheduler).update(saved["histories"][index])
        return map_tensors(Tensor.clone, saved["results"][index])

    def _check(self, latents: Tensor) -> None:
        if self._just_replayed and latents.isnan().any():
            raise ResumeError(
                "The first step after resuming gave NaN: this pipeline keeps something from step to step that cannot "
                "be saved, or the run was about to overflow. Leave --resume out to start again."
            )
        check_finite(latents, f"the latents after step {self._steps_before + 1} of {self._total_steps}")

    def end_step(self) -> None:
        """Check, save and report the last step. Only the pipeline's next call shows that all schedulers took it."""
        if not self._stepped:
            return
        loop, (stepped, self._stepped) = self._loop, (self._stepped, [])
        if not self._replaying:  # All schedulers' at once, since each check waits for the device.
            self._check(torch.cat([_latents(result).flatten() for _, result in stepped]))
        self._just_replayed, done = self._replaying, loop.step + 1
        if not any(scheduler is loop.pipeline.scheduler for scheduler, _ in stepped):
            # Copies step in its place, such as one for each frame. Which of them do can change from step to step.
            loop.pipeline.scheduler._steps_taken, self._is_stateful = done, True
        if not self._replaying:
            if loop.state.get("step_cache", {}).get("skipping"):
                self._record["skipped"].append(self._steps_in_call)
            histories = [_history(scheduler) for scheduler, _ in stepped] if done < loop.steps else []
            saved = {"steps": done, "results": [result for _, result in stepped], "histories": histories}
            loops = self._record["loops"]
            loops += [{"steps": 0} for _ in range(loop.loop + 1 - len(loops))]
            loops[loop.loop] = saved | {"noise": self._noise}
            output = f" of output {self._call + 1}" if self._calls > 1 else ""
            if not self.holding or done >= self.holding.skipped:
                self.save(f"step {done} of {loop.steps}{output}")  # before progress, which may raise CancelledError
            self._blocks_per_step, self._blocks_done = self._blocks_done or self._blocks_per_step, 0
            self._advance(1, sync=True)
        self._steps_before, self._steps_in_call = self._steps_before + 1, self._steps_in_call + 1

    def save(self, reached: str, *, now: bool = False) -> None:
        def snapshot() -> dict[str, Any]:
            # While earlier outputs are replayed, what the interrupted loop carried is still to be taken up.
            return self.state | {"loop": {} if now else self._carried or self._loop.state}

        is_saved = not self._is_stateful and self._saver.offer(snapshot, reached, now=now)
        if not is_saved and self._components.spec.has_output:
            self.warn("This run keeps state other than tensors and numbers, so it cannot be resumed between steps.")

    def _before_block(self, *_: object) -> None:
        """One step can take minutes on a CPU, so it can be followed, and cancelled, from block to block."""
        if not torch.compiler.is_compiling() and self._loop.running and not self._replaying:
            self._blocks_done += 1
            # In the first step, the number of passes is still a guess.
            expected = self._blocks_per_step or 2 * max(hook.layers for hook in self._components.denoisers.values())
            if self._blocks_done > 1:
                self._advance(min((self._blocks_done - 1) / max(expected, self._blocks_done), 0.999), sync=False)

    def _advance(self, share: float, *, sync: bool) -> None:
        """`share` is of the step in progress."""
        preview, self._preview = self._preview, None
        self._monitor.advance("denoise", self._steps_before + share, self._total_steps, preview, sync=sync)

    @property
    def _total_steps(self) -> int:
        """Of all stages and outputs, as the user sees them counted."""
        left = self._loop.steps - self._loop.step + sum(steps for steps, _ in self._planned[self._loop.loop + 1 :])
        return self._steps_before + left + (self._calls - self._call - 1) * (self._steps_in_call + left)


class _QueuedScalars(TorchFunctionMode):
    """Gives a scheduler's arithmetic on single numbers the same results, without the host waiting for the device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and len(args) == 2 and not kwargs:
            number, place = args
            if number.ndim == 0 and number.is_cpu and isinstance(place, torch.device):
                return torch.full((), number.item(), dtype=number.dtype, device=place)
        if func is torch.linalg.solve:  # It would read whether the matrix is singular, which the finite check shows.
            return torch.linalg.solve_ex(*args, **(kwargs or {})).result
        return func(*args, **(kwargs or {}))


def _latents(result: Any) -> Tensor:
    latents: Tensor = result if isinstance(result, Tensor) else result[0]
    return latents


def _clean_latents(scheduler: Any, result: Any, /, model_output: Tensor, timestep: Any, *_: Any, **__: Any) -> Tensor:
    """Where the step is heading: as the scheduler says, or else along the flow from the new latents."""
    if not isinstance(result, Tensor) and len(result) > 1:
        clean: Tensor = result[1]
        return clean
    sigmas, index = scheduler.sigmas, scheduler.step_index
    # A velocity points the way that time runs, which in a few models is towards the clean picture.
    towards = torch.as_tensor(scheduler.timesteps[-1] - scheduler.timesteps[0]).sign()
    return _latents(result) + (sigmas[index] if index < len(sigmas) else 0) * model_output * towards


def _history(scheduler: Any) -> dict[str, Any]:
    """A multistep scheduler keeps its history in plain attributes; the rest follows from its config."""
    attributes = vars(scheduler).items()
    return {
        name: value
        for name, value in attributes
        if name not in _NOT_HISTORY and not isinstance(value, dict | str) and is_plain(value)
    }


def _poison(like: Tensor, device: torch.device) -> Tensor:
    return torch.full(like.shape, math.nan if like.is_floating_point() else 0, dtype=like.dtype, device=device)
