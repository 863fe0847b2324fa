"""Redirects the SDPA calls made inside one module, and nowhere else, to `attend`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from anyreel.attention import attend
from anyreel.families.attention_setup import AttentionSetup
from anyreel.families.generic.passes import Passes
from anyreel.families.profiles import profile_of
from anyreel.optimize.hooks import Hook, ensure_hook, find_hook


def intercept_sdpa(
    denoiser: nn.Module,
    setup: AttentionSetup,
    warn: Callable[[str], None],
    dtype: torch.dtype | None = None,
    scheduler: Callable[[], Any] | None = None,
) -> None:
    """A second call replaces what the first one did. `warn` hears of calls that only SDPA can compute.

    `dtype` is attention's own, where it is narrower than that of the activations around it.
    `scheduler` gives that of the request in progress, from which sparse methods learn the step.
    """
    hook = ensure_hook(denoiser, _Intercepting)
    hook.setup, hook.warn, hook.dtype, hook.is_on = setup, warn, dtype, True
    if profile := profile_of(type(denoiser).__name__):
        hook.passes = hook.passes or Passes(denoiser, profile)
        hook.passes.configure(setup, scheduler, warn)


def stop_intercepting(denoiser: nn.Module) -> None:
    if hook := find_hook(denoiser, _Intercepting):
        hook.is_on = False


class _Intercepting(Hook):
    is_on: bool
    setup: AttentionSetup
    warn: Callable[[str], None]
    dtype: torch.dtype | None
    passes: Passes | None = None

    def around(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return self.inner(*args, **kwargs)
        if self.passes is not None:
            self.passes.enter(module, args, kwargs)
        # Many models bypass Diffusers' attention dispatcher, but all of them end in this one torch function.
        with _Redirect(self):
            return self.inner(*args, **kwargs)


class _Redirect(TorchFunctionMode):
    def __init__(self, hook: _Intercepting) -> None:
        super().__init__()
        self.setup, self.cross_kernel = hook.setup, hook.setup.cross_kernel
        self.warn, self.dtype, self.passes = hook.warn, hook.dtype, hook.passes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            func = self._sdpa
        elif func is Tensor.unflatten:
            func = torch.unflatten  # The same, but torch.compile cannot trace the method inside a mode.
        return func(*args, **(kwargs or {}))

    def _sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        setup, passes = self.setup, self.passes
        layer = None if passes is None else passes.layer
        if obstacle := _obstacle(query, key, value, attn_mask, dropout_p, is_causal):
            if passes is None or layer is not None:  # Before its blocks, a profiled model only prepares its text.
                self.warn(f"Some of this model's attention {obstacle}; those calls stay on SDPA.")
            return scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if key.shape[1] != query.shape[1]:
            key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
        if torch.is_autocast_enabled(query.device.type):
            query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
        wide = query.dtype
        query, key, value = (x.to(self.dtype or wide) for x in (query, key, value))
        per_key = None if attn_mask is None else _as_4d(attn_mask)[:, :, 0]
        if per_key is not None and per_key.shape[2] == 1:  # Where workers share the keys, a mask spans them all.
            per_key = per_key.expand(-1, -1, key.shape[2])
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        is_self = q.shape[1] == k.shape[1]
        if passes is not None and layer is not None and is_self:
            if passes.profile.text == "apart":
                passes.layer = None  # The text may happen to be as long as the video.
            q = q if scale is None else q * (scale * q.shape[3] ** 0.5)
            attended = layer.run(q, k, v, *(() if per_key is None else (per_key,)))
        else:
            is_mask, is_self = per_key is not None and per_key.dtype == torch.bool, is_self and passes is None
            attended = attend(
                q,
                k,
                v,
                scale=scale,
                key_mask=per_key if is_mask else None,
                key_bias=None if is_mask else per_key,
                kernel=setup.kernel if is_self else self.cross_kernel,
                precision=setup.precision if is_self else "native",
            )
        return attended.transpose(1, 2).to(wide)


def _obstacle(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool
) -> str | None:
    if causal:
        return "is causal"
    if dropout:
        return "uses dropout"
    if query.ndim != 4 or key.shape != value.shape or query.shape[::3] != key.shape[::3]:
        return "has values or batches shaped unlike its queries"
    if mask is not None and _as_4d(mask).shape[2] > 1 and _as_4d(mask).stride(2) != 0:
        return "has a mask that differs between queries"
    return None


def _as_4d(mask: Tensor) -> Tensor:
    return mask[(None,) * (4 - mask.ndim)]
