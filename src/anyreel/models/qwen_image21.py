"""Qwen-Image 2.1 and its Turbo, which also edit.

The prompt and the references are a causal prefix: they never see the picture, so their keys and values are computed
once. The token layout is the picture alone, and every worker has the whole prefix.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.utils import apply_lora_scale
from torch import Tensor
from torch.nn import functional as F

from anyreel import layers
from anyreel.checkpoints.naming import TensorNames
from anyreel.errors import SettingsError
from anyreel.layers import LAST_STEP, VIDEO, Attend, TokenLayout
from anyreel.models.base import QKV, Config, Model, unpack_tokens
from anyreel.models.signature import meta
from anyreel.models.sizes import SizeRule, scaled_by
from anyreel.optimize.rows import chunked
from anyreel.parallel.points import Arguments, SplitPoints
from anyreel.settings import Request

_SLOT = 4  # a picture's tokens for each one that the text encoder gives it
_SIDE, _MOST_PICTURES = 2048, 10
_LARGE_CACHE = 4e9  # bytes


@dataclass
class Prefix:
    """On its way through the blocks."""

    states: Tensor
    modulation: tuple[Tensor, ...]
    rotary: list[Tensor]
    ends: list[int]  # of its parts: a text, a picture, a text, and so on


def block(
    b: Any,
    attend: Attend,
    hidden_states: Tensor,
    modulation: Any,
    rotary_emb: Any = None,
    *stock: Any,
    layer_cache: Any = None,
    key_valid: Tensor | None = None,
    prefix: Prefix | None = None,
    **others: Any,
) -> Any:
    if isinstance(modulation, Tensor):  # The stock forward of the denoiser is calling.
        return NotImplemented
    keys, values = layer_cache.get() if prefix is None else _prefix_block(b, attend, prefix, key_valid)
    if prefix is not None and layer_cache is not None:
        layer_cache.store(keys, values)
    parts = layers.modulated_qkv(b.attn, hidden_states, b.img_norm1, modulation[0], None, *rotary_emb)
    attended = attend.run(layers.attention_after_prefix, *parts, keys, values, key_valid).flatten(2)
    del parts, keys, values
    return _finish(b, hidden_states, attended, modulation)


def _finish(b: Any, x: Tensor, attended: Tensor, modulation: tuple[Tensor, ...]) -> Tensor:
    (_, gate, mlp_scale, mlp_gate), mlp = modulation, b.img_mlp

    def after(x: Tensor, attended: Tensor) -> tuple[Tensor]:
        x, normed = layers.residual_modulate(x, b.attn.to_out[0](attended), gate, b.img_norm2, mlp_scale)
        return (layers.residual(x, layers.swiglu(mlp.gate_layer, mlp.proj, mlp.out, normed), mlp_gate),)

    return layers.within_float16(chunked(after, x, attended, inplace=True)[0])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _prefix_block(b: Any, attend: Attend, prefix: Prefix, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """A token sees what comes before it, and all of its own picture. It runs once, which is not worth compiling."""
    q, k, v = layers.modulated_qkv(b.attn, prefix.states, b.img_norm1, prefix.modulation[0], None, *prefix.rotary)
    parts = [
        (attend.cross if index % 2 else _causal)(
            q[:, start:end], k[:, :end], v[:, :end], None if mask is None else mask[:, :end]
        )
        for index, (start, end) in enumerate(pairwise([0, *prefix.ends]))
        if start < end
    ]
    del q
    attended = layers.concatenate(parts)
    del parts
    prefix.states = _finish(b, prefix.states, attended, prefix.modulation)
    return k.clone(), v.clone()  # The cache would otherwise keep the queries alive, or a larger buffer of the pool.


def _causal(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """For queries that belong to the last of the keys."""
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(k.shape[1] - q.shape[1])
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attended = F.scaled_dot_product_attention(q, k, v, seen if mask is None else seen & mask[:, None, None])
    return attended.transpose(1, 2).flatten(2)


def _interleaved(text: Tensor, pictures: Tensor, slots: list[bool], lengths: list[int]) -> list[Tensor]:
    """The parts of the prefix: each picture's tokens take the place of its slots in the text."""
    parts, cursor = [], 0
    for picture in pictures.split(lengths, 1) if lengths else ():
        start = slots.index(True, cursor)
        parts += [text[:, cursor:start], picture]
        cursor = start + picture.shape[1] // _SLOT
    return [*parts, text[:, cursor:]]


def whole_pass(d: Any, memo: dict[Any, Any], call: Arguments) -> Any:
    """Stock lays out the whole sequence on the host at every step. This fills the cache whenever it finds it empty."""
    return _pass(d, bool(memo.get(LAST_STEP)), **call)


@apply_lora_scale("attention_kwargs")  # type: ignore[untyped-decorator]
def _pass(
    d: Any,
    is_last: bool,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: Any,
    img_mask: Tensor,
    encoder_hidden_states_mask: Tensor | None = None,
    attention_kwargs: Any = None,
    kv_cache: Any = None,
    kv_cache_mode: str | None = None,
    return_dict: bool = True,
) -> Any:
    def timing(timestep: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        temb = d.time_text_embed(timestep.to(x.dtype), x)
        scale, gate, mlp_scale, mlp_gate = d.modulation(temb)[:, None].chunk(4, 2)
        return temb, (scale, gate.tanh(), mlp_scale, mlp_gate.tanh())

    *lengths, tokens = map(math.prod, img_shapes[0])
    x, prefix, kept = d.img_in(hidden_states[:, -tokens:]), None, {} if kv_cache is None else vars(kv_cache)
    if kv_cache_mode != "cached" or "tables" not in kept:
        slots, pictures, mask = img_mask[0].cpu(), hidden_states[:, :-tokens], encoder_hidden_states_mask
        if int(slots.sum()) * _SLOT != hidden_states.shape[1]:
            raise ValueError(f"img_mask must mark one slot for every {_SLOT} of the {hidden_states.shape[1]} latents.")
        in_order = partial(_interleaved, slots=slots.tolist(), lengths=lengths)
        parts = in_order(d.txt_in(encoder_hidden_states), d.img_in(pictures) if lengths else pictures)
        ends = list(accumulate(part.shape[1] for part in parts))
        if mask is not None:
            mask = None if mask.all() else torch.cat(in_order(mask, mask.new_ones(pictures.shape[:2])), 1).bool()
        is_picture = slots.repeat_interleave(torch.where(slots, _SLOT, 1))
        tables = layers.cos_and_sin(d.pos_embed(img_shapes[0], is_picture, device=x.device)[None])
        prefix_temb, modulation = timing(timestep * 0 if d.config.causal_condition else timestep)
        prefix = Prefix(torch.cat(parts, 1), modulation, [table[:, :-tokens] for table in tables], ends)
        kept["tables"] = [table[:, -tokens:] for table in tables], mask
        del parts
    (temb, modulation), (rotary, mask) = timing(timestep), kept["tables"]
    for index, each in enumerate(d.transformer_blocks):
        cache = kv_cache and kv_cache.get_layer(index)
        x = each(x, modulation, rotary, layer_cache=cache, key_valid=mask, prefix=prefix)
        if cache and is_last:  # The pipeline would hold it while the picture is decoded.
            cache.store(None, None)
            kept.pop("tables", None)
    output = d.proj_out(d.norm_out(x, temb))
    if prefix is not None and kv_cache_mode != "cached":
        output = torch.cat((d.proj_out(d.norm_out(prefix.states, prefix_temb)), output), 1)
    return Transformer2DModelOutput(sample=output) if return_dict else (output,)


class QwenImage21(Model):
    name, title, denoiser = "qwen-image-2.1", "Qwen-Image 2.1", "QwenImage21Transformer2DModel"
    pipelines = ("QwenImage21Pipeline", "QwenImage21ModularPipeline", "QwenImage21TurboModularPipeline")
    renamed: ClassVar = {"guidance_scale": "true_cfg_scale", "reference": "image"}
    distilled_names = r"qwen.*(lightning|turbo)|(lightning|turbo).*steps?"
    variants: ClassVar = {"turbo": distilled_names, "qwen-image-2.1": r"qwen.?image.?2.?1"}
    tensor_names: ClassVar = {denoiser: TensorNames({"gate_up": ("gate_layer", "proj")})}
    most_references, guides_without_negative = _MOST_PICTURES, False
    layers, processors = ("transformer_blocks",), ("QwenImage21AttnProcessor",)
    forwards: ClassVar = {"QwenImage21TransformerBlock": block}
    whole_pass, caches = staticmethod(whole_pass), ("kv_cache",)
    joined: ClassVar = {"attn.to_qkv": QKV}
    hidden_state_read: ClassVar = {"text_encoder": -1}
    split = SplitPoints(
        first_block="transformer_blocks.0",
        streams={"hidden_states": VIDEO},
        head=("transformer_blocks.-1", VIDEO),
        inputs={
            "transformer_blocks.*": lambda split, call: {
                "rotary_emb": [split.cut(x, VIDEO) for x in call["rotary_emb"]]
            }
        },
    )

    @property
    def _sigmas(self) -> list[float] | None:
        """The noise levels that Turbo is stored with. The pipeline then ignores the number of steps."""
        return self.checkpoint.options.get("sample_sigmas")

    @property
    def variant(self) -> str | None:
        return "turbo" if self._sigmas or "Turbo" in self.checkpoint.pipeline_class else super().variant

    def _scaled(self, request: Request, size: tuple[int, int]) -> tuple[int, int]:
        from diffusers.pipelines.qwenimage21.pipeline_qwenimage21 import calculate_dimensions

        side = self.option(request, "output_resolution")
        if type(side) is not int or not 32 <= side <= 4096:
            raise SettingsError(f"Invalid output_resolution {side!r}: it should be a whole number from 32 to 4096.")
        return scaled_by(partial(calculate_dimensions, side**2), size)

    def own_size(self, asked: Request) -> tuple[int, int] | None:
        return self._scaled(asked, (asked.image or asked.reference[-1]).size) if asked.pictures else None

    def recommended(self, asked: Request) -> dict[str, Any]:
        few = self.few_steps(asked) or (8 if self.variant == "turbo" else None)
        steps = len(self._sigmas) if self._sigmas else few or 40
        return {"width": _SIDE, "height": _SIDE, "num_inference_steps": steps}

    def size_rules(self) -> dict[str, SizeRule]:
        side = 2 * self.token_side
        return super().size_rules() | dict.fromkeys(("width", "height"), SizeRule(side, side))

    def check(self, request: Request) -> list[str]:
        if len(request.pictures) > _MOST_PICTURES:
            raise SettingsError(f"{self.title} takes {_MOST_PICTURES} pictures at most, with the image. Give fewer.")
        has_others = request.schedule or request.sigmas or self.option(request, "sigmas")
        if self._sigmas and len(self._sigmas) != request.num_inference_steps and not has_others:
            raise SettingsError(
                f"{self.checkpoint.name} is stored with the noise levels of {len(self._sigmas)} steps. Leave "
                "num_inference_steps out, or give a schedule or sigmas."
            )
        notes, width = super().check(request), self.layer_count * math.prod(self.attention_heads())
        size = 4 * width * sum(map(math.prod, self._grids(request))) * self._branches(request)  # in 16 bits
        if size > _LARGE_CACHE and self.option(request, "use_kv_cache"):
            notes.append(
                f"The pictures' keys and values take {size / 1e9:.0f} GB. Where that is too much, lower "
                "pipeline_options.output_resolution, or set use_kv_cache there to false, which is slower."
            )
        return notes

    def arguments(self, request: Request) -> dict[str, Any]:
        """Only some of the pipelines read the stored noise levels."""
        return ({"sigmas": self._sigmas} if self._sigmas else {}) | super().arguments(request)

    def _branches(self, request: Request) -> int:
        return 2 if (request.guidance_scale or 0) > 1 else 1

    def _grids(self, request: Request) -> list[tuple[int, int, int]]:
        """Those of the given pictures."""
        sizes = (self._scaled(request, picture.size) for picture in request.pictures)
        return [(1, height // self.token_side, width // self.token_side) for width, height in sizes]

    def text_tokens(self, request: Request) -> int:
        return super().text_tokens(request) + sum(map(math.prod, self._grids(request))) // _SLOT

    def denoiser_inputs(self, request: Request, dtype: torch.dtype) -> Arguments:
        """The first pass, with a row of the batch for each branch's cache."""
        from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

        grids, batch = [*self._grids(request), self.planned_grid(request)], self._branches(request)
        tokens, text, words = sum(map(math.prod, grids)), self.text_tokens(request), super().text_tokens(request)
        cache = {"kv_cache": QwenImage21KVCache(self.layer_count), "kv_cache_mode": "extract"}
        return {
            "hidden_states": meta(batch, tokens, self.config["in_channels"], dtype=dtype),
            "encoder_hidden_states": meta(batch, text, self.config["context_in_dim"], dtype=dtype),
            "timestep": meta(batch),
            "img_shapes": [grids] * batch,
            "img_mask": torch.arange(words + tokens // _SLOT)[None] >= words,
        } | (cache if self.option(request, "use_kv_cache") else {})

    def unshared_latents(self, request: Request) -> int:
        return int(self._branches(request) * sum(map(math.prod, self._grids(request))) * self.config["in_channels"])

    @classmethod
    def prepare(cls, call: Arguments, memo: dict[Any, Any], fused: bool) -> Arguments:
        is_empty = call.get("kv_cache") is not None and call["kv_cache"].get_layer(0).k is None
        return {"kv_cache_mode": "extract"} if is_empty and not fused else {}

    @classmethod
    def tokens(cls, config: Config, call: Arguments) -> TokenLayout:
        frames, height, width = call["img_shapes"][0][-1]
        return cls.layout((frames, height, width), frames * height * width, 0)

    def unpack(self, latents: Tensor, request: Request) -> Tensor:
        return unpack_tokens(latents[0], self.planned_grid(request), 1)
