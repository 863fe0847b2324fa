"""Video decoders that run the VAE's own modules on a few frames at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from anyreel.checkpoints import Component
from anyreel.kernels.numerics import widened
from anyreel.parallel.group import ProcessGroup
from anyreel.platforms import Device
from anyreel.vae.base import (
    PICTURE_COPIES,
    Cost,
    DecodePlan,
    Decoder,
    OnProgress,
    Size,
    StreamingDecoder,
    in_inference_mode,
    latent_size,
    scale_factors,
)
from anyreel.vae.carrying import Carry
from anyreel.vae.passes import SpillFile, in_tiles, tile_starts
from anyreel.vae.probing import probe_chunks, routed_flops

_PIXEL_BYTES = 3 * torch.float32.itemsize
# Beside its tiles, a chunk is held as rows, as a whole, and as the pictures of the one before.
_STITCHED_COPIES = 3


class ChunkedDecoder(StreamingDecoder):
    """Each rank decodes by itself."""

    clamps = False

    def __init__(self, vae: Any, device: Device) -> None:
        super().__init__(vae, device)
        self.dtype, self._channels = next(vae.decoder.parameters()).dtype, vae.config.latent_channels

    @staticmethod
    def chunks(vae: Any, z: Tensor, *args: Any, **kwargs: Any) -> Iterator[Tensor]:
        """The parts in time of `vae.decode(z, *args, **kwargs).sample`."""
        raise NotImplementedError

    @classmethod
    def cost(
        cls, component: Component, size: Size, device: Device, dtype: torch.dtype, how: DecodePlan, ranks: int
    ) -> Cost:
        factors = scale_factors(component.config)
        rates, (_, *sides) = probe_chunks(component, cls.chunks, factors, dtype), latent_size(size, *factors)
        tile, chunks = how.tile or rates.own_tile or max(sides), size[0] / rates.frames
        tiles, at_once = _tiles(sides, tile)
        tensors = (rates.peak + rates.growth * chunks) * at_once + PICTURE_COPIES * _PIXEL_BYTES * size[1] * size[2]
        if rates.own_tile and tiles > 1:
            tensors += rates.pictures * (tiles * at_once + _STITCHED_COPIES * math.prod(sides))
        attention = rates.attention + rates.attention_growth * (chunks - 1) / 2
        pixels, (products, by_winograd) = tiles * at_once * chunks, routed_flops(rates, at_once, device, dtype)
        flops = pixels * (products + attention * at_once), pixels * by_winograd
        scratch = _scratch(size[0], sides, factors[1], how)
        return Cost.on(device, rates.weights, tensors, *flops, scratch=scratch, packed=rates.packed)

    def frames(
        self, z: Tensor, how: DecodePlan, group: ProcessGroup, on_progress: OnProgress, *args: Any, **kwargs: Any
    ) -> Iterator[Tensor]:
        self._check(z, 1)
        z, args, kwargs = tree_map(lambda value: self._cast(value, self.dtype), (z, args, kwargs))
        length, done = self.length(z.shape[2]), 0
        tiles, _ = _tiles(z.shape[3:], how.tile or max(z.shape[3:]))

        def whole(latents: Tensor) -> Iterator[Tensor]:
            nonlocal done
            for chunk in self.chunks(self._vae, latents[None], *args, **kwargs):
                done += chunk.shape[2]
                on_progress(done / (tiles * length))
                yield from map(widened, chunk.unbind(2))

        def stream() -> Iterator[Tensor]:
            with SpillFile(_scratch(length, z.shape[3:], scale_factors(self._vae.config)[1], how)) as spill:
                for frame in in_tiles(whole, z[0], how.tile, spill) if how.tile and tiles > 1 else whole(z[0]):
                    yield frame[0]

        return in_inference_mode(stream(), self.device)


class Ltx2Decoder(ChunkedDecoder):
    """One that draws noise takes the video whole: chunks would draw other noise."""

    @staticmethod
    def chunks(vae: Any, z: Tensor, temb: Tensor | None = None, causal: bool | None = None) -> Iterator[Tensor]:
        decoder = vae.decoder
        if _draws_noise(vae.config):
            return iter([decoder(z, temb, causal=causal)])
        carry = Carry(decoder, looks_ahead=not (causal or decoder.is_causal))
        carry.residuals(block for block in decoder.modules() if hasattr(block, "norm1"))
        carry.upsamplers(_upsamplers(decoder))
        return carry.chunks(z, temb, causal=True)

    def length(self, latent_frames: int) -> int:
        decoder = self._vae.decoder
        stride: int = math.prod(block.stride[0] for block in _upsamplers(decoder))
        return (1 + (latent_frames - 1) * stride) * int(decoder.patch_size_t)

    @classmethod
    def cost(cls, component: Component, *args: Any, **kwargs: Any) -> Cost:
        cost = Decoder.cost if _draws_noise(component.config) else super().cost
        return cost(component, *args, **kwargs)


class HunyuanVideo15Decoder(ChunkedDecoder):
    """Its attention sees all earlier frames, so their keys and values stay, at the latents' size."""

    @staticmethod
    def chunks(vae: Any, z: Tensor) -> Iterator[Tensor]:
        carry = Carry(vae.decoder)
        carry.attentions(vae.decoder.mid_block.attentions)
        carry.upsamplers(block for block in _upsamplers(vae.decoder) if block.add_temporal_upsample)
        return carry.chunks(z)

    def length(self, latent_frames: int) -> int:
        doublings: int = sum(bool(block.add_temporal_upsample) for block in _upsamplers(self._vae.decoder))
        return 1 + (latent_frames - 1 << doublings)


class MiniMaxH3Decoder(ChunkedDecoder):
    """The VAE itself works in tiles, and in clips that it cross-fades. It is handed one clip at a time."""

    @staticmethod
    def chunks(vae: Any, z: Tensor) -> Iterator[Tensor]:
        step, tail = vae.tokens_chunk_size, None
        for start in range(0, max(z.shape[2] - vae.token_overlap, 1), step):
            # Through the class, since the instance's method may be a wrapper that leads back here.
            clip = type(vae).decode(vae, z[:, :, start : start + step + vae.token_overlap]).sample
            if tail is not None:
                clip = vae._blend(tail, clip, vae.frame_overlap, dim=2)
            tail = clip[:, :, vae.config.clip_length :]
            yield clip[:, :, : vae.config.clip_length]
        assert tail is not None
        yield tail

    def length(self, latent_frames: int) -> int:
        vae = self._vae  # The first latent frame of each clip stands for fewer pictures.
        clips = math.ceil(latent_frames / vae.tokens_chunk_size)
        return int(latent_frames * vae.temporal_compression_ratio - clips * vae.frame_pre_padding)


DECODERS: dict[str, type[Decoder]] = {
    "AutoencoderKLLTX2Video": Ltx2Decoder,
    "AutoencoderKLHunyuanVideo15": HunyuanVideo15Decoder,
    "AutoencoderKLMiniMaxH3": MiniMaxH3Decoder,
}


def _upsamplers(decoder: Any) -> list[Any]:
    return [block for level in decoder.up_blocks for block in level.upsamplers or ()]


def _draws_noise(config: Mapping[str, Any]) -> bool:
    return bool(torch.tensor(config.get("decoder_inject_noise", False), device="cpu").any())


def _tiles(sides: Sequence[int], tile: int) -> tuple[int, int]:
    """How many there are, and the latent pixels of each."""
    return math.prod(len(tile_starts(side, tile)) for side in sides), math.prod(min(side, tile) for side in sides)


def _scratch(frames: int, sides: Sequence[int], space: int, how: DecodePlan) -> int:
    """The bytes of all tiles but the last."""
    tiles, pixels = _tiles(sides, how.tile or max(sides))
    return (tiles - 1) * frames * pixels * space**2 * _PIXEL_BYTES
