"""Stock Diffusers on a Wan checkpoint of one block and one text layer, scaled up. Started by benchmarks.whole."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from diffusers import WanPipeline

from anyreel.platforms import host


def _clock(module: torch.nn.Module) -> list[float]:
    """Gets the seconds of each call."""
    seconds: list[float] = []
    module.register_forward_pre_hook(lambda *_: seconds.append(time.perf_counter()))
    module.register_forward_hook(lambda *_: seconds.append(time.perf_counter() - seconds.pop()))
    return seconds


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


@torch.no_grad()
def measure(model: str, dtype: str, prompt: str, steps: int, layers: int, text_layers: int, **size: int) -> dict:
    pipeline, loading = _timed(lambda: WanPipeline.from_pretrained(model, dtype=getattr(torch, dtype)))
    pipeline.set_progress_bar_config(disable=True)
    repeated = {pipeline.text_encoder.encoder.block[0]: text_layers, pipeline.transformer.blocks[0]: layers}
    text_layer, block = map(_clock, repeated)
    text, transformer, decoder = map(_clock, (pipeline.text_encoder, pipeline.transformer, pipeline.vae.decoder))

    latents = pipeline(prompt, num_inference_steps=1, guidance_scale=1, output_type="latent", **size).frames
    pipeline.vae.decode(latents[:, :, :2].to(pipeline.vae.dtype))
    seconds = {
        "load": loading,
        "encode": text[0] + (text_layers - 1) * text_layer[0],
        "denoise": steps * (transformer[0] + (layers - 1) * block[0]),
        "decode": decoder[0] + (latents.shape[2] - 1) * decoder[-1],
    }
    absent = sum((count - 1) * weight.nbytes for layer, count in repeated.items() for weight in layer.parameters())
    return {"seconds": seconds | {"total": sum(seconds.values())}, "peak": host.memory().peak + absent}


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
