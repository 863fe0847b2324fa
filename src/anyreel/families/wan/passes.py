"""What the attention layers need to know about the pass in progress, gathered as the transformer is entered."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers.hooks.hooks import BaseState, StateManager
from torch import Tensor

from anyreel.attention import AttentionContext
from anyreel.families.schedulers import Loop
from anyreel.optimize.hooks import Hook, find_hook, named_arguments


@dataclass
class FoldedText:
    """A prompt's embedding with its identical padding tokens folded into one, which counts for them all."""

    original: Tensor
    tokens: Tensor
    key_bias: Tensor
    keys_and_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by layer

    @classmethod
    def of(cls, text: Tensor) -> "FoldedText":
        differs = (text != text[:, -1:]).any(dim=2).any(dim=0).nonzero()
        length = int(differs[-1]) + 2 if len(differs) else 1
        key_bias = torch.zeros(length, device=text.device)
        key_bias[-1] = math.log(text.shape[1] - length + 1)
        return cls(text.clone(), text[:, :length].clone(), key_bias)


@dataclass
class _Branch:
    """What lasts through the steps of one guidance branch of one request."""

    passes: int = 0
    timestep: float = math.inf
    text: FoldedText | None = None


class Passes(Hook):
    """Takes the token grid from each pass's input, and the step and branch from the caller's `cache_context`.

    Only some of Wan's pipelines say there which step it is. For the others, `scheduler` tells.
    """

    _is_stateful = True

    def __init__(self) -> None:
        super().__init__()
        self.calls = StateManager(BaseState)  # Diffusers tells the context to any such attribute.
        self.scheduler: Callable[[], Any] | None = None
        self.grid: tuple[int, ...] | None = None
        self.text: FoldedText | None = None
        self._forget()

    def _forget(self) -> None:
        self.method_states: dict[str, dict[Any, Any]] = {}  # by branch
        self.context = AttentionContext()
        self._branches: dict[str, _Branch] = {}
        self._loop: Loop | None = None

    def around(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = self._enter(module, args, kwargs)
        try:
            return self.inner(**arguments)
        finally:
            self.text = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = named_arguments(transformer, args, kwargs)
        sides = arguments["hidden_states"].shape[2:]
        self.grid = tuple(side // patch for side, patch in zip(sides, transformer.config.patch_size, strict=True))
        branch = self._locate(len(transformer.blocks), arguments["timestep"])
        # A processor that the user swapped in since would not know the padding's weight.
        understood = all(getattr(block.attn2.processor, "passes", None) is self for block in transformer.blocks)
        if understood and not torch.is_grad_enabled():
            text = arguments["encoder_hidden_states"]
            if branch.text is None or not _same(branch.text.original, text):
                branch.text = FoldedText.of(text)
            self.text, arguments["encoder_hidden_states"] = branch.text, branch.text.tokens
        return arguments

    def _locate(self, layers: int, timestep: Tensor) -> _Branch:
        name = step = steps = None
        with suppress(ValueError):
            call = self.calls.context
            name, step, steps = call.name, call.step_index, call.num_inference_steps
        scheduler = self.scheduler() if self.scheduler else None
        if (timesteps := getattr(scheduler, "timesteps", None)) is not None:
            if self._loop is not None and not self._loop.follows(scheduler):  # The last request was interrupted.
                self._forget()
            self._loop = self._loop or Loop(timesteps)
            if step is None and (place := self._loop.enter(scheduler, timestep)) is not None:
                name, step, steps = name or str(place.branch), place.step, place.steps
        if name is None:  # Outside a denoising loop, each pass stands alone.
            self.context = AttentionContext(layers=layers)
            return _Branch()

        branch = self._branches.setdefault(name, _Branch())
        # With nothing else to go by, noise that does not fall means a new request.
        level = float(timestep.max()) if step is None else math.inf
        if step == 0 or (step is None and level >= branch.timestep):
            branch = self._branches[name] = _Branch()
            self.method_states.pop(name, None)
        step = branch.passes if step is None else step
        branch.passes, branch.timestep = branch.passes + 1, level
        state = self.method_states.setdefault(name, {})
        self.context = AttentionContext(step=step, steps=steps, layers=layers, branch=name, state=state)
        return branch

    def reset_state(self, transformer: Any) -> None:
        self.calls.reset()
        self._forget()


def snapshot(transformer: Any) -> dict[str, dict[Any, Any]]:
    """What the attention method remembers from step to step."""
    passes = find_hook(transformer, Passes)
    return {} if passes is None else passes.method_states


def restore(transformer: Any, method_states: dict[str, dict[Any, Any]]) -> None:
    """Forget all else of earlier passes."""
    if passes := find_hook(transformer, Passes):
        passes.reset_state(transformer)
        passes.method_states = method_states


def _same(a: Tensor, b: Tensor) -> bool:
    return (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b)
