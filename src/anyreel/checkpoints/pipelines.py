"""Load components and whole pipelines through their classes' own `from_pretrained`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers.utils import logging as diffusers_logging
from transformers.utils import logging as transformers_logging

from anyreel.checkpoints.checkpoint import Checkpoint
from anyreel.checkpoints.classes import component_class, pipeline_class
from anyreel.checkpoints.component import Component
from anyreel.checkpoints.models import load_model, mismatch_error, note_unused
from anyreel.checkpoints.skeleton import BUILD_LOCK
from anyreel.checkpoints.source import Progress
from anyreel.checkpoints.tensors import TensorReader
from anyreel.errors import CheckpointError, UnsupportedError


def load_component(component: Component) -> Any:
    """A tokenizer, scheduler or processor."""
    if component.has_weights:
        raise ValueError(f"{component.name} has weights; use load_model")
    component.source.download(component.support_files)
    return _from_pretrained(component)


def load_pipeline(
    checkpoint: Checkpoint,
    *,
    dtype: torch.dtype,
    vae_dtype: torch.dtype,
    load_instead: Callable[[Component], torch.nn.Module | None] | None = None,
    on_progress: Progress | None = None,
) -> Any:
    """The checkpoint's Diffusers pipeline, on the CPU.

    Components are loaded one by one, because `DiffusionPipeline.from_pretrained` takes one variant for all of them,
    looks for a tokenizer only in its own folder, and carries on when tensors are missing.
    `load_instead` is offered each component with weights, and returns the model, or None to have it loaded as usual.
    """
    cls = pipeline_class(checkpoint)
    checkpoint.fetch()
    arguments: dict[str, Any] = {}
    components = []
    for name, parameter in inspect.signature(cls).parameters.items():
        if name in checkpoint.components:
            components.append(checkpoint.components[name])
        elif name in checkpoint.options:
            arguments[name] = checkpoint.options[name]
        elif name in cls._optional_components and parameter.default is parameter.empty:
            arguments[name] = None

    done, total = 0, sum(component.stored_bytes for component in components)
    # The small ones first, so that a broken tokenizer is found before the weights are read.
    for component in sorted(components, key=lambda component: component.stored_bytes):
        if on_progress is not None:
            on_progress(done, total)
        if component.has_weights:
            model = None if load_instead is None else load_instead(component)
            if model is None:
                model = _load_whole_model(component, vae_dtype if component.is_autoencoder else dtype)
            arguments[component.name] = model
        else:
            arguments[component.name] = load_component(component)
        done += component.stored_bytes
    if on_progress is not None:
        on_progress(done, total)
    with _explained(f"{checkpoint.name} as {checkpoint.pipeline_class}", checkpoint.folder):
        pipeline = cls(**arguments)
    pipeline.register_to_config(_name_or_path=str(checkpoint.folder))
    return pipeline


def _load_whole_model(component: Component, dtype: torch.dtype) -> Any:
    if component.file or component.edits:  # `from_pretrained` would read the checkpoint's own weights
        return load_model(component, dtype=dtype, device=torch.device("cpu"))
    assert component.weights is not None
    is_safetensors = component.weights.format == "safetensors"
    if not is_safetensors:
        TensorReader(component)  # refuses a pickle of anything but tensors
    model, info = _from_pretrained(
        component,
        dtype=dtype,
        variant=component.weights.variant,
        use_safetensors=is_safetensors,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are listed, and refused below
    )
    problems = [f"{name} is missing" for name in sorted(info["missing_keys"])]
    for name, stored_shape, shape in sorted(info["mismatched_keys"]):
        problems.append(f"{name} has shape {list(stored_shape)}, not {list(shape)}")
    if problems:
        raise mismatch_error(component, problems)
    note_unused(component, model, info["unexpected_keys"])
    return model.requires_grad_(False)


def _from_pretrained(component: Component, **options: Any) -> Any:
    cls = component_class(component)
    if cls.__module__.startswith("transformers."):
        options["trust_remote_code"] = False
    what = f"the {component.name} of {component.source.name} as {component.class_name}"
    with _explained(what, component.folder), BUILD_LOCK, _without_progress_bars():
        return cls.from_pretrained(str(component.folder), local_files_only=True, **options)


@contextmanager
def _explained(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UnsupportedError(f"Loading {what} needs a package that is not installed. {error}") from error
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise CheckpointError(
            f"Cannot load {what} ({type(error).__name__}: {error}). Check or replace the files in {folder}."
        ) from error


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    # The flags themselves: transformers' public switch also resets every one of huggingface_hub's bar settings.
    saved = diffusers_logging._tqdm_active, transformers_logging._tqdm_active
    diffusers_logging._tqdm_active = transformers_logging._tqdm_active = False
    try:
        yield
    finally:
        diffusers_logging._tqdm_active, transformers_logging._tqdm_active = saved
