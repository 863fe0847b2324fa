"""The layers that training with a sparse attention method adds to Wan's blocks, for which Diffusers has no place."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from anyreel.families.wan.variants import TRAINED_LAYERS


def add_trained_layers(method: str | None, transformer: Any, stored: Collection[str]) -> None:
    """Give an empty transformer the layers of `method` that its files have."""
    if method not in TRAINED_LAYERS:
        return
    heads, head_dim = transformer.config.num_attention_heads, transformer.config.attention_head_dim
    for index, block in enumerate(transformer.blocks):
        name = f"blocks.{index}.{TRAINED_LAYERS[method]}"
        if f"{name}.weight" not in stored:
            continue
        width = heads * head_dim if method == "vsa" else head_dim
        layer = nn.Linear(width, width, bias=f"{name}.bias" in stored, device="meta")
        if method == "vsa":
            block.to_gate_compress = layer
        else:
            block.attn1.attn_impl = nn.ModuleDict({"proj_l": layer})


def projection_tensors(attn: Any) -> dict[str, Tensor]:
    """SLA's, by the names that `attend` takes."""
    if not hasattr(attn, "attn_impl"):
        return {}
    return {f"proj_{name}": tensor for name, tensor in attn.attn_impl.proj_l.named_parameters()}
