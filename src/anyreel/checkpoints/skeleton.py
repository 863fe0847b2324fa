"""Build a model with its parameters on the meta device and its computed buffers real.

Unlike `accelerate.init_empty_weights`, this leaves modules that other threads are building alone.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anyreel.checkpoints.classes import component_class
from anyreel.checkpoints.component import Component
from anyreel.errors import CheckpointError

# Building a model touches process-wide state: torch's list of hooks here, and far more in `from_pretrained`.
BUILD_LOCK = threading.RLock()


def build_skeleton(component: Component) -> Any:
    cls = component_class(component)
    if nn.Module not in cls.__mro__:
        raise CheckpointError(
            f"The {component.name} of {component.source.name} is given as {component.class_name}, which is not a "
            "model class. Correct model_index.json."
        )
    # Some constructors draw initial values, which must not disturb the caller's random numbers.
    with BUILD_LOCK, torch.random.fork_rng(devices=[]), _meta_parameters():
        try:
            if hasattr(cls, "config_class"):
                return cls(cls.config_class.from_pretrained(component.folder, local_files_only=True))
            return cls.from_config(dict(component.config))
        except Exception as error:  # a constructor can fail in any way on a value that it does not expect
            raise CheckpointError(
                f"{component.folder / 'config.json'} does not describe a {component.class_name} "
                f"({type(error).__name__}: {error}). Restore the checkpoint's own config."
            ) from error


def expected_shapes(component: Component) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in build_skeleton(component).state_dict().items()}


class _LayersOnMeta(TorchFunctionMode):
    """torch's layers allocate with `empty(..., device=None)`. Even untouched, a 4 GB embedding can be refused."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and "device" in kwargs and kwargs["device"] is None:
            kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


@contextmanager
def _meta_parameters() -> Iterator[None]:
    builder = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta or threading.get_ident() != builder:
            return None  # unchanged, which also keeps tied parameters one object
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _LayersOnMeta():
        yield
