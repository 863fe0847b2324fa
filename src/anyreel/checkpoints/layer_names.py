"""What each model's own code, and ComfyUI after it, calls the layers that Diffusers renamed.

A table maps such a name to Diffusers'. `#` is a block's number. Dots and underscores count as the same on the left.
A tuple is one layer that Diffusers splits along its outputs.
"""

import re
from collections.abc import Collection, Mapping


class Swapped(str):
    """A layer whose outputs, where they are just a shift and a scale, come in the other order."""


Table = Mapping[str, str | tuple[str, ...]]


def _inside(theirs: str, ours: str, table: Table) -> Table:
    return {
        f"{theirs}.{name}": tuple(f"{ours}.{part}" for part in to)
        if isinstance(to, tuple)
        else type(to)(f"{ours}.{to}")
        for name, to in table.items()
    }


def _embedder(theirs: str, ours: str) -> Table:
    layers = {"0": "linear_1", "mlp.0": "linear_1", "in_layer": "linear_1", "linear_1": "linear_1"}
    layers |= {"2": "linear_2", "mlp.2": "linear_2", "out_layer": "linear_2", "linear_2": "linear_2"}
    return _inside(theirs, ours, layers)


def _feed_forward(theirs: str, ours: str) -> Table:
    return _inside(theirs, ours, {"0": "net.0.proj", "fc1": "net.0.proj", "2": "net.2", "fc2": "net.2"})


def _norms(query: str, key: str) -> Table:
    queries = dict.fromkeys(("q_norm", "norm_q", "ln_q", "norm.query_norm"), query)
    return queries | dict.fromkeys(("k_norm", "norm_k", "ln_k", "norm.key_norm"), key)


_QKV = ("to_q", "to_k", "to_v")
_ADDED_QKV = ("add_q_proj", "add_k_proj", "add_v_proj")
_IMAGE_ATTENTION: Table = {"qkv": _QKV, "proj": "to_out.0", **_norms("norm_q", "norm_k")}
_TEXT_ATTENTION: Table = {"qkv": _ADDED_QKV, "proj": "to_add_out", **_norms("norm_added_q", "norm_added_k")}
_FINAL_LAYER: Table = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": Swapped("norm_out.linear")}

_WAN_ATTENTION: Table = {
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "o": "to_out.0",
    "k_img": "add_k_proj",
    "v_img": "add_v_proj",
    "norm_k_img": "norm_added_k",
    **_norms("norm_q", "norm_k"),
}
_WAN_BLOCK: Table = {
    **_inside("self_attn", "attn1", _WAN_ATTENTION),
    **_inside("cross_attn", "attn2", _WAN_ATTENTION),
    **_feed_forward("ffn", "ffn"),
    "norm3": "norm2",
    "modulation": "scale_shift_table",
    "before_proj": "proj_in",
    "after_proj": "proj_out",
    # What few-step checkpoints add.
    "self_attn.to_gate_compress": "to_gate_compress",
    "attn1.to_gate_compress": "to_gate_compress",
    "self_attn.proj_l": "attn1.attn_impl.proj_l",
    "self_attn.attn_impl.proj_l": "attn1.attn_impl.proj_l",
    "self_attn.attn_op.local_attn.proj_l": "attn1.attn_impl.proj_l",
    "attn1.attn_op.local_attn.proj_l": "attn1.attn_impl.proj_l",
}
_FASTVIDEO_BLOCK: Table = {
    **{name: f"attn1.{name}" for name in (*_QKV, "norm_q", "norm_k")},
    "to_out": "attn1.to_out.0",
    "attn2.to_out": "attn2.to_out.0",
    "self_attn_residual_norm.norm": "norm2",
    "ffn.fc_in": "ffn.net.0.proj",
    "ffn.fc_out": "ffn.net.2",
}
_FASTVIDEO_EMBEDDERS: Table = {
    **_inside("text_embedder", "text_embedder", {"fc_in": "linear_1", "fc_out": "linear_2"}),
    **_inside("time_embedder.mlp", "time_embedder", {"fc_in": "linear_1", "fc_out": "linear_2"}),
    **_inside("image_embedder.ff", "image_embedder.ff", {"fc_in": "net.0.proj", "fc_out": "net.2"}),
    "time_modulation.linear": "time_proj",
}
_WAN: Table = {
    **_inside("blocks.#", "blocks.#", {**_WAN_BLOCK, **_FASTVIDEO_BLOCK}),
    **_inside("condition_embedder", "condition_embedder", _FASTVIDEO_EMBEDDERS),
    "patch_embedding.proj": "patch_embedding",
    **_inside("vace_blocks.#", "vace_blocks.#", _WAN_BLOCK),
    **_embedder("time_embedding", "condition_embedder.time_embedder"),
    **_embedder("text_embedding", "condition_embedder.text_embedder"),
    **_inside(
        "img_emb",
        "condition_embedder.image_embedder",
        {"proj.0": "norm1", "proj.1": "ff.net.0.proj", "proj.3": "ff.net.2", "proj.4": "norm2", "emb_pos": "pos_embed"},
    ),
    "time_projection.1": "condition_embedder.time_proj",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}

_DOUBLE_BLOCK: Table = {
    **_inside("img_attn", "attn", _IMAGE_ATTENTION),
    **_inside("txt_attn", "attn", _TEXT_ATTENTION),
    **_feed_forward("img_mlp", "ff"),
    **_feed_forward("txt_mlp", "ff_context"),
    **dict.fromkeys(("img_mod.lin", "img_mod.linear"), "norm1.linear"),
    **dict.fromkeys(("txt_mod.lin", "txt_mod.linear"), "norm1_context.linear"),
    # XLabs' LoRAs.
    **_inside(
        "processor",
        "attn",
        {"qkv_lora1": _QKV, "qkv_lora2": _ADDED_QKV, "proj_lora1": "to_out.0", "proj_lora2": "to_add_out"},
    ),
}
_SINGLE_BLOCK: Table = {
    "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
    "linear2": "proj_out",
    **dict.fromkeys(("modulation.lin", "modulation.linear"), "norm.linear"),
    **_norms("attn.norm_q", "attn.norm_k"),
    "processor.qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "processor.proj": "proj_out",
}
_FLUX: Table = {
    **_inside("double_blocks.#", "transformer_blocks.#", _DOUBLE_BLOCK),
    **_inside("single_blocks.#", "single_transformer_blocks.#", _SINGLE_BLOCK),
    **_embedder("time_in", "time_text_embed.timestep_embedder"),
    **_embedder("vector_in", "time_text_embed.text_embedder"),
    **_embedder("guidance_in", "time_text_embed.guidance_embedder"),
    **_FINAL_LAYER,
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
}

_REFINER_BLOCK: Table = {
    **_inside("self_attn", "attn", _IMAGE_ATTENTION),
    **_feed_forward("mlp", "ff"),
    "norm1": "norm1",
    "norm2": "norm2",
    "adaLN_modulation.1": "norm_out.linear",
}
_REFINER: Table = {
    **_inside("individual_token_refiner.blocks.#", "token_refiner.refiner_blocks.#", _REFINER_BLOCK),
    **_embedder("t_embedder", "time_text_embed.timestep_embedder"),
    **_embedder("c_embedder", "time_text_embed.text_embedder"),
    "input_embedder": "proj_in",
}
_HUNYUAN_VIDEO: Table = {**_FLUX, **_inside("txt_in", "context_embedder", _REFINER), "img_in.proj": "x_embedder.proj"}

_JOINT_BLOCK: Table = {
    **_inside("x_block.attn", "attn", _IMAGE_ATTENTION),
    **_inside("x_block.attn2", "attn2", _IMAGE_ATTENTION),
    **_inside("context_block.attn", "attn", _TEXT_ATTENTION),
    **_feed_forward("x_block.mlp", "ff"),
    **_feed_forward("context_block.mlp", "ff_context"),
    "x_block.adaLN_modulation.1": "norm1.linear",
    "context_block.adaLN_modulation.1": Swapped("norm1_context.linear"),
}
_SD3: Table = {
    **_inside("joint_blocks.#", "transformer_blocks.#", _JOINT_BLOCK),
    **_embedder("t_embedder", "time_text_embed.timestep_embedder"),
    **_embedder("y_embedder", "time_text_embed.text_embedder"),
    **_FINAL_LAYER,
    "x_embedder.proj": "pos_embed.proj",
    "pos_embed": "pos_embed.pos_embed",
}

_LTX: Table = {
    **_inside("transformer_blocks.#.attn1", "transformer_blocks.#.attn1", _norms("norm_q", "norm_k")),
    **_inside("transformer_blocks.#.attn2", "transformer_blocks.#.attn2", _norms("norm_q", "norm_k")),
    **_embedder("adaln_single.emb.timestep_embedder", "time_embed.emb.timestep_embedder"),
    "adaln_single.linear": "time_embed.linear",
    "patchify_proj": "proj_in",
}

_RESNET: Table = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_UNET_ENDS: Table = {
    **_embedder("time_embed", "time_embedding"),
    **_embedder("label_emb.0", "add_embedding"),
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}

_TABLES = {
    "FluxTransformer2DModel": _FLUX,
    "HunyuanVideoTransformer3DModel": _HUNYUAN_VIDEO,
    "LTXVideoTransformer3DModel": _LTX,
    "SD3Transformer2DModel": _SD3,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
}


def table_for(class_name: str, tensors: Collection[str]) -> Table:
    """Empty for a model that is known by Diffusers' names alone, as Qwen-Image is."""
    return _unet_table(tensors) if class_name == "UNet2DConditionModel" else _TABLES.get(class_name, {})


def _unet_table(tensors: Collection[str]) -> Table:
    """Stable Diffusion numbers its stages straight through, so their names depend on the sizes of the levels."""
    layers = {name.rpartition(".")[0] for name in tensors}
    table = dict(_UNET_ENDS)

    def attention(theirs: str, ours: str) -> bool:
        inner = {theirs + layer.removeprefix(ours): layer for layer in layers if layer.startswith(f"{ours}.")}
        table.update(inner)
        return bool(inner)

    for side, theirs, stage in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        found = (re.fullmatch(rf"{side}_blocks\.(\d+)\.resnets\.(\d+)\.conv1", layer) for layer in layers)
        resnets = sorted((int(match[1]), int(match[2])) for match in found if match)
        for level, index in resnets:
            ours = f"{side}_blocks.{level}"
            table.update(_inside(f"{theirs}.{stage}.0", f"{ours}.resnets.{index}", _RESNET))
            attends = attention(f"{theirs}.{stage}.1", f"{ours}.attentions.{index}")
            stage += 1
            if (level, index + 1) in resnets:
                continue
            if f"{ours}.upsamplers.0.conv" in layers:
                table[f"{theirs}.{stage - 1}.{1 + attends}.conv"] = f"{ours}.upsamplers.0.conv"
            elif f"{ours}.downsamplers.0.conv" in layers:
                table[f"{theirs}.{stage}.0.op"] = f"{ours}.downsamplers.0.conv"
                stage += 1
    table.update(_inside("middle_block.0", "mid_block.resnets.0", _RESNET))
    attention("middle_block.1", "mid_block.attentions.0")
    table.update(_inside("middle_block.2", "mid_block.resnets.1", _RESNET))
    return table
