"""Run Diffusers-format video and image diffusion models fast on any hardware."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
    "Generator": "anyreel.generator",
    "Progress": "anyreel.engine.progress",
    "Result": "anyreel.engine.result",
    "accelerate": "anyreel.acceleration",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'anyreel' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
