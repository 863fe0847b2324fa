"""The denoiser's wrapper, and the one installer of it, for a Generator's models and for `accelerate`'s."""

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Protocol

import torch
from diffusers.hooks.hooks import BaseState, StateManager
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdRef

from anyreel.attention import AttentionContext
from anyreel.errors import UnsupportedError, warn_once
from anyreel.kernels import pool
from anyreel.layers import LAST_STEP, UNTOUCHED, Attend, ForwardContext, TokenLayout
from anyreel.models import model_class
from anyreel.models.base import Model
from anyreel.optimize.compiling import compile_blocks
from anyreel.optimize.hooks import Hook, ensure_hook, has_no_hooks
from anyreel.optimize.options import AttentionOptions, SpeedOptions
from anyreel.optimize.rows import is_memory_short
from anyreel.optimize.step_cache import cached_pass
from anyreel.parallel.points import Arguments, named_arguments, split_tokens, with_arguments
from anyreel.platforms import Device
from anyreel.runtime.loop import LoopState
from anyreel.runtime.sdpa import SdpaRedirect
from anyreel.runtime.state import is_plain, map_tensors

_SDPA_BACKENDS = ("native", "_native_cudnn", "_native_efficient", "_native_flash", "_native_math")
_STOCK_MODULES = ("torch.", "diffusers.", "peft.", "anyreel.")
_LAYOUT = "token layout"  # in `ForwardContext.memo`
_TIMESTEP = ("timestep", "timesteps", "t")


class Driver(Protocol):
    """A Generator's run, which has a say in each pass."""

    has_callbacks: bool  # whether the pipeline calls a user's code between passes

    def warn(self, message: str) -> None: ...

    def run_pass(self, name: str, call: Arguments, enter: Callable[[], None], compute: Callable[[], Any]) -> Any:
        """Must call `enter`, which moves the loop's state on, before `compute`."""


def check_denoiser(kind: type[nn.Module], speed: SpeedOptions) -> None:
    """Refuse what cannot work with this class of denoiser."""
    if model_class(kind.__name__).denoiser is None:
        speed.attention.require_dense(f"this {kind.__name__}")
    is_control = "Control" in kind.__name__ and "Transformer" not in kind.__name__
    if speed.step_cache and (is_control or inspect.signature(kind.forward).parameters.keys().isdisjoint(_TIMESTEP)):
        raise UnsupportedError(f"step_cache cannot follow the steps of a {kind.__name__}. Leave it out.")


def check_processors(denoiser: nn.Module, options: AttentionOptions) -> None:
    """Refuse attention settings that would not reach a denoiser which its user has set up in Diffusers."""
    for module in denoiser.modules() if options != AttentionOptions() else ():
        if elsewhere := _other_backend(getattr(module, "processor", None)):
            raise UnsupportedError(
                f"This {type(denoiser).__name__} sends its attention to {elsewhere}, where the attention settings "
                "cannot reach it. Switch that off first, or leave those settings out."
            )


def joined_linears(denoiser: nn.Module) -> dict[str, list[str]]:
    """The path of each layer that the model's file joins, with the paths of its parts."""
    model, modules, groups = model_class(type(denoiser).__name__), dict(denoiser.named_modules()), {}
    for path, block in modules.items():
        for name, parts in model.joined.items() if type(block).__name__ in model.forwards else ():
            sources = [f"{path}.{name.rpartition('.')[0]}.{part}" for part in parts]
            if all(source in modules for source in sources):
                groups[f"{path}.{name}"] = sources
    return groups


def install(
    denoiser: nn.Module,
    name: str,
    speed: SpeedOptions,
    device: Device,
    loop: LoopState,
    *,
    attention_dtype: torch.dtype | None = None,
    input_dtype: torch.dtype | None = None,
) -> "DenoiserHook":
    """Change `denoiser` in place. A second call replaces the first one's choices.

    `attention_dtype` is for attention that is narrower than the activations. `input_dtype` is that of the latents.
    """
    model, hook = model_class(type(denoiser).__name__), ensure_hook(denoiser, DenoiserHook)
    hook.model, hook.name, hook.speed, hook.loop, hook.input_dtype = model, name, speed, loop, input_dtype
    hook.latents = list(inspect.signature(type(denoiser).forward).parameters)[1]
    hook.context.options, hook.context.dtype = speed.attention, attention_dtype
    layers = [block for path in model.layers for block in denoiser.get_submodule(path).children()]
    others = [block for block in denoiser.modules() if type(block).__name__ in model.forwards and block not in layers]
    hook.layers, hook.blocks = len(layers), []
    for layer, block in [*enumerate(layers), *((None, block) for block in others)]:
        hook.blocks.append(own := ensure_hook(block, _BlockHook))
        own.parent, own.attend = hook, Attend(block, hook.context, layer)
    hook.check_blocks()
    model.install(denoiser)
    _empty_method_caches_with(denoiser)
    compile_blocks(denoiser, device if speed.compile else None)
    return hook


def _empty_method_caches_with(denoiser: nn.Module) -> None:
    """Diffusers caches some rotary tables in their class, which would keep them on the device after the model."""
    for kind in {type(part) for part in denoiser.modules()}:
        for method in filter(inspect.isfunction, vars(kind).values()):
            if "cached" in method.__code__.co_freevars:  # as `lru_cache_unless_export` names it
                weakref.finalize(denoiser, inspect.getclosurevars(method).nonlocals["cached"].cache_clear)


class DenoiserHook(Hook):
    """Follows the loop, reads the token layout, and runs each pass through the step cache and across the ranks."""

    _is_stateful = True  # so that Diffusers tells `told` its `cache_context`
    model: type[Model]
    name: str
    speed: SpeedOptions
    loop: LoopState
    input_dtype: torch.dtype | None
    latents: str  # the name of the argument: every denoiser takes them first, and some as a list
    layers: int
    blocks: list["_BlockHook"]
    driver: Driver | None = None

    def __init__(self) -> None:
        super().__init__()
        self.context, self.told = ForwardContext(), StateManager(BaseState)

    @property
    def is_fused(self) -> bool:
        return bool(self.blocks) and all(block.forward is not None for block in self.blocks)

    def check_blocks(self) -> None:
        for block in self.blocks:
            block.check()

    def warn(self, message: str) -> None:
        (self.driver.warn if self.driver else warn_once)(message)

    def reset_state(self, module: nn.Module) -> None:
        """Diffusers calls this when a pipeline's call ends."""
        self.told.reset()
        if self.driver is None:
            self.loop.forget()

    def around(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self._one_pass(module, args, kwargs)
        if self.speed.attention.method is None and not self.speed.step_cache:
            # These need nothing of the loop, which keeps a model that the user compiled whole in one graph.
            return self._compute(module, args, kwargs)
        return torch.compiler.disable(self._one_pass, recursive=False)(module, args, kwargs)

    def _one_pass(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        call = named_arguments(module, args, kwargs)
        enter, compute = partial(self._enter, call), partial(self._cached, module, args, kwargs, call)
        if self.driver is not None:
            return self.driver.run_pass(self.name, call, enter, compute)
        enter()
        return compute()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, call: Arguments) -> None:
        self.loop.enter(self.name, next((call[name] for name in _TIMESTEP if name in call), None))
        if self.loop.pipeline is None:
            with suppress(ValueError):
                told = self.told.context
                if told.step_index is not None and told.num_inference_steps:
                    self.loop.enter_at(self.name, told.step_index, told.num_inference_steps)

    def _cached(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments, call: Arguments) -> Any:
        loop, threshold = self.loop, self.speed.step_cache
        first = self.latents
        if self.input_dtype is not None and first in call:  # A pipeline may have drawn or encoded them in another.
            call[first] = tree_map_only(Tensor, partial(_cast, self.input_dtype), call[first])
        compute = partial(self._shared, module, args, kwargs, call)
        if threshold and not loop.running:
            self.warn("step_cache skips nothing here: it follows the scheduler of the pipeline that was accelerated.")
        if not (threshold and loop.running):
            return compute()
        latents = call[first] if isinstance(call[first], Tensor) else torch.stack(tree_leaves(call[first]))
        state = loop.state.setdefault("step_cache", {})
        return cached_pass(compute, latents, state, threshold, step=loop.step, steps=loop.steps, branch=loop.branch)

    def _shared(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments, call: Arguments) -> Any:
        with ExitStack() as stack:
            # Or the blocks would keep the loop's state alive after it has ended.
            stack.callback(vars(self.context).update, memo={}, position=AttentionContext(layers=self.layers))
            if self.blocks:
                call = self._read(module, call)
                if self.model.split is not None and self.context.tokens is not None:
                    stack.enter_context(split_tokens(module, self.model.split, self.context.tokens.segments))
            if self.is_fused and not (self.speed.compile or torch.compiler.is_compiling() or is_memory_short()):
                stack.enter_context(pool.Pool().lending())
            return self._compute(module, *with_arguments(module, args, kwargs, call))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _read(self, module: Any, call: Arguments) -> Arguments:
        """Tell the blocks about this pass, and return its arguments as the model's file changes them."""
        loop, context, method = self.loop, self.context, self.speed.attention.method
        if self.driver is None:  # A user's code may have run since the last pass.
            self.check_blocks()
        context.position, context.memo = AttentionContext(layers=self.layers), {}
        if loop.running:
            state = loop.state.setdefault("attention", {})
            context.memo = loop.memos[loop.branch]
            context.position = AttentionContext(
                step=loop.step, steps=loop.steps, branch=loop.branch, layers=self.layers, state=state
            )
        if self.driver is None or self.driver.has_callbacks:  # A user's code may have written to any tensor.
            context.memo.pop(UNTOUCHED, None)
            context.memo.pop(_LAYOUT, None)
        call = call | self.model.prepare(call, context.memo, self.is_fused)
        context.tokens = self._layout(module, call)
        if loop.running and loop.step + 1 == loop.steps:
            context.memo[LAST_STEP] = True
        if method is None:
            return call
        if self.model.caches and not self._runs_whole_pass(module):
            raise UnsupportedError(
                f"Attention method {method.name} cannot reach this {type(module).__name__}, whose own code runs "
                "because it has a hook, a processor or a layer of yours. Remove that, or use attention 'dense'."
            )
        if (grid := context.tokens.grid) is None:
            raise UnsupportedError(
                f"Attention method {method.name} needs tokens that form one grid, and this request adds others, such "
                "as those of a reference picture of another size. Use attention 'dense'."
            )
        if method.keeps_first_frame and grid[0] == 1:
            self.warn(f"{method.name} attention sees all of the first frame, so in a picture it skips nothing.")
        if method.dense_steps and not loop.running:
            self.warn("The transformer runs outside its pipeline's sampling loop, so no step is kept dense.")
        return call

    def _layout(self, module: Any, call: Arguments) -> TokenLayout:
        """Reading positions waits for the device, so it is done again only when the pass has other tensors."""
        memo, shapes = self.context.memo, tree_map_only(Tensor, Tensor.size, call.get(self.latents))
        changing = self.latents, *_TIMESTEP, *self.model.changing
        others = {name: value for name, value in call.items() if name not in changing}
        key = (shapes, map_tensors(WeakIdRef, others)) if is_plain(others) else None
        if key is None or memo.get(_LAYOUT, (None,))[0] != key:
            memo[_LAYOUT] = key, self.model.tokens(module.config, call)
        layout: TokenLayout = memo[_LAYOUT][1]
        return layout

    def _runs_whole_pass(self, module: nn.Module) -> bool:
        return self.is_fused and getattr(self.inner, "__func__", None) is type(module).forward

    def _compute(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if self.model.whole_pass and self._runs_whole_pass(module):
            output = self.model.whole_pass(module, self.context.memo, named_arguments(module, args, kwargs))
            if output is not NotImplemented:
                return output
        if self.blocks:
            return self.inner(*args, **kwargs)
        with SdpaRedirect(self.context, self.warn):
            return self.inner(*args, **kwargs)


class _BlockHook(Hook):
    """Runs the forward from the model's file, or else the stock one with its attention redirected."""

    parent: DenoiserHook
    attend: Attend
    forward: Callable[..., Any] | None = None

    def check(self) -> None:
        """Our forward steps around modules, so it gives way to a hook, a processor or a layer of the user's."""
        block, model = self.attend.block, self.parent.model
        _, *parts = block.modules()
        is_stock = (
            getattr(self.inner, "__func__", None) is type(block).forward
            and has_no_hooks(*parts)
            and all(_is_stock(part, model) for part in parts)
        )
        self.forward = model.forwards.get(type(block).__name__) if is_stock else None

    def around(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = NotImplemented if self.forward is None else self.forward(module, self.attend, *args, **kwargs)
        # A compiler that read the layer's number would make a graph for each.
        is_last = not torch.compiler.is_compiling() and self.attend.layer == self.parent.layers - 1
        if is_last or output is NotImplemented:
            pool.clear()  # Stock code, such as the model's head, needs the room.
        if output is not NotImplemented:
            return output
        with SdpaRedirect(self.attend.context, self.parent.warn, self.attend):
            return self.inner(*args, **kwargs)


def _is_stock(part: nn.Module, model: type[Model]) -> bool:
    if (processor := vars(part).get("processor") or part._modules.get("processor")) is not None:
        kind = type(processor)
        if kind.__name__ not in model.processors or not kind.__module__.startswith("diffusers."):
            return False
        if _other_backend(processor):
            return False
    if isinstance(part, nn.Dropout):
        return not (part.training and part.p)
    return isinstance(part, nn.Linear) or type(part).__module__.startswith(_STOCK_MODULES)


def _other_backend(processor: Any) -> str | None:
    """What the user has set up in Diffusers to compute attention in place of one call of SDPA."""
    if getattr(processor, "_parallel_config", None) is not None:
        return "Diffusers' context parallelism"
    backend = getattr(getattr(processor, "_attention_backend", None), "value", "native")
    return None if backend in _SDPA_BACKENDS else f"Diffusers' {backend} backend"


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
