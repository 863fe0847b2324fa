"""Activations of trained models on photographs, for testing kernels and quantizers on data with real outliers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# These ship inside scikit-image; its other photographs are downloads.
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class AttentionInput:
    """The arguments of one attention call, as `[batch, tokens, heads, head_dim]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float


@dataclass(frozen=True)
class LinearInput:
    """A linear layer and what it was called on."""

    name: str
    layer: nn.Linear
    x: Tensor


@dataclass
class Activations:
    """Calls in the order in which they were made."""

    attention: list[AttentionInput] = field(default_factory=list)
    linear: list[LinearInput] = field(default_factory=list)


class _RecordAttention(TorchFunctionMode):
    def __init__(self, calls: list[AttentionInput]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            names = ("query", "key", "value")
            named = dict(zip(names, args, strict=False)) | kwargs
            q, k, v = (named[name].detach().transpose(1, 2).contiguous() for name in names)
            self.calls.append(AttentionInput(q, k, v, named.get("scale") or q.shape[-1] ** -0.5))
        return func(*args, **kwargs)


@contextmanager
def capture(model: nn.Module) -> Iterator[Activations]:
    """Records the inputs of `model`'s linear layers, and of every SDPA call in this thread (without its mask)."""
    seen = Activations()
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}

    def record(layer: nn.Linear, args: tuple[Tensor, ...]) -> None:
        seen.linear.append(LinearInput(names[layer], layer, args[0].detach()))

    with ExitStack() as stack, torch.no_grad(), _RecordAttention(seen.attention):
        for layer in names:
            stack.enter_context(layer.register_forward_pre_hook(record))
        yield seen


def photograph(name: str, size: int) -> Tensor:
    """The central square of a photograph, from 0 to 1: `[1, 3, size, size]`."""
    if name not in PHOTOGRAPHS:
        raise ValueError(f"No photograph is called {name!r}. Choose from: {', '.join(PHOTOGRAPHS)}.")
    image = ImageOps.fit(Image.fromarray(getattr(skimage.data, name)()), (size, size), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255


def dinov2(name: str = "astronaut", size: int = 518) -> Activations:
    """`facebook/dinov2-small`: 12 layers, 6 heads of 64; a class token, then `(size // 14)²` patches row by row."""
    from transformers import Dinov2Model

    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (_IMAGENET_MEAN, _IMAGENET_STD))
    pixels = (photograph(name, size) - mean) / std
    model = Dinov2Model.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa").requires_grad_(False)
    with capture(model) as seen:
        model(pixels)
    return seen


def ddpm(name: str = "chelsea", timestep: int = 500, seed: int = 0) -> Activations:
    """`google/ddpm-cifar10-32` on a noised photograph: one head of 256, over 256 tokens (16 in the middle block)."""
    from diffusers import DDPMScheduler, UNet2DModel

    repository = "google/ddpm-cifar10-32"
    clean = photograph(name, 32) * 2 - 1
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(seed))
    noisy = DDPMScheduler.from_pretrained(repository).add_noise(clean, noise, torch.tensor([timestep]))
    model = UNet2DModel.from_pretrained(repository).requires_grad_(False)
    with capture(model) as seen:
        model(noisy, timestep)
    return seen
