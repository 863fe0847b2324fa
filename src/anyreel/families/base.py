"""What the engine asks of a model family, and what it offers in return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from anyreel.checkpoints import Checkpoint
from anyreel.families.speedups import Speedups
from anyreel.platforms import Device
from anyreel.settings import Request


@dataclass(frozen=True)
class Execution:
    """How a checkpoint is loaded and run: the part of a plan that all requests to one Generator share."""

    device: Device
    dtype: torch.dtype
    vae_dtype: torch.dtype
    speedups: Speedups
    stream_text_encoder: bool
    reasons: Mapping[str, str]  # for each choice that was left to us


@dataclass(frozen=True)
class AttentionShape:
    """The denoiser's self-attention for one request."""

    tokens: int
    heads: int
    head_dim: int
    layers: int


@dataclass(frozen=True)
class Sample:
    frames: np.ndarray  # uint8 [outputs, frames, height, width, 3]
    latents: torch.Tensor | None
    outcomes: dict[str, Any]  # for the report


class Monitor(Protocol):
    """The engine's view into a run."""

    callback_error: BaseException | None  # raised by the caller's `on_progress`, and so theirs to catch

    def advance(self, stage: str, done: float, total: int) -> None:
        """Say where the run is. Raises if the caller has cancelled it."""

    def check_finite(self, values: torch.Tensor, what: str) -> None:
        """Stop the run if `values` holds a NaN or an infinity."""

    def warn(self, message: str) -> None:
        """Tell the user now, and again in the report."""


# A loaded model: runs one request whose defaults are filled in.
Stages = Callable[[Request, Monitor], Sample]


class Family(ABC):
    """One kind of model. Everything but `load` works from configs alone."""

    name: str
    #: Whether the text encoder can stay on disk and visit the device a layer at a time.
    streams_text_encoder = False
    #: Why `auto` must choose float32 for this model, if it must.
    float32_reason: str | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @abstractmethod
    def defaults(self) -> dict[str, Any]:
        """Every request setting that the model takes, with its default, or None where the model decides."""

    @abstractmethod
    def check(self, request: Request) -> list[str]:
        """Refuse a request that the model cannot make; return what the user should know about one that it can."""

    def attention_shape(self, request: Request) -> AttentionShape | None:
        """None where the family does not know the token layout, which also rules out sparse methods."""
        return None

    @abstractmethod
    def load(self, execution: Execution, monitor: Monitor) -> Stages: ...


def to_pixels(values: torch.Tensor) -> np.ndarray:
    """Values in [0, 1] as uint8, rounded the way Diffusers does."""
    return values.float().clamp(0, 1).mul(255).round().to("cpu", torch.uint8).numpy()
