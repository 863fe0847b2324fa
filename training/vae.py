"""The VAE. Its decoder learns to invert the formula in `clips.to_latents`, and its encoder to reproduce it."""

import math
import random
from dataclasses import replace

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock, WanResample, WanResidualBlock
from torch import Tensor, nn

from quality.prompts import DIRECTIONS
from training import clips
from training.loop import Stage

_LOG_VARIANCE = -12.0
# Batches as (clips, frames, pixels a side), and how often each is drawn. The rare long and wide ones let the causal
# convolutions and the mid-block attention meet what they will meet at full size. A batch of one would take
# torch's slow convolution.
_BATCHES = {(6, 5, 32): 8, (4, 9, 32): 6, (2, 17, 32): 2, (2, 29, 32): 1, (2, 9, 64): 2, (2, 5, 128): 0.4}


@torch.no_grad()
def build_vae(seed: int) -> AutoencoderKLWan:
    """A VAE whose residual branches start at zero and whose two 1×1 convolutions, never trained, only rescale."""
    torch.manual_seed(seed)
    vae = AutoencoderKLWan(base_dim=8, num_res_blocks=1, latents_mean=clips.LATENTS_MEAN, latents_std=clips.LATENTS_STD)
    for module in vae.modules():
        if isinstance(module, WanResidualBlock | WanAttentionBlock):
            last = module.conv2 if isinstance(module, WanResidualBlock) else module.proj
            last.weight.zero_()
            last.bias.zero_()
    mean, std = torch.tensor(clips.LATENTS_MEAN), torch.tensor(clips.LATENTS_STD)
    vae.quant_conv.weight.copy_(F.pad(std, (0, len(std))).diag()[..., None, None, None])
    vae.quant_conv.bias.copy_(F.pad(mean, (0, len(mean)), value=_LOG_VARIANCE))
    vae.post_quant_conv.weight.copy_((1 / std).diag()[..., None, None, None])
    vae.post_quant_conv.bias.copy_(-mean / std)
    return vae


def decode(decoder: nn.Module, latents: Tensor) -> Tensor:
    """The stock decoder on normalised latents, over all frames at once and without the final clamp."""
    x = decoder.mid_block(decoder.conv_in(latents))
    for block in decoder.up_blocks:
        for resnet in block.resnets:
            x = resnet(x)
        for upsampler in block.upsamplers or ():
            if upsampler.mode == "upsample3d":
                doubled = upsampler.time_conv(x[:, :, 1:]).unflatten(1, (2, -1)).permute(0, 2, 3, 1, 4, 5)
                x = torch.cat([x[:, :, :1], doubled.flatten(2, 3)], dim=2)
            x = upsampler(x)
    return decoder.conv_out(F.silu(decoder.norm_out(x)))


def encode(encoder: nn.Module, pixels: Tensor) -> Tensor:
    """The stock encoder's mean, normalised, over all frames at once."""
    x = encoder.conv_in(pixels)
    for layer in encoder.down_blocks:
        x = layer(x)
        if isinstance(layer, WanResample) and layer.mode == "downsample3d":
            x = torch.cat([x[:, :, :1], layer.time_conv(x)], dim=2)
    return encoder.conv_out(F.silu(encoder.norm_out(encoder.mid_block(x)))).chunk(2, dim=1)[0]


def _crop(rng: random.Random, frames: int, size: int) -> clips.Clip:
    """A clip seen through a window that its outline passes through, more often than not."""
    clip = clips.random_clip(rng, frames)
    if size == clips.SIZE:
        return clip
    angle, distance = rng.uniform(0, 2 * math.pi), clip.radius * rng.uniform(0.3, 1.6)
    dx, dy = (step * clips.SPEED * (frames - 1) / 2 for step in DIRECTIONS[clip.scene.direction])
    return replace(clip, x=size / 2 + distance * math.cos(angle) - dx, y=size / 2 + distance * math.sin(angle) - dy)


def _batch(rng: random.Random) -> tuple[Tensor, Tensor]:
    """Pixels and their normalised latents."""
    [(count, frames, size)] = rng.choices(list(_BATCHES), list(_BATCHES.values()))
    crops = [_crop(rng, frames, size) for _ in range(count)]
    drawn = [(clips.coverage(crop, size), crop.scene.colour) for crop in crops]
    pixels = torch.stack([clips.to_pixels(*each) for each in drawn])
    return pixels, clips.normalise(torch.stack([clips.to_latents(*each) for each in drawn]))


class _HalfStage(Stage):
    muon_rate = 0.015
    adam_rate = 0.006

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # Channels last takes a quarter off the time of a step.
        for module in model.modules():
            if isinstance(module, nn.Conv3d):
                module.to(memory_format=torch.channels_last_3d)
            elif isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)

    def takes_muon(self, name: str) -> bool:
        return name.endswith("weight") and "conv_out" not in name


class DecoderStage(_HalfStage):
    def __init__(self, seed: int) -> None:
        super().__init__(build_vae(seed).decoder)

    def loss(self, rng: random.Random, progress: float) -> Tensor:
        pixels, latents = _batch(rng)
        # The transformer's latents are never exact.
        latents = latents + 0.25 * torch.rand(len(latents), 1, 1, 1, 1) * torch.randn_like(latents)
        return F.smooth_l1_loss(decode(self.model, latents), pixels, beta=0.1)


class EncoderStage(_HalfStage):
    def __init__(self, seed: int) -> None:
        super().__init__(build_vae(seed).encoder)

    def loss(self, rng: random.Random, progress: float) -> Tensor:
        pixels, latents = _batch(rng)
        return F.mse_loss(encode(self.model, pixels), latents)
