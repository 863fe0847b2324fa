"""Find, download, verify and load Diffusers-format checkpoints.

Opening and fetching a checkpoint imports neither torch nor Diffusers; the loaders do, on first use.
"""

from typing import TYPE_CHECKING

from anyreel.checkpoints.checkpoint import Checkpoint, open_checkpoint
from anyreel.checkpoints.component import Component
from anyreel.checkpoints.files import WeightFile, find_file
from anyreel.lazy import lazy_names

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

__getattr__ = lazy_names(__name__, _LAZY)
