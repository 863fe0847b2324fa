"""What a VAE takes, measured once on meta tensors and scaled to any video: its own code, or a run of our layers."""

import inspect
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from anyreel.checkpoints import Component
from anyreel.kernels.winograd import SHARE_OF_PRODUCTS
from anyreel.optimize import convolutions
from anyreel.optimize.measure import Measurement, Meter, measure, remembered
from anyreel.platforms import Device
from anyreel.vae.strips import FAR, Layer, Span, Strip, TensorFormat, through

logger = logging.getLogger(__name__)

_SIDE = 16  # latent pixels
# In latent frames. A VAE that takes a few at a time has reached its peak by the first, and then grows by its results.
_SHORT, _LONG = 5, 9
_ENDLESS = 256  # more than any decoder reads before its fourth chunk
# For one that cannot be measured: a convolution's input and output and a copy of each, with so many channels.
_GUESSED_TENSORS, _GUESSED_WIDTH = 4, 256
# A rehearsal's frame is so large that whatever does not grow with the frame vanishes beside it.
_HEIGHT, _WIDTH = 1 << 12, 1 << 16
_WHOLE, _TALL = (-FAR, FAR), (_HEIGHT // 2, FAR)
# Thin strips give the offsets. The top one must still have rows after it has moved up through all the layers.
_TOP_ROWS, _BOTTOM_ROWS = 24, 8
_TOP, _BOTTOM = (-FAR, _TOP_ROWS), (_HEIGHT - _BOTTOM_ROWS, FAR)

#: For each size of frame in the layers that the Winograd kernel suits: its pixels for each latent one, and their share
#: of the VAE's products.
Suited = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Rates:
    """For each latent pixel of a frame, over the whole video."""

    peak: float  # bytes
    products: float  # the flops of convolutions and linear layers
    attention: float  # its flops, for each pair of such pixels
    own_tile: int | None = None  # the side of the tiles in which it works unasked
    packed: int = 0  # bytes, whatever the size: see `_packed`
    suited: Suited = ()
    is_rough: bool = False


def probe_vae(component: Component, method: str, length: int, factors: tuple[int, int], dtype: torch.dtype) -> Rates:
    """For `method`, "decode" or "encode", on `length` latent frames. `factors` are the VAE's `scale_factors`."""

    def probe(frames: int) -> Rates:
        key = "vae", component.class_name, json.dumps(component.config, sort_keys=True), method, frames, dtype
        return remembered(Rates, key, lambda: _probe(component, method, frames, factors, dtype))

    if length <= _SHORT:
        return probe(length)
    short, long = probe(_SHORT), probe(_LONG)
    steps = (length - _SHORT) / (_LONG - _SHORT)
    # Attention within frames grows with the length, and across frames with its square.
    is_across = long.attention > short.attention * (_LONG / _SHORT) ** 1.5
    return replace(
        long,
        peak=short.peak + steps * max(long.peak - short.peak, 0),
        products=short.products + steps * (long.products - short.products),
        attention=long.attention * (length / _LONG) ** (2 if is_across else 1),
    )


@dataclass(frozen=True)
class ChunkRates:
    """For each latent pixel of a frame, in one chunk of a long video. Growth is from one chunk to the next."""

    frames: int
    weights: int  # of the whole VAE
    pictures: float  # the bytes that the VAE's decoder gives in one call
    peak: float
    growth: float
    products: float
    attention: float  # for each pair of such pixels
    attention_growth: float
    own_tile: int | None
    packed: int
    suited: Suited


def probe_chunks(
    component: Component, chunks: Callable[..., Iterator[Tensor]], factors: tuple[int, int], dtype: torch.dtype
) -> ChunkRates:
    """For `chunks(vae, z)`. The first chunk may be short, and is still held while the second is made."""

    def probe() -> ChunkRates:
        vae, pixels = _on_meta(component, dtype), _SIDE**2
        own_tile, suited, marks, sizes = _prepare(vae, factors[1]), _count_suited(vae), [], []
        vae.decoder.register_forward_hook(lambda _, given, result: sizes.append(result.nbytes))
        z = torch.empty(1, vae.config.latent_channels, _ENDLESS, _SIDE, _SIDE, dtype=dtype, device="meta")
        timestep = [z.new_empty(1)] if vae.config.get("timestep_conditioning") else []
        with torch.inference_mode(), Meter() as meter:
            for chunk in islice(chunks(vae, z, *timestep), 4):
                marks.append(Measurement(meter.peak, **meter.operations))
                frames = chunk.shape[2]
        first, second, third, fourth = marks
        products = third.linear + third.convolution - second.linear - second.convolution
        return ChunkRates(
            frames,
            weights=sum(weight.nbytes for weight in vae.parameters()),
            pictures=sizes[-1] / pixels,
            peak=third.peak / pixels,
            growth=(fourth.peak - third.peak) / pixels,
            products=products / pixels,
            attention=first.attention / pixels**2,
            attention_growth=(third.attention - 2 * second.attention + first.attention) / pixels**2,
            own_tile=own_tile,
            packed=_packed(vae.decoder),
            suited=_shares(suited, fourth),
        )

    key = "vae chunks", component.class_name, json.dumps(component.config, sort_keys=True), dtype
    return remembered(ChunkRates, key, probe)


def routed_flops(rates: Rates | ChunkRates, at_once: int, device: Device, dtype: torch.dtype) -> tuple[float, float]:
    """The products for each latent pixel, in frames of `at_once` of them: in all, and by the Winograd kernel."""
    smallest = convolutions.smallest_winograd_frame(device, dtype)
    routed = rates.products * sum(share for scale, share in rates.suited if scale * at_once >= smallest)
    return rates.products - routed * (1 - SHARE_OF_PRODUCTS), routed * SHARE_OF_PRODUCTS


def takes_clips(vae: Any, time_factor: int) -> bool:
    """Whether its tensors are [batch, channels, frames, height, width]. Otherwise they have no frames."""
    return time_factor > 1 or any(isinstance(layer, nn.Conv3d) for layer in getattr(vae, "encoder", vae).modules())


def _probe(component: Component, method: str, frames: int, factors: tuple[int, int], dtype: torch.dtype) -> Rates:
    (time, space), vae = factors, _on_meta(component, dtype)
    pictures = 1 + (frames - 1) * time
    try:
        return _measured(vae, method, frames, pictures, factors, dtype)
    except Exception as error:  # A model's code can fail in any way on tensors that have no values.
        logger.info("%s.%s cannot be measured (%r), so its memory is a guess.", component.class_name, method, error)
        peak = _GUESSED_TENSORS * _GUESSED_WIDTH * pictures * space**2 * dtype.itemsize
        return Rates(peak, 2 * component.parameter_count * pictures * space, 0, is_rough=True)


def _on_meta(component: Component, dtype: torch.dtype) -> Any:
    from anyreel.checkpoints.loading import build_skeleton  # imports Diffusers

    vae = nn.Module.to(build_skeleton(component), "meta", dtype)
    for name, weight in vae.named_parameters():
        if not set(name.split(".")).isdisjoint(getattr(vae, "_keep_in_fp32_modules", None) or ()):
            weight.data = weight.data.float()
    return vae


def _prepare(vae: Any, space: int) -> int | None:
    """Make it ready to be measured on one tile. Returns the side of those in which it works unasked."""
    own_tile = vae.tile_sample_min_height // space if getattr(vae, "use_tiling", False) else None
    vae.use_tiling = False
    for layer in vae.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.register_forward_hook(_reorder)
    return own_tile


def _count_suited(vae: nn.Module) -> Counter[int]:
    """Gains the flops of the layers that the Winograd kernel suits as they run, by the pixels of their frames."""
    flops: Counter[int] = Counter()

    def count(layer: Any, _: object, output: Tensor) -> None:
        flops[output.shape[-2:].numel()] += 2 * output.numel() * layer.weight[0].numel()

    for layer in filter(convolutions.suits, vae.modules()):
        layer.register_forward_hook(count)
    return flops


def _shares(suited: Counter[int], work: Measurement) -> Suited:
    return tuple((pixels / _SIDE**2, flops / (work.linear + work.convolution)) for pixels, flops in suited.items())


def _measured(vae: Any, method: str, frames: int, pictures: int, factors: tuple[int, int], dtype: torch.dtype) -> Rates:
    (time, space), config = factors, vae.config
    own_tile, suited = _prepare(vae, space), _count_suited(vae)
    if method == "decode":
        channels = config.get("vq_embed_dim") or config.get("latent_channels") or config["z_dim"]
        length, side = frames, _SIDE
    else:
        channels, length, side = config.get("in_channels") or config.get("input_channels") or 3, pictures, _SIDE * space
    shape = (1, channels, length) if takes_clips(vae, time) else (length, channels)
    given = torch.empty(*shape, side, side, dtype=dtype, device="meta")
    # What the pipelines of Stable Video Diffusion and of LTX pass beside the latents.
    extra = {"num_frames": frames, "temb": given.new_empty(1) if config.get("timestep_conditioning") else None}
    call = getattr(vae, method)
    extra = {name: value for name, value in extra.items() if name in inspect.signature(call).parameters}
    work, pixels = measure(lambda: call(given, **extra)), _SIDE**2
    products, packed = (work.linear + work.convolution) / pixels, _packed(getattr(vae, f"{method}r", vae))
    return Rates(work.peak / pixels, products, work.attention / pixels**2, own_tile, packed, _shares(suited, work))


def _packed(model: nn.Module) -> int:
    """On a CPU, a convolution copies its weights into its kernel's layout at each call. This is the largest copy."""
    return max((weight.nbytes for weight in model.parameters() if weight.ndim > 3), default=0)


def _reorder(_: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
    """oneDNN and cuDNN hold a convolution's input and output a second time, in a layout of their own."""
    output.new_empty(inputs[0].numel() + output.numel())


@dataclass(frozen=True)
class _Run:
    measured: Measurement
    halos: list[int]  # the bytes that have been handed to the next strip by the time of each result


@dataclass(frozen=True, eq=False)
class Rehearsal:
    """`frames` frames of `channels` on their way through the layers that `build` makes. Sizes are the input's.

    Every tensor of a strip is as large as its width times its rows, give or take a few rows for each layer. So the
    peak is a line in the strip's height, with one offset for the top strip, one for the bottom, and one for the rest.
    """

    name: object  # its `repr` tells these layers from any others
    build: Callable[[TensorFormat], Sequence[Layer]]
    fmt: TensorFormat
    channels: int
    frames: int

    def weights(self) -> int:
        key = "vae weights", self.name, self._format_name
        return remembered(int, key, lambda: measure(lambda: self.build(self._on_meta)).peak)

    def peak(self, height: int, width: int, spans: Sequence[Span] = (_WHOLE,)) -> float:
        """The bytes that the largest of `spans` holds at once."""
        if len(spans) == 1:
            return self._run(_WHOLE).measured.peak * height * width / (_HEIGHT * _WIDTH)
        row = self._run(_TALL).measured.peak / (_HEIGHT // 2)
        top = self._run(_TOP).measured.peak - row * _TOP_ROWS
        bottom = self._run(_BOTTOM).measured.peak - row * _BOTTOM_ROWS
        between = (top + bottom) / 2  # What the top strip loses by moving up, the bottom one gains.
        peaks = [top + row * spans[0][1], bottom + row * (height - spans[-1][0])]
        peaks += [between + row * (stop - start) for start, stop in spans[1:-1]]
        return min(max(peaks), between + row * height) * width / _WIDTH

    def flops(self, height: int, width: int) -> tuple[float, float]:
        """All of them, and those that the Winograd kernel does."""
        work, share = self._run(_WHOLE).measured, height * width / (_HEIGHT * _WIDTH)
        products = work.linear + work.convolution + work.winograd
        return products * share + work.attention * share**2, work.winograd * share

    def halos(self, width: int, repeats: int) -> float:
        """The bytes that a strip hands to the next, if all that follows the first result happens `repeats` times."""
        halos = self._run(_BOTTOM).halos
        return (halos[0] + repeats * (halos[-1] - halos[0])) * width / _WIDTH

    def _run(self, span: Span) -> _Run:
        key = "vae layers", self.name, self._format_name, self.channels, self.frames, span
        return remembered(_Run, key, lambda: self._measure(span))

    def _measure(self, span: Span) -> _Run:
        layers, fmt = self._layers, self._on_meta
        handed_on: list[int] = []
        halos: list[int] = []

        def exchange(last: Tensor) -> Tensor | None:
            handed_on.append(last.nbytes)
            return None if span == _TOP else torch.empty_like(last)

        def run() -> None:
            rows = min(span[1], _HEIGHT) - max(span[0], 0)
            frames = (fmt.frame(self.channels, rows, _WIDTH) for _ in range(self.frames))
            strips = (Strip(frame, fmt, _HEIGHT, *span, None if span == _WHOLE else exchange) for frame in frames)
            halos.extend(sum(handed_on) for _ in through(layers, strips))

        return _Run(measure(run, target=self.fmt.target), halos)

    @cached_property
    def _layers(self) -> Sequence[Layer]:
        return self.build(self._on_meta)

    @property
    def _on_meta(self) -> TensorFormat:
        return replace(self.fmt, device=torch.device("meta"))

    @property
    def _format_name(self) -> object:
        return self.fmt.target, self.fmt.dtype, self.fmt.memory_format, self.fmt.convolution
