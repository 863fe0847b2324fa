"""The training loop that all stages share. A run that is stopped and resumed ends with the very same weights."""

import logging
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from training.muon import Muon

logger = logging.getLogger(__name__)

_STATE_VERSION = 1
_WARM_UP_STEPS = 40
_DECAY_SHARE = 0.6


class Stage(nn.Module, ABC):
    """The parameters that one stage trains, and their loss."""

    muon_rate: float
    adam_rate: float

    @abstractmethod
    def takes_muon(self, name: str) -> bool:
        """Whether this parameter is a hidden matrix; AdamW gets the others."""

    @abstractmethod
    def loss(self, rng: random.Random, progress: float) -> Tensor:
        """The loss on a fresh batch, `progress` (0 to 1) of the way through the stage."""


def train(stage: Stage, path: Path, *, steps: int, seed: int, save_every: int = 100) -> Iterator[int]:
    """Trains from the state at `path`, if there is one, and yields the number of steps done after each save."""
    named = list(stage.named_parameters())
    optimizers = [
        Muon([p for name, p in named if stage.takes_muon(name)], lr=stage.muon_rate, weight_decay=0.02),
        torch.optim.AdamW(
            [p for name, p in named if not stage.takes_muon(name)], betas=(0.9, 0.98), weight_decay=0.0, fused=True
        ),
    ]
    recipe = {"version": _STATE_VERSION, "seed": seed, "steps": steps}
    done = 0
    if path.exists():
        state = torch.load(path)
        if state["recipe"] != recipe:
            raise ValueError(f"{path} belongs to the run {state['recipe']}, not {recipe}. Use another folder.")
        done = state["done"]
        stage.load_state_dict(state["weights"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    losses = []
    for step in range(done, steps):
        # Seeding each step by its number leaves no random state to save.
        rng = random.Random(f"{seed}/{step}")
        torch.manual_seed(rng.getrandbits(63))
        progress = step / steps
        schedule = min((step + 1) / _WARM_UP_STEPS, 1.0, (1 - progress) / _DECAY_SHARE)
        stage.zero_grad()
        loss = stage.loss(rng, progress)
        loss.backward()
        nn.utils.clip_grad_norm_(stage.parameters(), 1.0, error_if_nonfinite=True)
        for optimizer, rate in zip(optimizers, (stage.muon_rate, stage.adam_rate), strict=True):
            optimizer.param_groups[0]["lr"] = rate * schedule
            optimizer.step()
        losses.append(loss.item())

        if (done := step + 1) % save_every == 0 or done == steps:
            logger.info("%s: step %d of %d, loss %.4f", path.stem, done, steps, sum(losses) / len(losses))
            losses.clear()
            saved = [optimizer.state_dict() for optimizer in optimizers]
            partial = path.with_suffix(".partial")
            torch.save({"recipe": recipe, "done": done, "weights": stage.state_dict(), "optimizers": saved}, partial)
            partial.replace(path)
            yield done
