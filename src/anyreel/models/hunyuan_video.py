"""HunyuanVideo, its image-to-video models and SkyReels."""

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional as F

from anyreel.checkpoints.naming import TensorNames
from anyreel.layers import (
    ALL_VISIBLE,
    VIDEO,
    Attend,
    concatenate,
    is_repeated,
    run_streams,
    single_stream,
    text_stream,
    video_stream,
)
from anyreel.models.base import BOTH_QKV, BOTH_STREAMS, Model
from anyreel.parallel import Split
from anyreel.parallel.points import Arguments, SplitPoints
from anyreel.settings import Request

# Each alternative is the original code's spelling and ComfyUI's.
NAMES = TensorNames(
    {
        r"(img|self)_attn.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
        r"txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
        r"linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
        r"linear2|final_layer.linear": "proj_out",
        r"(img|self)_attn.proj": "attn.to_out.0",
        r"txt_attn.proj": "attn.to_add_out",
        r"txt_attn.(norm.)?(q|k)(uery|ey)?_norm": r"attn.norm_added_\2",
        r"(img_attn.|self_attn.)?(norm.)?(q|k)(uery|ey)?_norm": r"attn.norm_\3",
        r"\.scale$": ".weight",
        r"^time_in|(?<=txt_in.)t_embedder": "time_text_embed.timestep_embedder",
        r"^vector_in|(?<=txt_in.)c_embedder": "time_text_embed.text_embedder",
        r"^guidance_in": "time_text_embed.guidance_embedder",
        r"(?<=embedder.)(mlp.0|in_layer)": "linear_1",
        r"(?<=embedder.)(mlp.2|out_layer)": "linear_2",
        r"mlp.(fc1|0)": "mlp.net.0.proj",
        r"mlp.(fc2|2)": "mlp.net.2",
        r"txt_mlp": "ff_context",
        r"(img_)?mlp(?=.net)": "ff",
        r"img_mod.lin(ear)?": "norm1.linear",
        r"txt_mod.lin(ear)?": "norm1_context.linear",
        r"modulation.lin(ear)?": "norm.linear",
        r"(final_layer.)?adaLN_modulation.1": "norm_out.linear",
        r"individual_token_refiner.blocks": "token_refiner.refiner_blocks",
        r"input_embedder": "proj_in",
        r"^img_in": "x_embedder",
        r"^txt_in": "context_embedder",
        r"^double_blocks": "transformer_blocks",
        r"^single_blocks": "single_transformer_blocks",
    },
    swapped=r"final_layer.adaLN",
)


def double_block(
    b: Any,
    attend: Attend,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    freqs_cis: Any = None,
    token_replace_emb: Tensor | None = None,
    num_tokens: int = 0,
) -> Any:
    if freqs_cis is None:
        return NotImplemented
    cos, sin = (table[None].to(temb.device) for table in freqs_cis)
    *video, text = run_streams(
        attend,
        *(
            video_stream(b, hidden_states[:, rows], emb, cos[:, rows], sin[:, rows])
            for rows, emb in _by_timestep(hidden_states, temb, token_replace_emb, num_tokens)
        ),
        text_stream(b, encoder_hidden_states, temb),
        mask=None if attention_mask is None else attention_mask[:, 0, 0],
    )
    return concatenate(video), text


def single_block(
    b: Any,
    attend: Attend,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
    token_replace_emb: Tensor | None = None,
    num_tokens: int = 0,
) -> Any:
    if image_rotary_emb is None:
        return NotImplemented
    x, length = concatenate((hidden_states, encoder_hidden_states)), encoder_hidden_states.shape[1]
    cos, sin = (table[None].to(temb.device) for table in image_rotary_emb)
    cos, sin = F.pad(cos, (0, 0, 0, length), value=1.0), F.pad(sin, (0, 0, 0, length))  # The text is not turned.
    streams = [
        single_stream(b, x[:, rows], emb, cos[:, rows], sin[:, rows])
        for rows, emb in _by_timestep(x, temb, token_replace_emb, num_tokens)
    ]
    x = concatenate(run_streams(attend, *streams, mask=None if attention_mask is None else attention_mask[:, 0, 0]))
    return x[:, :-length], x[:, -length:]


def _by_timestep(x: Tensor, temb: Tensor, first_temb: Tensor | None, first: int) -> list[tuple[slice, Tensor]]:
    """The image-to-video model's first frame is never noised, so its tokens have a timestep of their own."""
    if first_temb is None or first == 0:
        return [(slice(None), temb)]
    return [(slice(first), first_temb)] + ([(slice(first, None), temb)] if first < x.shape[1] else [])


def _cut_first_frame(split: Split, call: Arguments) -> Arguments:
    if call.get("num_tokens") is None:
        return {}
    held = split.held(VIDEO)
    return {"num_tokens": len(range(held.start, min(held.stop, call["num_tokens"])))}


class HunyuanVideo(Model):
    name, title, denoiser = "hunyuan-video", "HunyuanVideo", "HunyuanVideoTransformer3DModel"
    pipelines = ("HunyuanVideoPipeline", "HunyuanVideoImageToVideoPipeline", "HunyuanSkyreelsImageToVideoPipeline")
    tensor_names: ClassVar = {denoiser: NAMES}
    layers, text = ("transformer_blocks", "single_transformer_blocks"), "last"
    forwards: ClassVar = {
        "HunyuanVideoTransformerBlock": double_block,
        "HunyuanVideoTokenReplaceTransformerBlock": double_block,
        "HunyuanVideoSingleTransformerBlock": single_block,
        "HunyuanVideoTokenReplaceSingleTransformerBlock": single_block,
    }
    processors, joined = ("HunyuanVideoAttnProcessor2_0",), BOTH_QKV
    split = SplitPoints(
        first_block="transformer_blocks.0",
        streams=BOTH_STREAMS,
        head=("proj_out", VIDEO),
        inputs={"*transformer_blocks.*": _cut_first_frame},
        outputs={"rope": lambda split, tables: tuple(split.cut(table, VIDEO, dim=0) for table in tables)},
    )

    def recommended(self, asked: Request) -> dict[str, Any]:
        return {"fps": 24}

    @classmethod
    def prepare(cls, call: Arguments, memo: dict[Any, Any], fused: bool) -> Arguments:
        """Drop the text's padding. Besides the work that it saves, text without a mask suits more kernels."""
        if not is_repeated(memo, mask := call["encoder_attention_mask"]):
            used = mask.any(dim=0).nonzero()
            memo["length"] = int(used[-1]) + 1 if len(used) else 1
            memo[ALL_VISIBLE] = bool(mask[:, : memo["length"]].all())
        return {name: call[name][:, : memo["length"]] for name in ("encoder_attention_mask", "encoder_hidden_states")}

    def unpack(self, latents: Tensor, request: Request) -> Tensor:
        return latents[0]
