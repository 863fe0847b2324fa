"""Wan's last stage: latents to frames, a few at a time."""

from collections.abc import Iterator
from typing import Any

import torch


def decode(vae: Any, latents: torch.Tensor) -> Iterator[torch.Tensor]:
    """For each frame of `latents` [1, channels, frames, h, w], its pictures [n, height, width, 3] in about [0, 1].

    `AutoencoderKLWan.decode` would hold the whole video, and keep its cache on the module.
    """
    mean, std = (
        torch.tensor(values, device=vae.device).view(1, -1, 1, 1, 1)
        for values in (vae.config.latents_mean, vae.config.latents_std)
    )
    features = vae.post_quant_conv((latents.to(vae.device) * std + mean).to(vae.dtype))
    history = [None] * sum(isinstance(layer, torch.nn.Conv3d) for layer in vae.decoder.modules())
    for index, frame in enumerate(features.split(1, dim=2)):
        pictures = vae.decoder(frame, feat_cache=history, feat_idx=[0], first_chunk=index == 0)
        yield pictures[0].permute(1, 2, 3, 0).float() * 0.5 + 0.5
