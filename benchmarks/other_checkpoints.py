"""Checkpoints with the widths of FLUX.1 and of Stable Diffusion 1.5, and seeded random weights."""

import json
import string
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from benchmarks.checkpoint import drafted, t5_tokenizer, write_weights

_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}


def build_flux(folder: Path) -> None:
    """One block of each kind, and one layer of each text encoder."""
    t5 = transformers.T5Config(vocab_size=32128, d_model=4096, d_ff=10240, num_heads=64, num_layers=1)
    with torch.device("meta"):
        models = {
            "transformer": _narrowed(diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)),
            "vae": diffusers.AutoencoderKL(latent_channels=16, shift_factor=0.1, sample_size=1024, **_VAE),
            "text_encoder": _clip(layers=1),
            "text_encoder_2": transformers.T5EncoderModel(t5).to(torch.bfloat16),
        }
    others = {
        "tokenizer": _clip_tokenizer(),
        "tokenizer_2": t5_tokenizer(t5.vocab_size),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
    }
    _write(folder, "FluxPipeline", models, others)


def build_stable_diffusion(folder: Path) -> None:
    """The whole model."""
    with torch.device("meta"):
        models = {
            "unet": _narrowed(diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)),
            "vae": diffusers.AutoencoderKL(sample_size=512, **_VAE),
            "text_encoder": _clip(layers=12),
        }
    others = {"tokenizer": _clip_tokenizer(), "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)}
    unused = {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False}
    _write(folder, "StableDiffusionPipeline", models, others, unused)


def _narrowed(model: torch.nn.Module) -> torch.nn.Module:
    return torch.nn.Module.to(model, torch.bfloat16)  # Diffusers' own `to` would warn.


def _clip(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": layers}
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(bos_token_id=0, eos_token_id=1, **sizes))


def _clip_tokenizer() -> Any:
    letters = string.ascii_lowercase
    pieces = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    return transformers.CLIPTokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[], model_max_length=77)


def _write(
    folder: Path, pipeline: str, models: dict[str, Any], others: dict[str, Any], options: dict[str, Any] | None = None
) -> None:
    index = {"_class_name": pipeline} | (options or {})
    with drafted(folder, list(models.values())) as draft:
        for name, part in (models | others).items():
            library = type(part).__module__.partition(".")[0]
            index[name] = [library, type(part).__name__]
            if name in others:
                part.save_pretrained(draft / name)
            elif library == "diffusers":
                part.save_config(draft / name)
                write_weights(part, draft / name, "diffusion_pytorch_model", seed=0)
            else:
                part.config.save_pretrained(draft / name)
                write_weights(part, draft / name, "model", seed=0)
        (draft / "model_index.json").write_text(json.dumps(index, indent=2))
