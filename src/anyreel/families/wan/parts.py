"""Wan's components: how each is loaded, and how long it stays in memory.

A caller keeps a component only for the stage that uses it, so that asking for the next one can free it.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from anyreel.checkpoints import load_component, load_model
from anyreel.families.base import Execution, Job, Monitor
from anyreel.families.denoisers import speed_up
from anyreel.families.loading import LoadProgress
from anyreel.families.wan.block import fuse_linears
from anyreel.families.wan.decoder import Decoder
from anyreel.families.wan.text import TextEncoder
from anyreel.families.wan.trained import add_trained_layers
from anyreel.optimize.float16 import widen_linears
from anyreel.optimize.linears import load_with_linears

if TYPE_CHECKING:
    from anyreel.families.wan.family import WanFamily


class WanParts:
    def __init__(self, family: "WanFamily", execution: Execution) -> None:
        self.family, self.execution, self.components = family, execution, family.checkpoint.components
        # Under float16 only the matrix products are that narrow: what lies between them would overflow.
        self.activation_dtype = torch.float32 if execution.dtype == torch.float16 else execution.dtype
        self.stored_scheduler = load_component(self.components["scheduler"])
        self.scheduler: Any = None  # of the sampling loop in progress, which sets it
        self._loaded: dict[str, Any] = {}

    def prepare(self, job: Job, monitor: Monitor) -> None:
        """Before a request's first stage: load what stays in memory through all of them."""
        if not self._loaded:
            progress = LoadProgress(self.family.checkpoint, ["text_encoder", "transformer", "vae"], monitor)
            loaded = {"text_encoder": TextEncoder(self.family.checkpoint, self.execution, progress)}
            self._loaded = loaded | {
                "transformer": self._load_transformer("transformer", monitor, progress),
                "decoder": Decoder(self._load("vae", self.execution.vae_dtype, progress), self.execution.device),
            }

    def text_encoder(self, job: Job, monitor: Monitor) -> TextEncoder:
        encoder: TextEncoder = self._loaded["text_encoder"]
        return encoder

    def image_encoder(self, job: Job, monitor: Monitor) -> Any:
        """CLIP's vision model, in float32 as Wan runs it."""
        return self._load(
            "image_encoder", torch.float32, LoadProgress(self.family.checkpoint, ["image_encoder"], monitor)
        )

    def encoder(self, job: Job, monitor: Monitor) -> Any:
        from anyreel.families.wan.encoder import Encoder

        vae = self._load("vae", self.execution.vae_dtype, LoadProgress(self.family.checkpoint, ["vae"], monitor))
        return Encoder(vae, self.execution.device)

    def transformer(self, name: str, job: Job, monitor: Monitor) -> Any:
        """One expert is resident at a time."""
        if name not in self._loaded:
            for expert in self.family.variant.experts:
                self._loaded.pop(expert, None)
            self.execution.device.release_memory(collect_garbage=True)
            self._loaded[name] = self._load_transformer(
                name, monitor, LoadProgress(self.family.checkpoint, [name], monitor)
            )
        return self._loaded[name]

    def decoder(self, job: Job, monitor: Monitor) -> Decoder:
        decoder: Decoder = self._loaded["decoder"]
        return decoder

    def _load(self, name: str, dtype: torch.dtype, progress: LoadProgress) -> Any:
        component, place = self.components[name], self.execution.device.torch_device
        return load_model(component, dtype=dtype, device=place, on_progress=progress.of(component))

    def _load_transformer(self, name: str, monitor: Monitor, progress: LoadProgress) -> Any:
        execution, component = self.execution, self.components[name]
        method = execution.speedups.attention.method
        transformer = load_with_linears(
            component,
            device=execution.device,
            dtype=execution.dtype,
            quantize=execution.speedups.quantize,
            groups=fuse_linears,
            extend=partial(add_trained_layers, method and method.name),
            on_progress=progress.of(component),
        )
        narrow = execution.dtype == torch.float16
        if narrow:
            widen_linears(transformer)
        speed_up(
            transformer,
            execution.speedups,
            execution.device,
            scheduler=lambda: self.scheduler,
            warn=monitor.warn,
            attention_dtype=torch.float16 if narrow else None,
        )
        return transformer
