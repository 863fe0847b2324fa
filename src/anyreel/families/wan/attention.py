"""Attention processors for a stock Wan transformer, which send its attention through `attend`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyreel import parallel
from anyreel.attention import attend
from anyreel.errors import UnsupportedError
from anyreel.families.attention_setup import AttentionSetup
from anyreel.families.wan.passes import Passes
from anyreel.families.wan.trained import projection_tensors
from anyreel.optimize.compiling import Opaque
from anyreel.optimize.rows import by_rows

TEXT_TOKENS = 512


class _Processor(Opaque):
    _parallel_config = None  # Diffusers sets this when it splits the tokens across ranks.

    def __init__(self, attn: Any, setup: AttentionSetup, passes: Passes, layer: int, dtype: torch.dtype | None) -> None:
        """`dtype` is attention's own, where it is narrower than that of the activations around it."""
        super().__init__()
        self.attn, self.setup, self.passes, self.layer, self.dtype = attn, setup, passes, layer, dtype

    def _check(self, mask: Tensor | None) -> None:
        if mask is not None or self._parallel_config is not None:
            raise UnsupportedError(
                "An accelerated Wan transformer takes neither an attention mask nor Diffusers' context parallelism. "
                "Restore its processors with set_attn_processor(WanAttnProcessor())."
            )


class SelfAttention(_Processor):
    gate: Any = None  # VSA's trained layer, which belongs to the block

    def __call__(self, attn: Any, hidden: Tensor, text: None, mask: None, rotary: tuple[Tensor, Tensor]) -> Tensor:
        def project(hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
            if attn.fused_projections:
                q, k, v = attn.to_qkv(hidden).chunk(3, dim=-1)
            else:
                q, k, v = attn.to_q(hidden), attn.to_k(hidden), attn.to_v(hidden)
            q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in (attn.norm_q(q), attn.norm_k(k), v))
            gate = () if self.gate is None else (self.gate(hidden).unflatten(2, (attn.heads, -1)),)
            return tuple(x.to(self.dtype or v.dtype) for x in (rotate(q, cos, sin), rotate(k, cos, sin), v, *gate))

        self._check(mask)
        attended = self.run(*by_rows(project, hidden, *rotary))
        return _project_out(attn, attended)

    def compute(self, *tensors: Tensor) -> Tensor:
        q, k, v, *gate = tensors
        return parallel.attend(
            q,
            k,
            v,
            self.setup.method,
            grid=self.passes.grid,
            kernel=self.setup.kernel,
            precision=self.setup.precision,
            context=replace(self.passes.context, layer=self.layer),
            tensors={"gate": gate[0]} if gate else projection_tensors(self.attn),
        )


class CrossAttention(_Processor):
    def __call__(self, attn: Any, hidden: Tensor, context: Tensor, mask: None, rotary: None) -> Tensor:
        def project(hidden: Tensor) -> tuple[Tensor]:
            return (self._heads(attn.norm_q(attn.to_q(hidden))),)

        self._check(mask)
        return _project_out(attn, self.run(*by_rows(project, hidden), context))

    def compute(self, *tensors: Tensor) -> Tensor:
        q, context = tensors
        attn, folded, kernel = self.attn, self.passes.text, self.setup.cross_kernel
        # Image-to-video puts the picture's tokens before the text, and attends to each separately.
        text_tokens = TEXT_TOKENS if folded is None else folded.tokens.shape[1]
        image, text = (None, context) if attn.add_k_proj is None else context.tensor_split([-text_tokens], dim=1)
        # A LoRA's strength may change between steps.
        is_adapted = any(hasattr(getattr(attn, name, None), "base_layer") for name in ("to_k", "to_v", "to_kv"))
        known = {} if folded is None or is_adapted else folded.keys_and_values
        if self.layer not in known:
            k, v = attn.to_kv(text).chunk(2, dim=-1) if attn.fused_projections else (attn.to_k(text), attn.to_v(text))
            known[self.layer] = self._heads(attn.norm_k(k)), self._heads(v)
        k, v = known[self.layer]
        attended = attend(q, k, v, key_bias=None if folded is None else folded.key_bias.to(q.device), kernel=kernel)
        if image is not None:
            k, v = self._heads(attn.norm_added_k(attn.add_k_proj(image))), self._heads(attn.add_v_proj(image))
            attended = attended + attend(q, k, v, kernel=kernel)
        return attended

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (self.attn.heads, -1)).to(self.dtype or x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of channels by its angle. The tables list every angle twice."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.addcmul(x * cos, torch.stack((-odd, even), dim=-1).flatten(-2), sin)


def _project_out(attn: Any, attended: Tensor) -> Tensor:
    return by_rows(lambda rows: (attn.to_out[0](rows),), attended.flatten(2))[0]
