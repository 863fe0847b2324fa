"""FLUX.1: dev, schnell and the editors made from them."""

import math
from typing import Any, ClassVar

from torch import Tensor

from anyreel.checkpoints.naming import TensorNames
from anyreel.layers import (
    Attend,
    Grid,
    concatenate,
    run_streams,
    single_stream,
    text_stream,
    video_stream,
    within_float16,
)
from anyreel.models.base import BOTH_QKV, BOTH_STREAMS, PICTURES, Config, Model, grid_of_picture, unpack_tokens
from anyreel.parallel.points import Arguments, SplitPoints
from anyreel.settings import Request

_SIDE = 1024
_NAMES = TensorNames(
    {
        r"processor.(qkv|proj)_lora1": r"img_attn.\1",  # `processor` is in XLabs' LoRAs.
        r"processor.(qkv|proj)_lora2": r"txt_attn.\1",
        r"(img_attn|processor).qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
        r"txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
        r"linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
        r"linear2|processor.proj|final_layer.linear": "proj_out",
        r"img_attn.proj": "attn.to_out.0",
        r"txt_attn.proj": "attn.to_add_out",
        r"txt_attn.norm.(q|k)(uery|ey)_norm": r"attn.norm_added_\1",
        r"(img_attn.)?norm.(q|k)(uery|ey)_norm": r"attn.norm_\2",
        r"\.scale$": ".weight",
        r"_mlp.0": "_mlp.net.0.proj",
        r"_mlp.2": "_mlp.net.2",
        r"img_mlp": "ff",
        r"txt_mlp": "ff_context",
        r"img_mod.lin": "norm1.linear",
        r"txt_mod.lin": "norm1_context.linear",
        r"modulation.lin": "norm.linear",
        r"final_layer.adaLN_modulation.1": "norm_out.linear",
        r"in_layer": "linear_1",
        r"out_layer": "linear_2",
        r"^time_in": "time_text_embed.timestep_embedder",
        r"^vector_in": "time_text_embed.text_embedder",
        r"^guidance_in": "time_text_embed.guidance_embedder",
        r"^img_in": "x_embedder",
        r"^txt_in": "context_embedder",
        r"^double_blocks": "transformer_blocks",
        r"^single_blocks": "single_transformer_blocks",
    },
    swapped=r"final_layer.adaLN",
)


def block(
    b: Any,
    attend: Attend,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> Any:
    # Once Diffusers has fused the projections, stock reads only its fused copy of their weights.
    if image_rotary_emb is None or joint_attention_kwargs or b.attn.fused_projections:
        return NotImplemented
    image, text, length = hidden_states, encoder_hidden_states, encoder_hidden_states.shape[1]
    cos, sin = (table[None].to(image.device) for table in image_rotary_emb)
    if hasattr(b, "proj_mlp"):
        both = within_float16(*run_streams(attend, single_stream(b, concatenate((text, image)), temb, cos, sin)))
        return both[:, :length], both[:, length:]
    text, image = run_streams(
        attend,
        text_stream(b, text, temb, cos[:, :length], sin[:, :length]),
        video_stream(b, image, temb, cos[:, length:], sin[:, length:]),
    )
    return within_float16(text), image


class Flux(Model):
    name, title, denoiser = "flux", "FLUX.1", "FluxTransformer2DModel"
    pipelines = tuple(f"Flux{task}Pipeline" for task in ("", "Img2Img", "Inpaint", "Fill", "Kontext", "KontextInpaint"))
    most_references = 1
    tensor_names: ClassVar = {denoiser: _NAMES}
    layers, text = ("transformer_blocks", "single_transformer_blocks"), "first"
    forwards: ClassVar = {"FluxTransformerBlock": block, "FluxSingleTransformerBlock": block}
    processors, joined = ("FluxAttnProcessor",), BOTH_QKV
    split = SplitPoints(
        first_block="transformer_blocks.0",
        streams=BOTH_STREAMS,
        head=("proj_out", PICTURES),
        inputs={"pos_embed": lambda split, call: {"ids": split.cut(call["ids"], dim=0)}},
    )

    @property
    def is_kontext(self) -> bool:
        return "max_area" in self.parameters

    @property
    def token_side(self) -> int:
        return 2 * self.space_factor

    def recommended(self, asked: Request) -> dict[str, Any]:
        steps, guidance = (28, 3.5) if self.config["guidance_embeds"] else (4, 0)  # dev or schnell
        if self.is_kontext:
            guidance = 2.5
        elif self.checkpoint.pipeline_class == "FluxFillPipeline":
            steps, guidance = 50, 30
        return {"width": _SIDE, "height": _SIDE, "num_inference_steps": steps, "guidance_scale": guidance}

    def arguments(self, request: Request) -> dict[str, Any]:
        """Kontext scales every size to `max_area`, and its inpainter the picture to one of its own sizes."""
        as_asked = {"max_area": (request.width or _SIDE) * (request.height or _SIDE)} if self.is_kontext else {}
        return (
            as_asked
            | ({"_auto_resize": False} if as_asked and "mask" in self.names else {})
            | super().arguments(request)
        )

    def reference_tokens(self, request: Request) -> int:
        if not (self.is_kontext and request.inputs):
            return 0
        if request.pipeline_options.get("_auto_resize", "mask" not in self.names):
            return (_SIDE // self.token_side) ** 2
        return self.tokens_in(request.reference) or math.prod(self.planned_grid(request))

    @classmethod
    def grid(cls, config: Config, call: Arguments) -> Grid | None:
        return grid_of_picture(call["img_ids"])

    def unpack(self, latents: Tensor, request: Request) -> Tensor:
        return unpack_tokens(latents[0], self.planned_grid(request), 2)
