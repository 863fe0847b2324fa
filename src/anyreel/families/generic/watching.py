"""Follows a pipeline that offers no callback, through the scheduler and tokenizers that it calls."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from anyreel.families.base import Monitor
from anyreel.families.prompts import cut_short


@contextmanager
def wrapped(instance: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route one object's method through `wrapper(method, instance, *args, **kwargs)`.

    A subclass, unlike an attribute, also catches `__call__` and follows the copies that some pipelines make.
    """
    kind = type(instance)
    method = getattr(kind, name)

    @functools.wraps(method)  # Pipelines read a scheduler's signature to decide what to pass it.
    def routed(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(method, self, *args, **kwargs)

    instance.__class__ = type(kind.__name__, (kind,), {name: routed, "__module__": kind.__module__})
    try:
        yield
    finally:
        instance.__class__ = kind


class StepWatcher:
    """Wraps a scheduler's `step` for progress, cancelling and the finite check, and keeps the last latents."""

    def __init__(self, monitor: Monitor, call: int, calls: int) -> None:
        self.monitor, self.call, self.calls = monitor, call, calls
        self.latents: torch.Tensor | None = None
        self.steps = 0
        self._first: Any = None
        self.begun = False

    def __call__(self, step: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        result = step(scheduler, *args, **kwargs)
        if self._first is None:
            self._first = scheduler
        if scheduler is self._first:  # A copy steps something else alongside, such as audio.
            self.latents = result if isinstance(result, torch.Tensor) else result[0]
            self.steps += 1
            self.monitor.check_finite(self.latents, f"the latents after step {self.steps} of {self._total(scheduler)}")
            self.tell(scheduler)
        return result

    def keep_whole_latents(self, pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        """A pipeline's callback. Some step only a part of their latents, or put a given picture back afterwards."""
        self.latents = tensors.get("latents", self.latents)
        return {}

    def tell(self, scheduler: Any) -> None:
        self.begun, total = True, self._total(scheduler)
        self.monitor.advance("denoise", self.call * total + self.steps, self.calls * total)

    def _total(self, scheduler: Any) -> int:
        # Image-to-image begins part of the way through the schedule.
        return max(len(scheduler.timesteps) - (getattr(scheduler, "begin_index", None) or 0), self.steps)


def watch_truncation(monitor: Monitor) -> Callable[..., Any]:
    """A wrapper for a tokenizer's `__call__`."""

    def watch(tokenize: Callable[..., Any], tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
        text = kwargs.get("text", args[0] if args else None)
        if kwargs.get("truncation"):
            limit = kwargs.get("max_length") or tokenizer.model_max_length
            for prompt in [text] if isinstance(text, str) else text or ():
                if (length := len(tokenize(tokenizer, text=[prompt], verbose=False).input_ids[0])) > limit:
                    monitor.warn(cut_short(prompt, length, limit))
        return tokenize(tokenizer, *args, **kwargs)

    return watch
