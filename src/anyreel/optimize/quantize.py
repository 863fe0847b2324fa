"""Speeds up or quantizes the linear layers of a model that someone else has loaded."""

from collections.abc import Callable

import torch
from torch import nn

from anyreel.errors import UnsupportedError
from anyreel.kernels.linear import cpp_floats, onednn
from anyreel.kernels.linear.build import plan_linears
from anyreel.kernels.linear.exact import CppLinear, OnednnLinear
from anyreel.kernels.linear.frozen import FrozenLinear
from anyreel.kernels.linear.names import check_quantize
from anyreel.optimize.linears import Groups, block_linears, replace_group
from anyreel.platforms import resolve_device

_WEIGHT_HOOKS = ("offload", "layerwise_casting", "streaming")


def quantizations(model: nn.Module) -> set[str]:
    """The formats of the layers that we have quantized."""
    return {layer.quantize for layer in model.modules() if isinstance(layer, FrozenLinear) and layer.quantize}


def check_linears(model: nn.Module, quantize: str | None) -> tuple[str, ...]:
    """Raise whatever `convert_linears` would, and change nothing. Returns cautions for the user."""
    quantize = check_quantize(quantize)
    present = quantizations(model)
    if quantize is None or present == {quantize}:
        return ()
    obstacle = f"it is already {min(present)}. Load it again first." if present else _obstacle(model)
    if obstacle:
        raise UnsupportedError(f"Cannot quantize this {type(model).__name__} to {quantize}: {obstacle}")
    weights = [model.get_parameter(f"{name}.weight") for name in block_linears(model)]
    places = dict.fromkeys((weight.device, weight.dtype) for weight in weights)
    plans = [plan_linears(resolve_device(device), dtype, quantize) for device, dtype in places]
    return tuple(dict.fromkeys(caution for plan in plans for caution in plan.cautions))


def convert_linears(
    model: nn.Module, quantize: str | None, groups: Callable[[nn.Module], Groups] = block_linears
) -> None:
    """Change `model` in place, for the device that it is on. Layers that are already converted stay as they are.

    Without `quantize`, layers remain `nn.Linear` with the same parameters. With it, the model is for inference alone,
    and `groups` says which layers to replace, and which of them to join.
    """
    check_linears(model, quantize)
    if check_quantize(quantize) is not None and not quantizations(model):
        model.requires_grad_(False)
        for name, sources in groups(model).items():
            device = resolve_device(model.get_parameter(f"{sources[0]}.weight").device)
            replace_group(model, name, sources, device, quantize)
    # A hook that has replaced `forward` holds on to the old one, so changing the class would only mislead the report.
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]
    layers = [layer for layer in layers if layer.weight.is_cpu and layer.weight.dtype == torch.float32]
    for kernel, kind in ((cpp_floats, CppLinear), (onednn, OnednnLinear)):
        if layers and kernel.beats_torch(resolve_device("cpu"), torch.float32):
            for layer in layers:
                layer.__class__ = kind
            return


def _obstacle(model: nn.Module) -> str | None:
    for module in model.modules():
        hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", ())
        if hasattr(module, "_hf_hook") or any(word in name for name in hooks for word in _WEIGHT_HOOKS):
            return "it has hooks that offload or cast its weights. Load it without them, and move it to its device."
        if hasattr(module, "base_layer") and hasattr(module, "adapter_layer_names"):
            return "it has LoRA layers. Call fuse_lora() and unload_lora_weights() first."
    linears = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if getattr(model, "hf_quantizer", None) or not all(_is_plain(layer.weight) for layer in linears):
        return "it is quantized in another way, or its weights are not loaded. Load the full-precision model."
    groups = block_linears(model)
    if not groups:
        return "it has no large linear layers in repeated blocks. Leave quantize out."
    for name in groups:
        layer = model.get_submodule(name)
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            return f"{name} has a hook, which its replacement would lose. Remove the hook first."
    return None


def _is_plain(weight: torch.Tensor) -> bool:
    is_full = weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return type(weight) is nn.Parameter and is_full and not weight.is_meta
