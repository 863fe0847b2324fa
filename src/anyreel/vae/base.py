"""What every decoder and encoder offers, and the default of each: the VAE's own code, whole or in Diffusers' tiles."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from anyreel.checkpoints import Component
from anyreel.errors import SettingsError
from anyreel.kernels.numerics import without_autocast
from anyreel.media.store import IN_MEMORY_BYTES
from anyreel.parallel.group import ProcessGroup
from anyreel.platforms import Device
from anyreel.vae.probing import probe_vae, routed_flops
from anyreel.vae.strips import HALO_ROWS

Size = tuple[int, int, int]  # frames, height and width
OnProgress = Callable[[float], object]  # is given the share done, and may raise to stop the work

SMALLEST_TILE = 4
# Diffusers' tiles, in latent pixels. The small ones are offered only where they cover so many pixels of the picture.
_TILES, _SMALL_TILES, _FEWEST_TILE_PIXELS = (64, 32), (16, 8), 256
# A frame in float32, the pieces that it is joined from, and its conversion to bytes.
PICTURE_COPIES = 4
# What a convolution library keeps for itself.
_LIBRARY_BYTES = 60 * 2**20
# glibc serves blocks of up to 32 MB from a heap that keeps its holes, and has more where sizes change from pass
# to pass. benchmarks/decode_memory.py checks this allowance.
_HOLES_SHARE, _HOLES_SHARE_IN_PASSES, _MOST_HOLES = 1 / 4, 1 / 2, 10 * 32 * 2**20


@dataclass(frozen=True)
class DecodePlan:
    """`DecodePlan()` takes whole frames. Both sizes count latent pixels."""

    #: The height of a strip. Strips give the same pictures as whole frames, in about the same time.
    rows: int | None = None
    #: The side of a tile. Tiles overlap by a quarter and are blended, which changes the pictures.
    tile: int | None = None

    def __post_init__(self) -> None:
        if self.rows is not None and self.rows < HALO_ROWS:
            raise SettingsError(f"A strip needs at least {HALO_ROWS} latent rows, not {self.rows}.")
        if self.tile is not None and self.tile < SMALLEST_TILE:
            raise SettingsError(f"A tile needs a side of at least {SMALLEST_TILE} latent pixels, not {self.tile}.")

    @property
    def exact(self) -> bool:
        return self.tile is None

    def describe(self) -> str:
        strips = f"strips of {self.rows} latent rows"
        if self.tile is None:
            return f"exact {strips}" if self.rows else "whole frames"
        return f"blended tiles of {self.tile}×{self.tile} latent pixels" + (f", in {strips}" if self.rows else "")


@dataclass(frozen=True)
class Cost:
    """For one video on one rank. All but the flops are bytes."""

    weights: int
    working: int  # the peak on the device, beside the weights and the input
    host: int  # what waits for a later pass in host memory
    scratch: int  # what waits for a later pass in all: in a temporary file, if it is more than `host`
    flops: int
    winograd_flops: int  # the part of `flops` that the Winograd kernel does
    tensors: int  # the part of `working` that tensors hold. The rest is the kernels' and the allocator's.
    is_rough: bool = False  # The VAE could not be measured, and this is a guess.

    @classmethod
    def on(
        cls,
        device: Device | None,
        weights: int,
        tensors: float,
        flops: float,
        winograd_flops: float = 0,
        *,
        scratch: int = 0,
        workspace: int = 0,
        packed: int = 0,
    ) -> "Cost":
        """With what `device`, or else any device, holds beside the tensors."""
        has_heap = device is None or device.torch_device.type == "cpu"
        holes = min(tensors * (_HOLES_SHARE_IN_PASSES if scratch else _HOLES_SHARE), _MOST_HOLES) if has_heap else 0
        working = int(tensors + holes) + workspace + packed * has_heap + _LIBRARY_BYTES
        host = scratch if scratch <= IN_MEMORY_BYTES else 0
        return cls(weights, working, host, scratch, int(flops), int(winograd_flops), int(tensors))


class _Half:
    """One half of a VAE. A subclass for a VAE's class does the same in less time or memory."""

    #: None if it runs on the VAE itself, whose weights the caller keeps on the device. Otherwise it copies the weights,
    #: so the VAE can be loaded without these modules, and then dropped.
    skips: ClassVar[tuple[str, ...] | None] = None

    def __init__(self, vae: Any, device: Device) -> None:
        self.device, self._vae = device, vae

    def _call(self, method: str, how: DecodePlan, on_progress: OnProgress, /, *args: Any, **kwargs: Any) -> Any:
        vae, device, cast = self._vae, self.device, partial(self._cast, dtype=self._vae.dtype)
        on_progress(0.0)
        with torch.no_grad(), device.platform.without_convolution_search(), _tiled(vae, how.tile):
            # Through the class, since the instance's method may be a wrapper that leads back here.
            result = getattr(type(vae), method)(vae, *map(cast, args), **{k: cast(v) for k, v in kwargs.items()})
        on_progress(1.0)
        return result if isinstance(result, Tensor) else result[0]

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        """Most pipelines assume that the VAE shares the denoiser's dtype."""
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return value.to(self.device.torch_device, dtype) if is_float else value


class Decoder(_Half):
    """Decodes with the VAE's own code."""

    has_strips: ClassVar[bool] = False

    @property
    def kernels(self) -> dict[str, str]:
        """For the report, where the layers are our own."""
        return {}

    @classmethod
    def options(cls, component: Component, size: Size, ranks: int) -> list[DecodePlan]:
        """The ways to decode a video of `size` pixels, from the fastest to the smallest. Exact ones come first."""
        from anyreel.checkpoints.loading import component_class  # imports Diffusers

        if not hasattr(component_class(component), "tiled_decode"):
            return [DecodePlan()]
        space = scale_factors(component.config)[1]
        tiles = (*_TILES, *(tile for tile in _SMALL_TILES if tile * space >= _FEWEST_TILE_PIXELS))
        return [DecodePlan(), *(DecodePlan(tile=tile) for tile in tiles if tile * space < max(size[1:]))]

    @classmethod
    def cost(
        cls, component: Component, size: Size, device: Device, dtype: torch.dtype, how: DecodePlan, ranks: int
    ) -> Cost:
        """What `frames` takes for a video of `size` pixels."""
        return _stock_cost(component, "decode", size, device, dtype, how)

    def decode(
        self, z: Tensor, how: DecodePlan, group: ProcessGroup, on_progress: OnProgress, *args: Any, **kwargs: Any
    ) -> Tensor:
        """What `vae.decode(z, *args, **kwargs).sample` gives. Every rank of `group` calls this, and gets it all."""
        sample: Tensor = self._call("decode", how, on_progress, z, *args, **kwargs)
        return sample

    def frames(
        self, z: Tensor, how: DecodePlan, group: ProcessGroup, on_progress: OnProgress, *args: Any, **kwargs: Any
    ) -> Iterator[Tensor]:
        """The frames [3, height, width] of a batch of one video, as they are made."""
        sample = self.decode(z, how, group, on_progress, *args, **kwargs)
        # A VAE for pictures takes the frames of a video as its batch.
        yield from sample[0].unbind(1) if sample.ndim == 5 else sample


class StreamingDecoder(Decoder):
    """Makes one frame after another. Threads may share one that has its own copy of the weights."""

    clamps: ClassVar[bool] = True  # whether the VAE's own `decode` clamps to [-1, 1]
    dtype: torch.dtype
    _channels: int  # of the latents
    _time: int  # frames for each latent frame after the first

    def length(self, latent_frames: int) -> int:
        return 1 + (latent_frames - 1) * self._time

    def decode(
        self, z: Tensor, how: DecodePlan, group: ProcessGroup, on_progress: OnProgress, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._check(z, max(len(z), 1))
        videos, length = None, self.length(z.shape[2])
        for video, (latents, own, named) in enumerate(one_by_one(z, args, kwargs)):
            frames = self.frames(latents, how, group, part_of(on_progress, video, len(z)), *own, **named)
            for index, frame in enumerate(frames):
                if videos is None:
                    shape = len(z), len(frame), length, *frame.shape[1:]
                    videos = torch.empty(shape, dtype=self.dtype, device=frame.device)
                videos[video, :, index] = frame.clamp(-1, 1) if self.clamps else frame
        assert videos is not None
        return videos

    def frames(
        self, z: Tensor, how: DecodePlan, group: ProcessGroup, on_progress: OnProgress, *args: Any, **kwargs: Any
    ) -> Iterator[Tensor]:
        """In float32 at least, and not clamped to [-1, 1], so that an overflow can still be seen."""
        self._check(z, 1)
        return in_inference_mode(self._stream(z[0], how, group, on_progress), self.device)

    def _stream(
        self, latents: Tensor, how: DecodePlan, group: ProcessGroup, on_progress: OnProgress
    ) -> Iterator[Tensor]:
        raise NotImplementedError

    def _check(self, z: Tensor, batch: int) -> None:
        if z.ndim != 5 or z.shape[:2] != (batch, self._channels) or not z.numel():
            raise SettingsError(
                f"The decoder takes latents of shape [{batch}, {self._channels}, frames, height, width], "
                f"not {list(z.shape)}."
            )


class Encoder(_Half):
    """Encodes with the VAE's own code."""

    @classmethod
    def cost(
        cls, component: Component, size: Size, device: Device, dtype: torch.dtype, how: DecodePlan, given: int
    ) -> Cost:
        """What `encode` takes for a clip of `size` pixels, in which all frames after the first `given` are zeros."""
        return _stock_cost(component, "encode", size, device, dtype, how)

    def encode(
        self, x: Tensor, how: DecodePlan, on_progress: OnProgress, length: int | None = None, **kwargs: Any
    ) -> Any:
        """What `vae.encode(x, return_dict=False)[0]` gives, with each clip followed by zeros up to `length` frames."""
        if length is not None and x.ndim == 5:
            x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, length - x.shape[2]))
        return self._call("encode", how, on_progress, x, **kwargs)


def scale_factors(config: Mapping[str, Any]) -> tuple[int, int]:
    """The frames for each latent frame after the first, and the pixels along each side of a latent one."""
    levels = config.get("block_out_channels") or config.get("encoder_block_out_channels") or config.get("dim_mult")
    time, space = 1 << sum(config.get("temperal_downsample") or ()), 1 << (len(levels or [None]) - 1)
    if (scaling := config.get("spatio_temporal_scaling")) is not None:  # LTX
        time, space = (config.get(patch, 1) << sum(scaling) for patch in ("patch_size_t", "patch_size"))
    elif config.get("is_residual") and config.get("patch_size"):  # Wan2.2
        space *= config["patch_size"]
    for listed in ("{}_downsample_factors", "{}_expansions"):  # MiniMax-H3, Mochi
        if listed.format("spatial") in config:
            time, space = (math.prod(config[listed.format(axis)]) for axis in ("temporal", "spatial"))
    return (
        int(config.get("temporal_compression_ratio") or config.get("scale_factor_temporal") or time),
        int(config.get("spatial_compression_ratio") or config.get("scale_factor_spatial") or space),
    )


def latent_size(size: Size, time: int, space: int) -> Size:
    return math.ceil((size[0] - 1) / time) + 1, math.ceil(size[1] / space), math.ceil(size[2] / space)


def one_by_one(z: Tensor, args: Any, kwargs: Any) -> Iterator[tuple[Tensor, Any, Any]]:
    """The arguments of `vae.decode` for each video of a batch. Some decoders take a timestep for each."""

    def own(index: int, value: Tensor) -> Tensor:
        return value[index : index + 1] if value.shape[:1] == z.shape[:1] else value

    return (tree_map_only(Tensor, partial(own, index), (z, args, kwargs)) for index in range(len(z)))


def part_of(on_progress: OnProgress, index: int, count: int) -> OnProgress:
    """Reports the progress of one of `count` equal parts as that of the whole."""
    return lambda share: on_progress((index + share) / count)


def in_inference_mode(frames: Iterator[Tensor], device: Device) -> Iterator[Tensor]:
    """`frames`, each computed without gradients, autocast or a search for the best convolution."""
    while True:
        # Entered for each frame, so that none of it holds while the caller's code runs.
        with (
            device.inference_mode(),
            without_autocast(device.torch_device),
            device.platform.without_convolution_search(),
        ):
            frame = next(frames, None)
        if frame is None:
            return
        yield frame


@contextmanager
def _tiled(vae: Any, tile: int | None) -> Iterator[None]:
    """Diffusers' own blended tiles, of `tile` latent pixels. Each class has some of these attributes."""
    if tile is None:
        yield
        return
    before = {name: value for name, value in vars(vae).items() if "tile" in name or "tiling" in name}
    settings: dict[str, float] = {f"tile_overlap_factor{axis}": 1 / 4 for axis in ("", "_height", "_width")}
    for unit, pixels in (("latent", 1), ("sample", scale_factors(vae.config)[1])):
        for axis in ("size", "height", "width"):
            settings[f"tile_{unit}_min_{axis}"] = tile * pixels
            settings[f"tile_{unit}_stride_{axis}"] = (tile - tile // 4) * pixels
    try:
        vae.enable_tiling()
        vars(vae).update({name: value for name, value in settings.items() if name in before})
        yield
    finally:
        vars(vae).update(before)


def _stock_cost(
    component: Component, method: str, size: Size, device: Device, dtype: torch.dtype, how: DecodePlan
) -> Cost:
    factors = scale_factors(component.config)
    length, *sides = latent_size(size, *factors)
    rates = probe_vae(component, method, length, factors, dtype)
    tile = how.tile or rates.own_tile or max(sides)
    at_once = covered = math.prod(min(side, tile) for side in sides)  # latent pixels
    tensors, video = rates.peak * at_once, 3 * math.prod(size) * dtype.itemsize
    if tile < max(sides):
        starts = [range(0, side, tile - tile // 4) for side in sides]
        covered = math.prod(sum(min(tile, side - at) for at in row) for side, row in zip(sides, starts, strict=True))
        if method == "decode":  # All tiles are kept, joined into rows, and joined again.
            tensors = video * covered / math.prod(sides) + max(tensors, video)
    tensors += video  # It is cast to be encoded, or joined from its decoded parts.
    if method == "decode":
        tensors += PICTURE_COPIES * 3 * size[1] * size[2] * torch.float32.itemsize
    products, by_winograd = routed_flops(rates, at_once, device, dtype)
    flops = covered * (products + rates.attention * at_once), covered * by_winograd
    cost = Cost.on(device, component.parameter_count * dtype.itemsize, tensors, *flops, packed=rates.packed)
    return replace(cost, is_rough=rates.is_rough)
