"""The denoiser of Wan2.1 and Wan2.2, in any of Diffusers' pipelines."""

import copy
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from anyreel.checkpoints.naming import TensorNames
from anyreel.errors import SettingsError
from anyreel.layers import (
    VIDEO,
    Attend,
    Modulation,
    cross_attention,
    heads,
    is_repeated,
    joint_attention,
    mlp,
    modulate,
    project,
    qkv,
    residual,
    residual_modulate,
)
from anyreel.models.base import QKV, Model
from anyreel.optimize.hooks import Hook, ensure_hook
from anyreel.optimize.rows import chunked
from anyreel.parallel import Split
from anyreel.parallel.points import Arguments, SplitPoints, named_arguments
from anyreel.settings import Request

TEXT_TOKENS = 512
NAMES = TensorNames(
    {
        # The layers that few-step training adds.
        r"(self_attn|attn1).to_gate_compress": "to_gate_compress",
        r"(self_attn|attn1).(attn_impl.|attn_op.local_attn.)?proj_l": "attn1.attn_impl.proj_l",
        # FastVideo's names and the original code's.
        r"self_attn_residual_norm.norm|(?<=\d.)norm3": "norm2",
        r"^(blocks.\d+.)(?=to_[qkv]\.|to_out|norm_[qk])": r"\1attn1.",
        r"(to_out|(?<=attn.)o)(?=\.[a-z])": "to_out.0",
        r"^(time|text)_embedding": r"condition_embedder.\1_embedder",
        r"(?<=_embedder.)((mlp.)?fc_in|0)": "linear_1",
        r"(?<=_embedder.)((mlp.)?fc_out|2)": "linear_2",
        r"(condition_embedder.time_modulation.linear|time_projection.1)": "condition_embedder.time_proj",
        r"patch_embedding.proj": "patch_embedding",
        r"^img_emb": "condition_embedder.image_embedder",
        r"(?<=image_embedder.)proj.1": "ff.fc_in",
        r"(?<=image_embedder.)proj.3": "ff.fc_out",
        r"fc_in|(?<=ffn.)0": "net.0.proj",
        r"fc_out|(?<=ffn.)2": "net.2",
        r"(?<=image_embedder.)proj.0": "norm1",
        r"(?<=image_embedder.)proj.4": "norm2",
        r"emb_pos": "pos_embed",
        r"(?<=attn.)([qkv])\.": r"to_\1.",
        r"(?<=attn.)([kv])_img": r"add_\1_proj",
        r"norm_k_img": "norm_added_k",
        r"self_attn": "attn1",
        r"cross_attn": "attn2",
        r"(^head.)?modulation": "scale_shift_table",
        r"before_proj": "proj_in",
        r"after_proj|^head.head": "proj_out",
    },
    foreign_marker="blocks.0.to_q.weight",  # TurboWan has FastVideo's names in Diffusers' folders.
    varying_inputs=("patch_embedding.weight",),  # The text and image models of one size share their LoRAs.
    optional=r"add_[kv]_proj|norm_added_[qk]|image_embedder",
    extras=r"to_gate_compress|proj_l\.|norm_added_q",
)


def block(
    b: Any, attend: Attend, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Tensor:
    gate = getattr(b, "to_gate_compress", None)
    # [batch, 1 or tokens, 6, width]: shift, scale and gate for attention, then the same for the feed-forward.
    timing = temb if temb.ndim == 4 else temb.unsqueeze(1)
    for_all = torch.add(b.scale_shift_table.float(), timing).unbind(2) if timing.shape[1] == 1 else ()

    def table(timing: Tensor, index: int) -> Modulation:
        return for_all[index] if for_all else (timing[:, :, index], b.scale_shift_table[0, index])

    def before(x: Tensor, timing: Tensor, *rotary: Tensor) -> tuple[Tensor, ...]:
        x = modulate(x, b.norm1, table(timing, 1), table(timing, 0))
        return *qkv(b.attn1, x, *rotary), *(() if gate is None else (heads(gate(x), b.attn1.heads),))

    def between(attended: Tensor, x: Tensor, timing: Tensor) -> tuple[Tensor, ...]:
        x, normed = residual_modulate(x, b.attn1.to_out[0](attended), table(timing, 2), b.norm2)
        return x, heads(b.attn2.to_q(normed), b.attn2.heads, b.attn2.norm_q)

    def after(attended: Tensor, x: Tensor, timing: Tensor) -> tuple[Tensor]:
        modulation = b.norm3, table(timing, 4), table(timing, 3)
        x, normed = residual_modulate(x, b.attn2.to_out[0](attended), None, *modulation, inplace=True)
        return (residual(x, mlp(b.ffn, normed), table(timing, 5)),)

    attended = attend.run(_self_attention, *chunked(before, hidden_states, timing, *(x[:, :, 0] for x in rotary_emb)))
    x, queries = chunked(between, attended.flatten(2), hidden_states, timing, inplace=True)
    attended = attend.run(_cross_attention, queries, encoder_hidden_states)
    del queries
    return chunked(after, attended.flatten(2), x, timing, inplace=True)[0]


def _self_attention(attend: Attend, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
    trained = {} if gate is None else {"gate": gate}
    if sla := getattr(attend.block.attn1, "attn_impl", None):
        trained = {f"proj_{name}": tensor for name, tensor in sla.proj_l.named_parameters()}
    return joint_attention(attend, q, k, v, **trained)


def _cross_attention(attend: Attend, q: Tensor, context: Tensor) -> Tensor:
    """The text's keys and values are the same at every step. A picture's tokens come before it, and are seen apart."""
    attn, memo = attend.block.attn2, attend.context.memo
    bias = memo.get("key_bias")
    image, text = context.tensor_split(
        [0 if attn.add_k_proj is None else -(TEXT_TOKENS if bias is None else len(bias))], 1
    )
    is_adapted = hasattr(attn.to_k, "base_layer") or hasattr(attn.to_v, "base_layer")  # A LoRA's strength may change.
    known = {} if bias is None or is_adapted else memo
    if attend.layer not in known:
        k, v = project(text, attn.to_k, attn.to_v)
        known[attend.layer] = heads(k, attn.heads, attn.norm_k), heads(v, attn.heads)
    k, v = known[attend.layer]
    attended = cross_attention(attend, q, k, v, None if bias is None else bias.to(q.device))
    if attn.add_k_proj is None:
        return attended
    # Keeping the picture's keys and values would cost the 14B 420 MB, and save under 0.1% of its work at 832×480×81.
    k, v = project(image, attn.add_k_proj, attn.add_v_proj)
    seen = cross_attention(attend, q, heads(k, attn.heads, attn.norm_added_k), heads(v, attn.heads))
    return attended + seen if torch.is_grad_enabled() else attended.add_(seen)


class DistinctTimesteps(Hook):
    """Embeds each distinct timestep once, where every token has its own: the 5B's 27,000 tokens share two."""

    are_two = False  # A loop that knows this spares the wait for the device that counting them takes.

    def around(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if (tokens := kwargs.get("timestep_seq_len")) is None or torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        call = named_arguments(module, args, kwargs)
        timesteps = call["timestep"].view(-1, tokens)
        if self.are_two:
            distinct = torch.stack(timesteps.aminmax())
            each = (timesteps != distinct[0]).long()
        else:
            distinct, each = timesteps.unique(return_inverse=True)
        embedded, projected, *prompts = self.inner(**call | {"timestep": distinct, "timestep_seq_len": None})
        return embedded[each], projected[each], *prompts


def _cut_timesteps(split: Split, call: Arguments) -> Arguments:
    if (tokens := call.get("timestep_seq_len")) is None:
        return {}
    timesteps = split.cut(call["timestep"].view(-1, tokens), VIDEO)
    return {"timestep": timesteps.flatten(), "timestep_seq_len": timesteps.shape[1]}


def _encode_unpadded(
    pipeline: Any,
    prompt: Any,
    num_videos_per_prompt: int = 1,
    max_sequence_length: int = 226,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Stock masks the padding and zeroes it afterwards, so less of it gives the same."""
    stock = type(pipeline)._get_t5_prompt_embeds
    prompts = map(sys.modules[stock.__module__].prompt_clean, [prompt] if isinstance(prompt, str) else prompt)
    length = max(map(len, pipeline.tokenizer(list(prompts), truncation=True, max_length=max_sequence_length).input_ids))
    embedded = stock(pipeline, prompt, num_videos_per_prompt, length, *args, **kwargs)
    return F.pad(embedded, (0, 0, 0, max_sequence_length - length))


class Wan(Model):
    name, title, denoiser = "wan", "Wan", "WanTransformer3DModel"
    tensor_names: ClassVar = {denoiser: NAMES}
    layers: ClassVar[tuple[str, ...]] = ("blocks",)
    processors = ("WanAttnProcessor",)
    forwards: ClassVar[Mapping[str, Callable[..., Any]]] = {"WanTransformerBlock": block}
    joined: ClassVar = {"attn1.to_qkv": QKV, "attn2.to_kv": QKV[1:]}
    # The text and the picture reach the video through cross-attention alone, so every rank keeps them whole.
    split = SplitPoints(
        first_block="blocks.0",
        streams={"hidden_states": None},
        head=("proj_out", None),
        inputs={"condition_embedder": _cut_timesteps},
        outputs={"rope": lambda split, tables: tuple(split.cut(table) for table in tables)},
    )

    has_previews = True  # All its pipelines step the latents as they are.

    def unpack(self, latents: Tensor, request: Request) -> Tensor:
        return latents[0]

    def defaults(self, asked: Request | None = None) -> dict[str, Any]:
        return super().defaults(asked) | ({"switch_step": None} if "transformer_2" in self.denoisers else {})

    def check(self, request: Request) -> list[str]:
        if (switch := request.switch_step) and switch >= (steps := request.num_inference_steps or math.inf):
            raise SettingsError(
                f"switch_step {switch} leaves none of the {steps} steps to the second expert. Lower it."
            )
        return super().check(request)

    def adjust(self, pipeline: Any, request: Request) -> None:
        super().adjust(pipeline, request)
        if request.switch_step and "switch_step" not in self.names:  # Stock pipelines change experts at a timestep.
            trial = copy.deepcopy(pipeline.scheduler)
            trial.set_timesteps(request.num_inference_steps)
            around = trial.timesteps[request.switch_step - 1 :][:2]
            pipeline.register_to_config(boundary_ratio=float(around.sum()) / 2 / trial.config.num_train_timesteps)

    def dtype_of(self, component: str, dtype: torch.dtype) -> torch.dtype:
        """Wan runs CLIP in float32, and UMT5's weights overflow float16's products."""
        is_wide = component == "image_encoder" or (component == "text_encoder" and dtype == torch.float16)
        return torch.float32 if is_wide else dtype

    @classmethod
    def install(cls, denoiser: Any) -> None:
        ensure_hook(denoiser.condition_embedder, DistinctTimesteps)

    @classmethod
    def prepare(cls, call: Arguments, memo: dict[Any, Any], fused: bool) -> Arguments:
        """Fold the text's identical padding tokens into one, which counts for them all."""
        text = call["encoder_hidden_states"]
        if not fused or torch.is_grad_enabled():
            memo.clear()
            return {}
        if not is_repeated(memo, text):
            differs = (text != text[:, -1:]).any(dim=2).any(dim=0).nonzero()
            bias = torch.zeros(int(differs[-1]) + 2 if len(differs) else 1, device=text.device)
            bias[-1] = math.log(text.shape[1] - len(bias) + 1)
            memo["key_bias"] = bias
        return {"encoder_hidden_states": text[:, : len(memo["key_bias"])].contiguous()}

    @classmethod
    def accelerate(cls, pipeline: Any) -> dict[str, list[str]]:
        stock = getattr(type(pipeline), "_get_t5_prompt_embeds", None)
        if not getattr(stock, "__module__", "").startswith("diffusers.pipelines.wan.") or pipeline.text_encoder is None:
            return {}
        # Unlike a closure, a partial follows a copy of the pipeline.
        ours = vars(pipeline).setdefault("_get_t5_prompt_embeds", partial(_encode_unpadded, pipeline))
        return {"text_encoder": ["padding"]} if getattr(ours, "func", None) is _encode_unpadded else {}
