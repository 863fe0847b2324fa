"""What one request takes, for any model: weights from headers, and each stage's work as measured on meta tensors."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from anyreel import vae
from anyreel.checkpoints import Component
from anyreel.engine.memory.budget import Peak
from anyreel.engine.memory.probing import Prober
from anyreel.engine.memory.sizes import ModelSize, PlacedModel, count_weights, size_of, width_of
from anyreel.kernels import kernel_workspace, pool
from anyreel.media.store import IN_MEMORY_BYTES
from anyreel.models.base import Model
from anyreel.optimize.measure import Measurement
from anyreel.optimize.options import COMMONEST_SIZES
from anyreel.platforms import Device
from anyreel.runtime.encoders import CACHE_BYTES
from anyreel.runtime.residency import VAE_ENCODER, Placement, Role, resident, where, working
from anyreel.runtime.spec import EngineConfig, RunSpec, is_denoiser
from anyreel.settings import Request
from anyreel.vae.base import Cost, DecodePlan

_FLOAT = torch.float32.itemsize
_TEXT_TOKENS = 512
# A loaded vocabulary is a trie, of so many times the size of its file.
_TOKENIZER_GROWTH = 20
# How many results of its encoders a server is taken to keep in their cache.
_CACHED_RESULTS = 32
# Tensors the size of the latents: a multistep sampler's history, the guidance branches, and a copy of both to save.
_SAMPLER_LATENTS, _STEP_CACHE_LATENTS = 14, 22
# What attention holds besides its result, in tensors the size of the queries.
_FOR_ULYSSES, _FOR_RING = 5, 9
# Likewise, what a CPU's idle buffers add to the peak: a chunk's temporaries, or one tensor between VACE's blocks.
_FOR_POOL = 0.5
# Tensors of [tokens, width] that are alive at once in a typical block, for a model that cannot be measured.
_ROUGHLY_IN_BLOCK = 18
# glibc keeps freed blocks of under 32 MB in its heap, where they add a share to the working memory, up to a limit.
_HOLES_SHARE, _MOST_HOLES = 0.25, 64 << 20
# What x264 keeps of each pixel of a frame: its look-ahead and reference frames.
_CODEC_BYTES_PER_PIXEL, _CODEC_FRAMES = 5, 60
# cuDNN takes a convolution's workspace from torch's allocator, and sets no bound. Where it asks for more than there
# is, torch goes on to an algorithm that needs less, so this is the room that is left for a fast one.
_MOST_WORKSPACE = 1 << 30
_AFTER_THE_LOOP = re.compile(r"vae|vocoder|decoder|sampler")


@dataclass(frozen=True)
class Stage:
    """One model at work. Several may have the same name, as when a text and an image are encoded."""

    name: str  # encode, denoise or decode
    model: str
    each: Measurement  # of one pass. Its peak is on the device, besides weights
    passes: float = 1
    host: int = 0
    scratch: int = 0  # bytes of temporary files
    is_rough: bool = False  # whether `each` is known only to within a factor of about two


@dataclass(frozen=True)
class Footprint:
    """Sizes are those of one rank. It reads no weights, and does not look at `spec.placement`."""

    model: Model
    config: EngineConfig
    spec: RunSpec
    device: Device
    one_request: bool = False  # whether none will follow it

    @cached_property
    def models(self) -> dict[str, ModelSize]:
        models = {
            name: size_of(component, self.config.components[name], self._prober.maps_tables)
            for name, component in self._weighty.items()
        }
        for name, cost, copies in self._vae_halves():
            role: Role = "vae_encoder" if name == VAE_ENCODER else "decoder"
            stays = role == "decoder" and models[name].stays
            models[name] = ModelSize(role, cost.weights, loading=cost.weights * copies, stays=stays)
        return models

    @cached_property
    def roles(self) -> dict[str, Role]:
        return {name: model.role for name, model in self.models.items()}

    @property
    def chunks(self) -> bool:
        """Whether `Placement.chunked` has an effect."""
        return bool(self.model.forwards)

    @property
    def encoder_cache(self) -> int:
        """The host memory that the results of later requests' encoders may come to take."""
        widths = [width_of(self._weighty[name]) for name, model in self.models.items() if model.role == "encoder"]
        size = _CACHED_RESULTS * _TEXT_TOKENS * sum(widths) * self._itemsize
        return 0 if self.one_request else min(size, CACHE_BYTES)

    @property
    def download_bytes(self) -> int:
        tiny_decoder = 0 if self.config.tiny_decoder is None else self.config.tiny_decoder.file.download_bytes
        checkpoint = self.model.checkpoint.to_fetch(self.spec.unused)
        return checkpoint.download_bytes + self.spec.adapters.download_bytes + tiny_decoder

    def decodings(self) -> list[DecodePlan]:
        """From the fastest to the smallest."""
        is_tiny = self.config.tiny_decoder is not None
        if self._vae is None or (is_tiny and self._encoded_size is None):
            return [DecodePlan()]
        ways = vae.decoder_class(self._vae.class_name).options(self._vae, self._pixels, self.spec.layout.size)
        # The tiny decoder takes whole frames, but a picture may still be encoded in strips.
        return [way for way in ways if way.exact or not is_tiny]

    def stages(self, chunked: bool, decoding: DecodePlan) -> list[Stage]:
        """In the order that they run, but for the helpers', which come last."""
        stages = [*self._encoding]
        if self._encoded_size is not None:
            stages.append(_vae_stage("encode", self._vae_encoder, self._encoder_cost(decoding)))
        stages += self._denoising_in_chunks if chunked else self._denoising
        if self._vae is not None:
            decode = _vae_stage("decode", self._vae.name, self._decoder_cost(decoding))
            host = decode.host + self._finished_latents + self._frames
            stages.append(replace(decode, passes=self._request.num_outputs, host=host))
        return [self._with_workspace(stage) for stage in (*stages, *self._helping)]

    def peaks(self, stages: list[Stage], placement: Placement, *, unified: bool) -> dict[str, Peak]:
        """By stage, in order. Models that are kept count in every stage, as they do from the second request on."""
        peaks: dict[str, Peak] = {}
        roles, placed = self.roles, {name: self.placed(name, placement) for name in self.models}
        for stage in stages:
            staying, role = resident(stage.model, roles, placement), roles[stage.model]
            held = {
                name: placed[name].waiting if name in staying else Peak(model.outside * model.stays)
                for name, model in self.models.items()
            }
            running = [*held.values(), *(placed[name].streaming for name in working(stage.model, roles))]
            # Encoders are loaded before the rest.
            loading = [size for name, size in held.items() if role != "encoder" or roles[name] == role]
            for moment in (
                sum(running, Peak(stage.each.peak, stage.host + self._tokenizers)),
                sum(loading, placed[stage.model].loading(unified=unified) + Peak(host=self._tokenizers)),
            ):
                peaks[stage.name] = moment.at_least(peaks.get(stage.name, Peak()), unified=unified)
        return {name: peaks[name] for name in ("encode", "denoise", "decode") if name in peaks}

    def placed(self, name: str, placement: Placement) -> PlacedModel:
        model, layout = self.models[name], self.spec.layout
        return model.placed(where(name, model.role, placement, layout.shard), layout.size)

    def notes(self) -> Iterator[str]:
        """What this model and its estimates lack, for the user."""
        has_strips = self._vae is not None and vae.decoder_class(self._vae.class_name).has_strips
        features = {"chunked activations": self.chunks, "decoding in exact strips": has_strips}
        if lacking := [name for name, has in features.items() if not has]:
            yield f"This pipeline has no {' and no '.join(lacking)}."
        for stage in self.stages(False, DecodePlan()):
            if stage.is_rough and self.roles[stage.model] != "helper":
                yield f"Its {stage.model} could not be measured, so its working memory and time are rough estimates."
        for name, component in self._weighty.items():
            if component.config.get("quantization_config"):
                yield f"Its {name} is stored quantized, and stays on the device."
        if savings := [name for name in self.config.speed.approximations() if name in ("attention", "step_cache")]:
            yield f"The expected time leaves out what {' and '.join(savings)} will save."

    # Weights

    @cached_property
    def _weighty(self) -> dict[str, Component]:
        return {name: part for name, part in self.spec.components(self.model).items() if part.has_weights}

    @cached_property
    def _tokenizers(self) -> int:
        tokenizers = (part for name, part in self.model.checkpoint.components.items() if "tokenizer" in name)
        return _TOKENIZER_GROWTH * sum(max(part.source.files(part.name).values(), default=0) for part in tokenizers)

    # Encoders and denoisers

    @cached_property
    def _request(self) -> Request:
        return self.model.with_size(self.spec.request)

    @property
    def _prober(self) -> Prober:
        return Prober(self.model, self.config, self.device)

    @property
    def _itemsize(self) -> int:
        return self._prober.activation_dtype.itemsize

    @cached_property
    def _denoisers(self) -> list[Component]:
        """Those that take the steps. A ControlNet beside them needs less working memory than they do."""
        named = [self._weighty[name] for name in self.model.denoisers if name in self._weighty]
        ranked = sorted(self._weighty.values(), key=lambda x: (is_denoiser(x.name), x.parameter_count))
        return named or ranked[-1:]

    @cached_property
    def _encoding(self) -> list[Stage]:
        tokens, stages = self.model.text_tokens(self._request), []
        for name, component in self._weighty.items():
            if self.models[name].role == "encoder":
                measured = self._prober.encoder(component, tokens)
                stages.append(
                    self._stage("encode", component, measured, tokens, self.model.parallel_branches(self._request))
                )
        return stages

    @cached_property
    def _helping(self) -> list[Stage]:
        """A helper's inputs are not known, so its working memory is a rough estimate."""
        return [
            self._stage("decode" if _AFTER_THE_LOOP.search(name) else "encode", component, None, _TEXT_TOKENS, 1)
            for name, component in self._weighty.items()
            if self.roles[name] == "helper"
        ]

    @cached_property
    def _denoising(self) -> list[Stage]:
        return [self._denoise(component, chunked=False) for component in self._denoisers]

    @cached_property
    def _denoising_in_chunks(self) -> list[Stage]:
        return [self._denoise(component, chunked=True) for component in self._denoisers]

    def _denoise(self, component: Component, chunked: bool) -> Stage:
        request, layout = self._request, self.spec.layout
        temporaries = self._for_attention + (_FOR_POOL if self._is_pooled and not chunked else 0)
        measured = self._prober.denoiser(
            component, request, chunked=chunked, ranks=layout.sequence, attention_temporaries=temporaries
        )
        steps = request.num_outputs * sum(map(math.prod, self.model.loops(request))) / len(self._denoisers)
        passes = steps * layout.passes(self.model.parallel_branches(request))
        tokens = math.prod(self.model.latent_shape(request)[1:]) // 4 + _TEXT_TOKENS  # in 2×2 patches
        stage = self._stage("denoise", component, measured, tokens, passes)
        latents = _SAMPLER_LATENTS + (_STEP_CACHE_LATENTS if self.config.speed.step_cache else 0)
        each = replace(stage.each, peak=stage.each.peak + latents * self._latents)
        return replace(stage, each=each, host=stage.host + self._finished_latents)

    def _stage(self, name: str, model: Component, each: Measurement | None, tokens: int, passes: float) -> Stage:
        is_rough = each is None
        if each is None:
            peak = _ROUGHLY_IN_BLOCK * tokens * width_of(model) * self._itemsize
            each = Measurement(peak, linear=2 * tokens * sum(map(sum, count_weights(model).blocks.values())))
        holes = min(int(each.peak * _HOLES_SHARE), _MOST_HOLES) if self._on_cpu else 0
        return Stage(name, model.name, each, passes, holes, is_rough=is_rough)

    def _with_workspace(self, stage: Stage) -> Stage:
        """On an accelerator, for a model that is made of convolutions: as much again as its tensors, up to a limit."""
        each = stage.each
        if self._on_cpu or each.convolution <= each.linear / 10:
            return stage
        return replace(stage, each=replace(each, peak=each.peak + min(each.peak, _MOST_WORKSPACE)))

    @property
    def _on_cpu(self) -> bool:
        return self.device.torch_device.type == "cpu"

    @property
    def _is_pooled(self) -> bool:
        tokens = self.model.planned_tokens(self._request) if self._on_cpu and self.chunks else None
        if tokens is None:
            return False
        queries = tokens.total // self.spec.layout.sequence * math.prod(self.model.attention_heads())
        return queries * self._itemsize >= pool.SMALLEST_BYTES

    @property
    def _for_attention(self) -> float:
        setup, layout = self.config.speed.attention, self.spec.layout
        method = 0 if setup.method is None else setup.method.temporaries
        # Every rank embeds all of the tokens before it takes its share.
        sharing = 0 if layout.sequence == 1 else layout.sequence + (_FOR_RING if layout.ring > 1 else _FOR_ULYSSES)
        return method + self._for_kernel + sharing

    @cached_property
    def _for_kernel(self) -> float:
        if self._on_cpu:
            return 0
        setup, dtype, tokens = self.config.speed.attention, self.config.dtype, self.model.planned_tokens(self._request)
        sizes = (tokens.total, *self.model.attention_heads()) if tokens else COMMONEST_SIZES
        problem = setup.problem(self.device.torch_device, dtype, *sizes)
        share = kernel_workspace(problem, setup.kernel) / (problem.elements(problem.queries) * dtype.itemsize)
        return math.ceil(4 * share) / 4  # So that sizes near each other share their probes.

    @property
    def _latents(self) -> int:
        return math.prod(self.model.latent_shape(self._request)) * _FLOAT

    @property
    def _finished_latents(self) -> int:
        """Those of every output, and a copy to save."""
        return 2 * self._request.num_outputs * self._latents

    # The VAE

    @cached_property
    def _vae(self) -> Component | None:
        return self._weighty.get(self.model.vae or "")

    @property
    def _pixels(self) -> tuple[int, int, int]:
        request = self._request
        return request.num_frames or 1, request.height or 0, request.width or 0

    @cached_property
    def _encoded_size(self) -> tuple[int, int, int] | None:
        frames = replace(self.spec, request=self._request).encoded_frames(self.model)
        return (frames, *self._pixels[1:]) if frames and self._vae is not None else None

    @property
    def _vae_encoder(self) -> str:
        """The name of the weights that encode: the decoder's, where both halves run on the VAE itself."""
        assert self._vae is not None
        halves = vae.encoder_class(self._vae.class_name), vae.decoder_class(self._vae.class_name)
        is_one = self.config.tiny_decoder is None and all(half.skips is None for half in halves)
        return self._vae.name if is_one else VAE_ENCODER

    def _vae_halves(self) -> Iterator[tuple[str, Cost, bool]]:
        """Each one's name and cost, and whether it copies its weights into a layout of its own."""
        if self._vae is not None:
            kind = self._vae.class_name
            yield self._vae.name, self._decoder_cost(DecodePlan()), vae.decoder_class(kind).skips is not None
            if self._encoded_size is not None and self._vae_encoder == VAE_ENCODER:
                yield VAE_ENCODER, self._encoder_cost(DecodePlan()), vae.encoder_class(kind).skips is not None

    def _decoder_cost(self, how: DecodePlan) -> Cost:
        assert self._vae is not None
        config, decoder = self.config, vae.decoder_class(self._vae.class_name)
        if config.tiny_decoder is not None:
            return config.tiny_decoder.cost(self._pixels, config.vae_dtype)
        return decoder.cost(self._vae, self._pixels, self.device, config.vae_dtype, how, self.spec.layout.size)

    def _encoder_cost(self, how: DecodePlan) -> Cost:
        assert self._vae is not None and self._encoded_size is not None
        config, encoder = self.config, vae.encoder_class(self._vae.class_name)
        return encoder.cost(self._vae, self._encoded_size, self.device, config.vae_dtype, how, given=1)

    @property
    def _frames(self) -> int:
        """The finished frames, unless they go to a file, and what the video codec keeps."""
        frames, pixels = self._pixels[0], math.prod(self._pixels[1:])
        stored = 3 * pixels * frames * self._request.num_outputs
        in_codec = pixels * min(frames, _CODEC_FRAMES) * _CODEC_BYTES_PER_PIXEL
        return (stored if stored <= IN_MEMORY_BYTES else 0) + in_codec


def _vae_stage(name: str, model: str, cost: Cost) -> Stage:
    each = Measurement(cost.working, convolution=cost.flops - cost.winograd_flops, winograd=cost.winograd_flops)
    return Stage(name, model, each, host=cost.host, scratch=cost.scratch, is_rough=cost.is_rough)
