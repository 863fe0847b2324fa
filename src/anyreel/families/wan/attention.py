"""Sends a stock Wan transformer's attention through `attend`."""

from dataclasses import replace
from typing import Any

import torch
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.hooks import BaseState, StateManager
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformer3DModel
from torch import Tensor

from anyreel.attention import AttentionContext, attend
from anyreel.families.attention_setup import AttentionSetup

_HOOK = "anyreel_position"
TEXT_TOKENS = 512


def fits(denoiser: Any) -> bool:
    """Whether this is a Wan transformer with no attention processor or parallel layout of the user's own."""
    return type(denoiser) is WanTransformer3DModel and all(
        type(processor) in (WanAttnProcessor, SelfAttention, CrossAttention)
        and getattr(processor, "_parallel_config", None) is None
        for processor in denoiser.attn_processors.values()
    )


def install(transformer: Any, setup: AttentionSetup) -> None:
    """Replace the attention processors in place. A second call replaces what the first one did."""
    hooks = HookRegistry.check_if_exists_or_initialize(transformer)
    hooks.remove_hook(_HOOK, recurse=False)
    position = _Position()
    if setup.method is not None:
        hooks.register_hook(position, _HOOK)
    for layer, block in enumerate(transformer.blocks):
        block.attn1.set_processor(SelfAttention(setup, position, layer))
        block.attn2.set_processor(CrossAttention(setup))


class _Branch(BaseState):  # type: ignore[misc]
    """What a sparse method remembers about one guidance branch of one request."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.passes = 0
        self.memory: dict[Any, Any] = {}


class _Position(ModelHook):  # type: ignore[misc]
    """Learns each pass's token grid from its input, and its step and branch from the caller's `cache_context`."""

    _is_stateful = True

    def __init__(self) -> None:
        super().__init__()
        self.branches = StateManager(_Branch)
        self.grid: tuple[int, ...] = ()
        self.context = AttentionContext()

    def pre_forward(self, module: Any, *args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        latents = args[0] if args else kwargs["hidden_states"]
        self.grid = tuple(
            size // patch for size, patch in zip(latents.shape[2:], module.config.patch_size, strict=True)
        )
        self.context = AttentionContext(layers=len(module.blocks))
        try:
            call, branch = self.branches.context, self.branches.get_state()
        except ValueError:  # Called outside a denoising loop.
            return args, kwargs
        if call.step_index == 0:
            branch.reset()
        step = branch.passes if call.step_index is None else call.step_index
        branch.passes += 1
        self.context = replace(
            self.context, step=step, steps=call.num_inference_steps, branch=call.name, state=branch.memory
        )
        return args, kwargs

    def reset_state(self, module: Any) -> None:
        self.branches.reset()
        self.context = AttentionContext()


class SelfAttention:
    def __init__(self, setup: AttentionSetup, position: _Position, layer: int) -> None:
        self.setup, self.position, self.layer = setup, position, layer

    def __call__(
        self, attn: Any, hidden: Tensor, text: None, mask: Tensor | None, rotary: tuple[Tensor, Tensor]
    ) -> Tensor:
        q = rotate(_heads(attn, attn.norm_q(attn.to_q(hidden))), *rotary)
        k = rotate(_heads(attn, attn.norm_k(attn.to_k(hidden))), *rotary)
        v = _heads(attn, attn.to_v(hidden))
        setup = self.setup
        sparse = setup.method is not None
        attended = attend(
            q,
            k,
            v,
            setup.method,
            key_mask=mask,
            kernel=setup.kernel,
            precision=setup.precision,
            grid=self.position.grid if sparse else None,
            context=replace(self.position.context, layer=self.layer) if sparse else None,
        )
        output: Tensor = attn.to_out[0](attended.flatten(2))
        return output


class CrossAttention:
    def __init__(self, setup: AttentionSetup) -> None:
        self.kernel = setup.cross_kernel

    def __call__(self, attn: Any, hidden: Tensor, context: Tensor, mask: Tensor | None, rotary: None) -> Tensor:
        image, text = (None, context) if attn.add_k_proj is None else context.tensor_split([-TEXT_TOKENS], dim=1)
        q = _heads(attn, attn.norm_q(attn.to_q(hidden)))
        k, v = _heads(attn, attn.norm_k(attn.to_k(text))), _heads(attn, attn.to_v(text))
        attended = attend(q, k, v, key_mask=mask, kernel=self.kernel)
        if image is not None:
            k, v = _heads(attn, attn.norm_added_k(attn.add_k_proj(image))), _heads(attn, attn.add_v_proj(image))
            attended = attended + attend(q, k, v, kernel=self.kernel)
        output: Tensor = attn.to_out[0](attended.flatten(2))
        return output


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of channels by its angle. The tables list every angle twice."""
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., ::2], sin[..., ::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2).to(x.dtype)


def _heads(attn: Any, x: Tensor) -> Tensor:
    """[batch, tokens, heads, head_dim] in the dtype of the weights, which is narrower than `x` under float16."""
    narrow = attn.to_q.weight.dtype == torch.float16
    return (x.half() if narrow else x).unflatten(2, (attn.heads, -1))
