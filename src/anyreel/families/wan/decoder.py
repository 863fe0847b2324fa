"""Wan's last stage: latents to pictures, one at a time, in memory that does not grow with the video."""

import logging
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor, nn

from anyreel.errors import AnyreelError, SettingsError, UnsupportedError
from anyreel.families.wan import decoder_layers as layers
from anyreel.families.wan.convolutions import Storage
from anyreel.kernels.numerics import without_autocast
from anyreel.platforms import Device, resolve_device

logger = logging.getLogger(__name__)

_PLAIN_LAYERS = (nn.Conv2d, nn.Dropout, nn.Identity, nn.ModuleList, nn.Sequential, nn.SiLU)


class Decoder:
    """What `AutoencoderKLWan.decode` computes, from its own copy of the weights. Threads may share one."""

    @torch.no_grad()
    def __init__(self, vae: AutoencoderKLWan, device: Device) -> None:
        self.device = device
        memory_format = torch.channels_last if device.defaults().vae_channels_last else torch.contiguous_format
        self._storage = Storage(device.torch_device, vae.post_quant_conv.weight.dtype, memory_format)
        self._layers = list(_layers(vae, self._storage))
        self._channels, self._patch = vae.config.z_dim, vae.config.patch_size or 1
        self._statistics = vae.config.latents_mean, vae.config.latents_std

    def denormalise(self, latents: Tensor) -> Tensor:
        """The transformer's latents [..., channels, frames, h, w] on the scale that the VAE takes."""
        mean, std = (torch.tensor(values, device=latents.device).view(-1, 1, 1, 1) for values in self._statistics)
        return latents * std + mean

    def __call__(self, latents: Tensor) -> Iterator[Tensor]:
        """The pictures [height, width, 3] of one video's `latents` [channels, frames, h, w].

        They are in float32 at least, and in about [-1, 1]: not clamped, so that an overflow can still be seen.
        """
        if latents.ndim != 4 or len(latents) != self._channels or not latents.numel():
            raise SettingsError(
                f"The decoder takes latents of shape [{self._channels}, frames, height, width], "
                f"not {list(latents.shape)}."
            )
        return self._pictures(latents)

    def _pictures(self, latents: Tensor) -> Iterator[Tensor]:
        frames = layers.through(self._layers, (self._storage.copy(frame[None]) for frame in latents.unbind(1)))
        while True:
            # Entered for each picture, so that none of it holds while the caller's code runs.
            with (
                self.device.inference_mode(),
                without_autocast(self._storage.device),
                self.device.platform.without_convolution_search(),
            ):
                frame = next(frames, None)
            if frame is None:
                return
            patches = frame[0].unflatten(0, (-1, self._patch, self._patch))  # [colour, column, row, h, w]
            yield patches.permute(3, 2, 4, 1, 0).flatten(0, 1).flatten(1, 2)


def _layers(vae: AutoencoderKLWan, storage: Storage) -> Iterator[layers.Layer]:
    decoder, middle = vae.decoder, vae.decoder.mid_block
    yield layers.Stem(vae.post_quant_conv, decoder.conv_in, storage)
    yield layers.Residuals(middle.resnets[:1], storage)
    for attention, block in zip(middle.attentions, middle.resnets[1:], strict=True):
        yield layers.Attention(attention, storage)
        yield layers.Residuals([block], storage)
    for level in decoder.up_blocks:
        steps: list[layers.Layer] = [layers.Residuals(level.resnets, storage)]
        upsampler = level.upsampler if vae.config.is_residual else level.upsamplers and level.upsamplers[0]
        if upsampler is not None:
            if upsampler.mode == "upsample3d":
                steps.append(layers.DoubleTime(upsampler.time_conv, storage))
            steps.append(layers.DoubleSize(upsampler.resample[1], storage))
        bypass = getattr(level, "avg_shortcut", None)
        yield from steps if bypass is None else [layers.Bypassed(steps, bypass, storage)]
    yield layers.Head(decoder.norm_out, decoder.conv_out, storage)


def fits(vae: object) -> bool:
    """Whether `install` takes it. A subclass may decode in another way."""
    return type(vae) is AutoencoderKLWan


def install(vae: AutoencoderKLWan) -> None:
    """Make `vae.decode` use `Decoder`. Calling it again changes nothing.

    The weights are read at each call, so the VAE may still be moved, cast, reloaded, sliced or offloaded as a whole.
    Diffusers' own code runs, with one warning, for what only it can do: tiles, gradients, dropout, autocast,
    `torch.compile`, and layers that are hooked (as when offloaded one by one), quantized or replaced.
    """
    if not fits(vae):
        raise UnsupportedError(f"The fast decoder is for AutoencoderKLWan, not {type(vae).__name__}.")
    # `decode` keeps its offload hook and its slicing. Unlike a closure, a partial follows a copy of the VAE.
    vae._decode = partial(_decode, vae)


def _decode(vae: AutoencoderKLWan, z: Tensor, return_dict: bool = True) -> Any:
    if torch.compiler.is_compiling():
        return AutoencoderKLWan._decode(vae, z, return_dict)
    if obstacle := _obstacle(vae, z):
        _warn_once(f"Diffusers' own, slower Wan decoder runs, because {obstacle}.")
        return AutoencoderKLWan._decode(vae, z, return_dict)
    decoder = Decoder(vae, resolve_device(z.device))
    length = 1 + (z.shape[2] - 1) * 2 ** sum(vae.temperal_upsample[: len(vae.decoder.up_blocks) - 1])
    videos = None
    for video, latents in enumerate(z):
        for index, picture in enumerate(decoder(latents)):
            if videos is None:
                videos = z.new_empty(len(z), picture.shape[2], length, *picture.shape[:2])
            videos[video, :, index] = picture.clamp(-1, 1).permute(2, 0, 1)
    return DecoderOutput(sample=videos) if return_dict else (videos,)


def _obstacle(vae: AutoencoderKLWan, z: Tensor) -> str | None:
    """Why `Decoder` would not do what stock does with this call."""
    modules = [*vae.post_quant_conv.modules(), *vae.decoder.modules()]
    weights = [*vae.post_quant_conv.parameters(), *vae.decoder.parameters()]
    if z.ndim != 5 or not len(z):
        return "the latents are not a batch of videos"
    tile = (side // vae.spatial_compression_ratio for side in (vae.tile_sample_min_height, vae.tile_sample_min_width))
    if vae.use_tiling and any(side > most for side, most in zip(z.shape[3:], tile, strict=True)):
        return "tiling is on"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (z, *weights)):
        return "gradients are being recorded"
    if any(isinstance(module, nn.Dropout) and module.training and module.p for module in modules):
        return "dropout is on"
    if torch.amp.is_autocast_available(z.device.type) and torch.is_autocast_enabled(z.device.type):
        return "autocast is on"
    if not all(map(_is_stock, modules)) or any(type(weight) is not nn.Parameter for weight in weights):
        return "its layers are hooked, quantized or replaced"
    if any((weight.device, weight.dtype) != (z.device, z.dtype) for weight in weights):
        return "its weights and the latents differ in device or dtype"
    try:
        resolve_device(z.device)
    except AnyreelError:
        return f"anyreel does not know the device {z.device}"
    return None


def _is_stock(module: nn.Module) -> bool:
    known = type(module) in _PLAIN_LAYERS or type(module).__module__ == AutoencoderKLWan.__module__
    # The hooks of Accelerate and of Diffusers replace `forward` on the instance.
    return known and not ("forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks)


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
