"""Load a model tensor by tensor, straight into its final dtype and device."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from anyreel.checkpoints.component import Component
from anyreel.checkpoints.skeleton import build_skeleton
from anyreel.checkpoints.source import Progress
from anyreel.checkpoints.tensors import TensorReader
from anyreel.errors import CheckpointError, UnsupportedError

logger = logging.getLogger(__name__)

_UNUSED = "_anyreel_unused_tensors"
_READ = "_anyreel_read_parameter"
_CPU = torch.device("cpu")


def load_model(
    component: Component,
    *,
    dtype: torch.dtype | None,
    device: torch.device,
    keep_fp32: Sequence[str] = (),
    float64: bool = True,
    mapped: Sequence[str] = (),
    extend: Callable[[nn.Module, Collection[str]], None] | None = None,
    defer: Callable[[nn.Module], Sequence[str]] | None = None,
    convert: Callable[[nn.Module, Callable[[str], None]], None] | None = None,
    on_progress: Progress | None = None,
) -> nn.Module:
    """The component as `from_pretrained` would load it, in eval mode and without gradients.

    `dtype=None` leaves the whole model on the CPU, its weights mapped from their files in the stored dtype.
    `keep_fp32` names modules or parameters to keep in fp32 besides those that the class names.
    `float64=False` narrows float64 buffers to fp32, for devices that have no float64.
    `mapped` names modules to leave on the CPU, mapped in the stored dtype, such as a large embedding table.
    `extend(model, stored_names)` may add modules to the empty model, for stored tensors that its class lacks.
    `defer(model)` names modules whose parameters stay on the meta device, in their final dtype: see `read_deferred`.
    `convert(model, read)` is given the empty model. It may load submodules with `read(name)` and then replace them,
    so that the originals are never all in memory. Whatever it has not read is loaded afterwards.
    """
    if component.config.get("quantization_config"):
        raise UnsupportedError(
            f"The {component.name} of {component.source.name} is stored quantized, which anyreel cannot load for "
            "this model. Use the unquantized checkpoint."
        )
    reader = TensorReader(component)
    model = build_skeleton(component)
    if extend is not None:
        extend(model, reader.stored.keys())
    targets, unused = _match_tensors(component, model, reader)
    device = _CPU if dtype is None else torch.device(device)
    keys = {name: key for key, names in targets.items() for name in names}

    def final_dtype(key: str, names: Sequence[str]) -> torch.dtype:
        stored = reader.stored[key]
        if dtype is None or not stored.is_floating_point():
            return stored.dtype
        return torch.float32 if any(_stays_fp32(model, name, dtype, keep_fp32) for name in names) else dtype

    if defer is not None:
        deferred = _parameters_within(model, defer(model))
        for key, names in list(targets.items()):
            if deferred.issuperset(names):
                _assign(model, targets.pop(key), reader.stored[key].to(final_dtype(key, names)))
        setattr(model, _READ, partial(_read_parameter, reader, keys))
    done, total = 0, sum(reader.stored[key].nbytes for key in targets)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if on_progress is not None:
            on_progress(done, total)

    def load(key: str) -> None:
        names, stored = targets.pop(key), reader.stored[key]
        if dtype is None or any(name.startswith(f"{path}.") for name in names for path in mapped):
            tensor = reader.map(key)
            advance(stored.nbytes)
        else:
            tensor = reader.read(key, final_dtype(key, names), device, advance)
        _assign(model, names, tensor)

    def read(path: str) -> None:
        for name in model.get_submodule(path).state_dict(prefix=f"{path}."):
            if keys[name] in targets:
                load(keys[name])

    advance(0)
    if convert is not None:
        convert(model, read)
    for key in list(targets):
        load(key)

    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if not float64 and buffer.dtype in (torch.float64, torch.complex128):
            buffer = buffer.to(torch.complex64 if buffer.is_complex() else torch.float32)
        _assign(model, [name], buffer.to(device))
    if dtype is not None and _is_transformers(model):
        model.config.dtype = dtype
    note_unused(component, model, unused)
    result: nn.Module = model.eval().requires_grad_(False)
    return result


def read_deferred(model: nn.Module) -> Callable[[str, torch.Tensor], None]:
    """For a model loaded with `defer`: `read(name, into)`, which fills a contiguous tensor with a parameter's values.

    It reads the files each time, may be called from any thread, and does not keep the model alive.
    """
    read: Callable[[str, torch.Tensor], None] = getattr(model, _READ)
    return read


def _read_parameter(reader: TensorReader, keys: Mapping[str, str], name: str, into: torch.Tensor) -> None:
    reader.read_into(keys[name], into)


def _parameters_within(model: nn.Module, paths: Iterable[str]) -> set[str]:
    return {
        name for path in paths for name, _ in model.get_submodule(path).named_parameters(path, remove_duplicate=False)
    }


def unused_tensors(model: nn.Module) -> tuple[str, ...]:
    """The tensors in a loaded model's files that its class has no place for."""
    return tuple(getattr(model, _UNUSED, ()))


def note_unused(component: Component, model: nn.Module, names: Collection[str]) -> None:
    setattr(model, _UNUSED, tuple(sorted(names)))
    if names:
        # One name stands for the same tensor of every block.
        patterns = sorted({re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names})
        shown = ", ".join(sorted(names) if len(names) <= 8 else patterns)
        logger.warning(
            "%s does not use %d tensor(s) of %s: %s", component.class_name, len(names), component.name, shown
        )


def mismatch_error(component: Component, problems: Sequence[str]) -> CheckpointError:
    more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
    return CheckpointError(
        f"The {component.name} weights of {component.source.name} do not fit the {component.class_name} in its "
        f"config.json: {'; '.join(problems[:3])}{more}. Take the config and the weights from the same checkpoint."
    )


def _match_tensors(component: Component, model: Any, reader: TensorReader) -> tuple[dict[str, list[str]], set[str]]:
    """For each stored tensor to read, the model's names for it (several where tied); and the tensors left over."""
    expected = model.state_dict(keep_vars=True)
    keys = _stored_keys(model, reader.stored, expected)
    tied: defaultdict[int, list[str]] = defaultdict(list)
    for name, tensor in expected.items():
        tied[id(tensor)].append(name)

    targets: defaultdict[str, list[str]] = defaultdict(list)
    problems = []
    for names in tied.values():
        shared = next((keys[name] for name in names if name in keys), None)
        if shared is None:
            problems.append(f"{names[0]} is missing")
            continue
        for name in names:
            key = keys.get(name, shared)
            stored_shape, shape = list(reader.stored[key].shape), list(expected[name].shape)
            if stored_shape != shape:
                problems.append(f"{key} has shape {stored_shape}, not {shape}")
            # Tensors that the class ties but the files store with different values stay apart, as in transformers.
            targets[shared if key == shared or reader.equal(key, shared) else key].append(name)
    if problems:
        raise mismatch_error(component, list(dict.fromkeys(problems)))
    computed = {name for name, _ in model.named_buffers()}  # old files store some, such as position_ids
    return targets, {key for name, key in keys.items() if name not in expected and name not in computed}


def _stored_keys(model: Any, stored: Iterable[str], expected: dict[str, torch.Tensor]) -> dict[str, str]:
    """Each stored key by the name that today's version of the class gives it."""
    keys = {key: key for key in stored}
    if not _is_transformers(model):
        model._fix_state_dict_keys_on_load(keys)
        return keys
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    for key in keys.keys() - expected.keys():
        name, _ = rename_source_key(key, renamings, [], model.base_model_prefix, expected)
        if name not in keys:
            keys[name] = keys.pop(key)
    return keys


def _is_transformers(model: Any) -> bool:
    return hasattr(model, "config_class")


def _stays_fp32(model: Any, name: str, dtype: torch.dtype, keep_fp32: Sequence[str]) -> bool:
    listed = model._keep_in_fp32_modules or ()
    if not _is_transformers(model):
        keep_fp32 = [*keep_fp32, *([listed] if isinstance(listed, str) else listed)]
    elif dtype in (torch.float16, torch.bfloat16):
        # transformers applies the plain list to fp16 only, and matches anywhere in the name.
        patterns = [*(model._keep_in_fp32_modules_strict or ()), *(listed if dtype == torch.float16 else ())]
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns):
            return True
    return any(f".{part}." in f".{name}." for part in keep_fp32)


def _assign(model: nn.Module, names: Sequence[str], tensor: torch.Tensor) -> None:
    parameter = nn.Parameter(tensor, requires_grad=False)
    for name in names:
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        setattr(owner, attribute, parameter if isinstance(getattr(owner, attribute), nn.Parameter) else tensor)
