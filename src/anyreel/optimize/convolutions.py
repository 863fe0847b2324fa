"""Sends any model's 3×3 convolutions on a CPU, in float32, to the C++ core: large frames to its Winograd kernel."""

import math
from collections import deque
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.nn import functional as F

from anyreel.kernels import cpp_abi, rowwise, winograd
from anyreel.kernels.cpp import Core
from anyreel.kernels.linear import cpp as linear
from anyreel.platforms import Device, cpu_info

# The kernel mixes the weights at each call, and each thread then reads all of those. So many pixels for each thread
# repay that, and so many make it negligible.
_FEWEST_PIXELS, _BAND_PIXELS = 512, 4096
_FEWEST_CHANNELS = 64  # With fewer, changing layouts costs what the kernel saves.
_FEWEST_IM2COL_OUTPUTS = 512  # Likewise for gathering the patches.
_WINOGRAD, _IM2COL = "winograd", "im2col"


def route_convolutions(model: nn.Module) -> bool:
    """Whether any layer suits. Layers keep their class and parameters, and may still be moved or cast."""
    layers = list(filter(suits, model.modules()))
    for layer in layers:
        layer._conv_forward = _Route(layer, _fewest_pixels())  # type: ignore[assignment]
    return bool(layers)


def _fewest_pixels() -> int:
    """By the machine's threads and not this run's, so that it gives the same bits with any number."""
    return _FEWEST_PIXELS * max(cpu_info().threads, 2)


def smallest_winograd_frame(device: Device, dtype: torch.dtype) -> float:
    """The pixels from which a layer that `suits` takes the Winograd kernel, or infinity."""
    is_routed = device.torch_device.type == "cpu" and dtype == torch.float32 and winograd.core_for(dtype)
    return _fewest_pixels() if is_routed else math.inf


def kernels_used(model: nn.Module) -> list[str]:
    """Those of ours that its convolutions have run on since this was last asked."""
    used: set[str] = set()
    for layer in model.modules():
        if isinstance(route := vars(layer).get("_conv_forward"), _Route):
            used, route.used = used | route.used, set()
    return sorted(used)


def suits(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d | nn.Conv3d) or not _has_plain_geometry(layer):
        return False
    # Recipes for seamless pictures replace this method.
    own, stock = layer._conv_forward, nn.Conv2d if isinstance(layer, nn.Conv2d) else nn.Conv3d
    return (
        (isinstance(own, _Route) or getattr(own, "__func__", None) is stock._conv_forward)
        and min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
        and winograd.suits(layer.in_channels, layer.out_channels)
    )


def _has_plain_geometry(layer: Any) -> bool:
    """Asked again at each call, since recipes for large pictures change a layer's dilation and padding mid-run."""
    *span, height, width = layer.kernel_size
    ones, no_time_padding = (1,) * len(layer.kernel_size), (0,) * len(span)
    return (
        (height, width) == (3, 3)
        and max(span, default=1) <= len(cpp_abi.WINDOWS)
        and layer.padding in ((*no_time_padding, 0, 0), (*no_time_padding, 1, 1))
        and (layer.stride, layer.dilation, layer.groups) == (ones, ones, 1)
    )


class _Route:
    """A layer's `_conv_forward`, which subclasses with a `forward` of their own still call."""

    def __init__(self, layer: Any, fewest_pixels: int) -> None:
        self._layer, self._fewest_pixels = layer, fewest_pixels
        self.used: set[str] = set()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer = self._layer
        kernel = _kernel_for(x, weight, bias, self._fewest_pixels) if _has_plain_geometry(layer) else None
        if kernel is None:
            stock: Tensor = type(layer)._conv_forward(layer, x, weight, bias)
            return stock
        self.used.add(kernel)
        pads = layer.padding[-1]
        if layer.padding_mode != "zeros":
            sides = layer._reversed_padding_repeated_twice
            x, pads = F.pad(x, sides, layer.padding_mode) if any(sides) else x, 0
        elif pads and kernel == _IM2COL:
            x, pads = F.pad(x, (1, 1, 1, 1)), 0
        # As torch chooses: channels last if either is.
        layouts = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
        inner = [side - span + 1 for side, span in zip(x.shape[2:], weight.shape[2:], strict=True)]
        shape = len(x), len(weight), *inner[:-2], *(side + 2 * pads for side in inner[-2:])
        result = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=next(iter(layouts), None))
        if kernel == _IM2COL:
            _by_im2col(x, weight, bias, result)
        else:
            _by_winograd(x, weight, bias, result, pads)
        return result


def _kernel_for(x: Tensor, weight: Tensor, bias: Tensor | None, fewest_pixels: int) -> str | None:
    """None also for shapes that torch would refuse, so that the error is torch's."""
    if not x.is_cpu or not rowwise.are_plain(x, [weight] if bias is None else [weight, bias], (torch.float32,)):
        return None
    if x.ndim != weight.ndim or x.shape[1] != weight.shape[1] or any(map(int.__lt__, x.shape[2:], weight.shape[2:])):
        return None
    if torch.is_autocast_enabled("cpu"):
        return None
    if x.shape[-2] * x.shape[-1] >= fewest_pixels:
        return _WINOGRAD if winograd.core_for(torch.float32) else None
    return _IM2COL if x[:, 0].numel() <= len(weight) >= _FEWEST_IM2COL_OUTPUTS and linear.float_core() else None


def _by_im2col(x: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor) -> None:
    """One product on the weights as they lie. With few pixels, oneDNN takes longer to pack them than to multiply."""
    for axis, span in enumerate(weight.shape[2:], 2):
        x = x.unfold(axis, span, 1)
    # [batch, pixels..., channels, taps...], or with the channels last where the weights have them so.
    is_last = weight.stride(1) == 1
    patches, weight = x.movedim(1, -1 if is_last else weight.ndim - 1), weight.movedim(1, -1 if is_last else 1)
    pixels = linear.float_linear(patches.reshape(-1, weight[0].numel()), weight.flatten(1), bias)
    result.movedim(1, -1).copy_(pixels.view(result.movedim(1, -1).shape))


def _by_winograd(x: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor, pads: int) -> None:
    """`pads` is 1 for a border of zeros around each frame."""
    core = winograd.core_for(torch.float32)
    assert core is not None
    # [batch, frames, rows, columns, channels]
    clips, outs = ((each if each.ndim == 5 else each[:, :, None]).movedim(1, -1) for each in (x, result))
    kernels, bias = _by_tap(core, weight), None if bias is None else bias.contiguous()
    height, width = outs.shape[2], clips.shape[3]
    band = -(-_BAND_PIXELS * torch.get_num_threads() // (width * winograd.TILE)) * winograd.TILE
    for (clip, out), top in product(zip(clips, outs, strict=True), range(0, height, band)):
        rows, windows = min(band, height - top), deque[Tensor](maxlen=len(kernels))
        for index, frame in enumerate(clip, 1 - len(kernels)):
            windows.append(_window(core, frame, top - pads, rows + 2))
            if index < 0:
                continue
            place = out[index, top : top + rows]
            pixels = place if pads and place.is_contiguous() else x.new_empty(rows, width, len(weight))
            winograd.convolve(core, list(windows), kernels, bias, pixels)
            if pixels is not place:  # The kernel always pads the columns.
                winograd.copy(core, place, pixels if pads else pixels[:, 1:-1])


def _by_tap(core: Core, weight: Tensor) -> Tensor:
    """[frames, 3, 3, inputs, outputs]"""
    taps = weight.flatten(2)
    kernels = weight.new_empty(taps.shape[::-1])
    # The axis that is dense in the weights is swapped with the outputs.
    axes = (1, 0, 2) if taps.stride(2) == 1 else (0, 1, 2)
    winograd.copy(core, kernels.permute(axes), taps.permute(2, 1, 0).permute(axes))
    return kernels.view(-1, 3, 3, *kernels.shape[1:])


def _window(core: Core, frame: Tensor, top: int, rows: int) -> Tensor:
    """A frame's rows from `top` on, contiguous, and with zeros for any that lie outside it."""
    inside, above = frame[max(top, 0) : top + rows], max(-top, 0)
    if len(inside) == rows and inside.is_contiguous():
        return inside
    window = frame.new_empty(rows, *frame.shape[1:])
    window[:above] = window[above + len(inside) :] = 0
    winograd.copy(core, window[above : above + len(inside)], inside)
    return window
