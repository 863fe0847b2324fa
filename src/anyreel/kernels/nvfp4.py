"""Attention with NVFP4's rounding but float32's speed, for quantization-aware training and for checking fp4 kernels.

Q, K and V are rounded in groups of channels, and exp(logit − running maximum) in groups of keys. The softmax's
denominator is not rounded. Gradients pass straight through each rounding.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from anyreel.kernels.portable import tiled_attention
from anyreel.kernels.protocol import Kernel, Needs
from anyreel.kernels.registry import FEATURES
from anyreel.kernels.tables import BlockTable

GROUP = 16  # values that share a scale
KEY_TILE = 32  # keys between updates of the running maximum


class Nvfp4Emulation(Kernel):
    needs = Needs(precisions=("fp4",), features=tuple(FEATURES))
    automatic = False  # whoever asks for fp4 alone wants speed

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        key_bias: Tensor | None,
        table: BlockTable | None,
        precision: str,
        return_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        rounded_q, rounded_k, rounded_v = (round_to_nvfp4(x) for x in (q, k, v))
        attend_tiles = partial(_attend_tiles, scale=scale)
        out, lse = tiled_attention(rounded_q, rounded_k, rounded_v, key_bias, table, attend_tiles, return_lse)
        return out.to(q.dtype), lse


def round_to_nvfp4(x: Tensor) -> Tensor:
    """The nearest NVFP4 values, as float32: E2M1 numbers, each 16 along the last axis times one E4M3 scale."""
    x = x.float()
    groups = pad(x.detach(), (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    scale = _round(groups.abs().amax(-1, keepdim=True) / 6, mantissa_bits=3, least_normal=2**-6, greatest=448)
    values = _round(groups / scale.masked_fill(scale == 0, 1), mantissa_bits=1, least_normal=1, greatest=6)
    return (values * scale).flatten(-2)[..., : x.shape[-1]] + (x - x.detach())


def _round(x: Tensor, mantissa_bits: int, least_normal: float, greatest: float) -> Tensor:
    """To the nearest value of a small floating-point format, ties to even, saturating. It needs no float8 dtype."""
    x = x.clamp(-greatest, greatest)
    power_of_two = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power_of_two.clamp_min(least_normal) / (1 << mantissa_bits)
    return (x / step).round() * step


def _attend_tiles(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    keys = k.shape[1]
    scores = pad(q @ k.mT * scale + bias[:, None], (0, -keys % KEY_TILE), value=-math.inf)
    scores = scores.unflatten(-1, (-1, KEY_TILE))
    running = scores.detach().amax(-1, keepdim=True).cummax(-2).values
    peak = running[..., -1, :]
    blind = peak == -math.inf
    weights = (scores - running.masked_fill(running == -math.inf, 0)).exp()
    rescale = (running - peak.masked_fill(blind, 0)[..., None]).exp()
    total = (weights * rescale).sum((-2, -1))[..., None].masked_fill(blind, 1)
    out = (round_to_nvfp4(weights) * rescale).flatten(-2)[..., :keys] @ v
    return out / total, (peak + total.log())[..., 0]


KERNEL = Nvfp4Emulation()
