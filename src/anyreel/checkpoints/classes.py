"""From the names in model_index.json to the installed classes of Diffusers and transformers."""

import inspect
from importlib import import_module
from typing import Any

import diffusers

from anyreel.checkpoints import trust
from anyreel.checkpoints.checkpoint import Checkpoint
from anyreel.checkpoints.component import Component
from anyreel.errors import CheckpointError, UnsupportedError


def pipeline_class(checkpoint: Checkpoint) -> type[Any]:
    """The checkpoint's Diffusers pipeline class, once it is clear that its components fit. Loads no weights."""
    name = checkpoint.pipeline_class
    cls = _installed_class("diffusers", name, f"The pipeline of {checkpoint.name}")
    if not issubclass(cls, diffusers.DiffusionPipeline):
        raise CheckpointError(f"{checkpoint.name} names {name} as its pipeline, which is not one. Correct _class_name.")
    for parameter in inspect.signature(cls).parameters.values():
        if parameter.name in checkpoint.components:
            component_class(checkpoint.components[parameter.name])
        elif _is_required(cls, parameter) and parameter.name not in checkpoint.options:
            raise CheckpointError(
                f"{name} needs a {parameter.name}, which the model_index.json of {checkpoint.name} does not list. "
                "Use a checkpoint that holds the whole pipeline."
            )
    return cls


def component_class(component: Component) -> type[Any]:
    module = trust.module_of(component.library)
    assert module is not None, "checked when the checkpoint was opened"
    name = component.class_name
    if module == "transformers" and name == "CLIPFeatureExtractor":
        name = "CLIPImageProcessor"  # its name since transformers 5
    what = f"The {component.name} of {component.source.name}"
    cls = _installed_class(module, name, what)
    if not hasattr(cls, "from_pretrained") or issubclass(cls, diffusers.DiffusionPipeline):
        raise CheckpointError(f"{what} is given as {name}, which is not a component. Correct model_index.json.")
    return cls


def _is_required(cls: type[Any], parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic and parameter.name not in cls._optional_components


def _installed_class(module: str, name: str, what: str) -> type[Any]:
    library = import_module(module.partition(".")[0])
    try:
        # Some models have moved out of their pipeline's module since checkpoints named them there.
        cls = getattr(import_module(module), name, None) or getattr(library, name, None)
        # Both libraries stand a placeholder in for a class whose dependencies are absent. Calling it names them.
        if isinstance(cls, type) and type(cls).__name__ == "DummyObject":
            cls()
    except (ImportError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise UnsupportedError(f"{what} is {name}, which needs a package that is not installed. {cause}") from error
    if not isinstance(cls, type):
        raise UnsupportedError(
            f"{what} is {name}, which {library.__name__} {library.__version__} does not have. anyreel never runs a "
            "checkpoint's own code: use a version made for stock Diffusers, or upgrade if the model is a new one."
        )
    return cls
