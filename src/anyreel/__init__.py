"""Run Diffusers-format video and image diffusion models fast on any hardware."""

from typing import TYPE_CHECKING

from anyreel.errors import (
    AnyreelError,
    CancelledError,
    CheckpointError,
    GenerationError,
    OutputError,
    ResumeError,
    SettingsError,
    UnsupportedError,
    WorkerError,
)
from anyreel.lazy import lazy_names

if TYPE_CHECKING:
    from anyreel.acceleration import accelerate
    from anyreel.engine.progress import Progress
    from anyreel.engine.result import Result
    from anyreel.generator import Generator

__version__ = "0.1.0"

__all__ = [
    "AnyreelError",
    "CancelledError",
    "CheckpointError",
    "GenerationError",
    "Generator",
    "OutputError",
    "Progress",
    "Result",
    "ResumeError",
    "SettingsError",
    "UnsupportedError",
    "WorkerError",
    "accelerate",
]

# Imported on first use, so that `import anyreel` and `--help` do not wait for torch.
_HOMES = {
    "Generator": "generator",
    "Progress": "engine.progress",
    "Result": "engine.result",
    "accelerate": "acceleration",
}

__getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
