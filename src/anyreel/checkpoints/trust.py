"""Refuse checkpoints that need code of their own. Only installed Diffusers and transformers classes ever run."""

import logging
from collections.abc import Collection, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from anyreel.errors import CheckpointError

logger = logging.getLogger(__name__)

LIBRARIES = ("diffusers", "transformers")


def own_code_error(checkpoint: str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint} needs code of its own, which anyreel never runs: {cause}. Use a version made for stock "
        "Diffusers, or, if you trust the code, load the pipeline yourself and pass it to anyreel.accelerate."
    )


def module_of(library: str) -> str | None:
    """The module that a library name in model_index.json stands for, found without importing it."""
    if library in LIBRARIES:
        return library
    spec = find_spec("diffusers")
    if spec is not None and spec.origin is not None and library.isidentifier():
        for package in ("pipelines", "pipelines.deprecated"):
            if Path(spec.origin).parent.joinpath(*package.split("."), library, "__init__.py").is_file():
                return f"diffusers.{package}.{library}"
    return None


def check_library(checkpoint: str, component: str, library: str, files: Collection[str]) -> None:
    if f"{library}.py" in files:
        raise own_code_error(checkpoint, f"its {component} is defined in {component}/{library}.py")
    if module_of(library) is None:
        raise own_code_error(checkpoint, f"its {component} comes from {library!r}, not from Diffusers or transformers")


def check_weights(checkpoint: str, component: str, config: Mapping[str, Any], files: Collection[str]) -> None:
    """Either of these makes transformers load files other than the verified ones, even from another repository."""
    if "adapter_config.json" in files:
        cause, fix = "a PEFT adapter", "Merge the adapter into the model, or move adapter_config.json away."
    elif config.get("transformers_weights"):
        cause, fix = "transformers_weights in its config", "Remove that entry, and give the files their usual names."
    else:
        return
    raise CheckpointError(f"The {component} of {checkpoint} has {cause}, which redirects its weights. {fix}")


def check_config(checkpoint: str, component: str, class_name: str, config: Mapping[str, Any]) -> None:
    if config.get("auto_map"):
        if class_name.startswith("Auto") and not class_name.startswith("Autoencoder"):
            raise own_code_error(checkpoint, f"the config of its {component} has an auto_map")
        logger.warning(
            "%s: ignoring the code in the auto_map of %s; using the stock %s", checkpoint, component, class_name
        )
    # transformers reads "org/repo" here as a kernel to download and import.
    for key, value in _nested_items(config):
        if key.removesuffix("_internal").endswith("_implementation") and "/" in str(value):
            raise own_code_error(checkpoint, f"the config of its {component} sets {key} to {value!r}")


def _nested_items(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _nested_items(value)
