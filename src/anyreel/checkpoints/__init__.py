"""Find, download, verify and load Diffusers-format checkpoints.

Opening and fetching a checkpoint imports neither torch nor Diffusers; the loaders do, on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from anyreel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from anyreel.checkpoints.component import Component
from anyreel.checkpoints.files import WeightFile, find_file

if TYPE_CHECKING:
    from anyreel.checkpoints.classes import pipeline_class
    from anyreel.checkpoints.models import load_model, read_deferred, unused_tensors
    from anyreel.checkpoints.pipelines import load_component, load_pipeline

__all__ = [
    "Checkpoint",
    "Component",
    "WeightFile",
    "find_file",
    "load_component",
    "load_model",
    "load_pipeline",
    "open_checkpoint",
    "pipeline_class",
    "read_deferred",
    "unused_tensors",
]

_LAZY = {
    "load_component": "pipelines",
    "load_model": "models",
    "load_pipeline": "pipelines",
    "pipeline_class": "classes",
    "read_deferred": "models",
    "unused_tensors": "models",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
