"""Loads a model but for its blocks, whose weights are then placed as the plan says."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from anyreel.checkpoints import Component, load_model, read_deferred
from anyreel.checkpoints.source import Progress
from anyreel.kernels.linear.build import plan_linears
from anyreel.optimize.float16 import widen_linears
from anyreel.optimize.linears import Groups, block_linears, replace_group
from anyreel.optimize.offload.blocks import Blocks
from anyreel.optimize.offload.cache import NoRoomError, cached, is_worth_caching
from anyreel.optimize.offload.layout import BlockLayout
from anyreel.optimize.offload.naming import find_blocks
from anyreel.optimize.offload.preparing import FromCheckpoint, StockLinear
from anyreel.optimize.offload.sources import BlockStore
from anyreel.platforms import Device


def load_blocks(
    component: Component,
    *,
    device: Device,
    dtype: torch.dtype,
    quantize: str | None,
    warn: Callable[[str], None],
    groups: Callable[[nn.Module], Groups] = block_linears,
    extend: Callable[[nn.Module, Collection[str]], None] | None = None,
    mapped: Sequence[str] = (),
    widen: bool = False,
) -> tuple[nn.Module, Blocks]:
    """The model, which can run once its blocks have been placed.

    `groups` is given the empty model, and names the linear layers to fuse, pack or quantize. `widen` is for float16, as
    in `widen_linears`. `extend` and `mapped` are those of `load_model`.
    """
    linears = plan_linears(device, dtype, quantize)
    paths: list[str] = []
    in_blocks: dict[str, Sequence[str]] = {}

    def defer(model: nn.Module) -> list[str]:
        paths.extend(_separable_blocks(model))
        return paths

    def convert(model: nn.Module, read: Callable[[str], None]) -> None:
        prefixes = tuple(f"{path}." for path in _separable_blocks(model))
        for name, sources in groups(model).items():
            if name.startswith(prefixes):
                in_blocks[name] = sources
                continue
            for source in sources:
                read(source)
            replace_group(model, name, sources, device, quantize)

    with torch.inference_mode(False), torch.no_grad():
        model = load_model(
            component,
            dtype=dtype,
            device=device.torch_device,
            float64=device.supports.float64,
            mapped=mapped,
            extend=extend,
            defer=defer,
            convert=convert,
        )
        replaced = {name: [_stock(model, source) for source in sources] for name, sources in in_blocks.items()}
        for name, sources in in_blocks.items():
            replace_group(model, name, sources, device, quantize)
        if widen:
            widen_linears(model)
        layouts = [BlockLayout(path, model.get_submodule(path), device.torch_device) for path in paths]
    fresh = FromCheckpoint(layouts, replaced, read_deferred(model), device)

    def open_store(rereads: bool, on_progress: Progress) -> BlockStore:
        if not is_worth_caching(component, dtype, linears, rereads=rereads):
            return fresh
        slots = [[layout.path, *map(str, layout.slots)] for layout in layouts]
        identity = [component.fingerprint, device.platform.name, linears.quantize, linears.kernel, replaced, slots]
        try:
            return cached(fresh, identity, on_progress)
        except NoRoomError as error:
            cost = "at every step, which is slower" if rereads else "again at the next start"
            warn(f"The weights of the {component.name} cannot be cached, so they are prepared {cost}: {error}")
            return fresh

    return model, Blocks(layouts, open_store, device)


def _separable_blocks(model: nn.Module) -> list[str]:
    """Those that are called, rather than looked into, and that share no weight."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, weights.values()))
    return [
        path
        for path, names in find_blocks(weights).items()
        if type(model.get_submodule(path)).forward is not nn.Module.forward
        and all(uses[id(weights[name])] == 1 for name in names)
    ]


def _stock(model: nn.Module, path: str) -> StockLinear:
    layer: Any = model.get_submodule(path)
    return StockLinear(path, len(layer.weight), layer.bias is not None)
