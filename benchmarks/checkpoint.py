"""Build a checkpoint shaped like Wan2.1-T2V-1.3B, in Diffusers' layout, with seeded random weights.

It costs what the real model costs to run, and makes moving noise.
"""

import argparse
import itertools
import json
import random
import shutil
import string
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import diffusers
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from safetensors.torch import save_file
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from anyreel.errors import OutputError
from benchmarks.weights import random_weight

SHARD_BYTES = 10**9

_MODEL_INDEX = {
    "_class_name": "WanPipeline",
    "_diffusers_version": diffusers.__version__,
    "scheduler": ["diffusers", "UniPCMultistepScheduler"],
    "text_encoder": ["transformers", "UMT5EncoderModel"],
    "tokenizer": ["transformers", "T5Tokenizer"],
    "transformer": ["diffusers", "WanTransformer3DModel"],
    "vae": ["diffusers", "AutoencoderKLWan"],
}


@dataclass(frozen=True)
class Shape:
    """The defaults are those of Wan2.1-T2V-1.3B."""

    layers: int = 30
    heads: int = 12
    ffn_dim: int = 8960
    text_layers: int = 24
    text_dim: int = 4096
    text_ffn_dim: int = 10240
    vocabulary: int = 256384
    vae_dim: int = 96
    dtype: torch.dtype = torch.float32  # of the transformer's files


WAN_14B = Shape(layers=40, heads=40, ffn_dim=13824, dtype=torch.bfloat16)


def empty_transformer(shape: Shape) -> WanTransformer3DModel:
    with torch.device("meta"):
        model = WanTransformer3DModel(
            num_layers=shape.layers, num_attention_heads=shape.heads, ffn_dim=shape.ffn_dim, text_dim=shape.text_dim
        )
    return torch.nn.Module.to(model, shape.dtype)  # Diffusers' own `to` warns of the layers that it keeps in float32.


def empty_text_encoder(shape: Shape) -> UMT5EncoderModel:
    config = UMT5Config(
        vocab_size=shape.vocabulary,
        d_model=shape.text_dim,
        d_ff=shape.text_ffn_dim,
        num_heads=shape.text_dim // 64,
        num_layers=shape.text_layers,
        architectures=["UMT5EncoderModel"],
        dtype="bfloat16",
    )
    with torch.device("meta"):
        return UMT5EncoderModel(config).to(torch.bfloat16)


def empty_vae(shape: Shape) -> AutoencoderKLWan:
    # The class's defaults are Wan2.1's, the latents' mean and deviation included.
    with torch.device("meta"):
        return AutoencoderKLWan(base_dim=shape.vae_dim)


def build(folder: Path, shape: Shape, seed: int = 0) -> None:
    """Write the checkpoint to `folder`, which appears only when it is complete."""
    transformer, text_encoder, vae = empty_transformer(shape), empty_text_encoder(shape), empty_vae(shape)
    with drafted(folder, [transformer, text_encoder, vae]) as draft:
        for name, model in (("transformer", transformer), ("vae", vae)):
            model.save_config(draft / name)
            write_weights(model, draft / name, "diffusion_pytorch_model", seed)
        text_encoder.config.save_pretrained(draft / "text_encoder")
        write_weights(text_encoder, draft / "text_encoder", "model", seed)
        t5_tokenizer(shape.vocabulary).save_pretrained(draft / "tokenizer")
        scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
        scheduler.save_pretrained(draft / "scheduler")
        (draft / "model_index.json").write_text(json.dumps(_MODEL_INDEX, indent=2))


@contextmanager
def drafted(folder: Path, models: Sequence[torch.nn.Module]) -> Iterator[Path]:
    """A place with room for the weights of `models`, which becomes `folder` if all goes well."""
    folder = folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OutputError(f"{folder} exists and is not an empty folder. Remove it or choose another.")
    needed = sum(weight.nbytes for model in models for weight in model.parameters())
    folder.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder.parent).free) < needed:
        raise OutputError(
            f"The checkpoint needs {needed / 1e9:.1f} GB and {folder.parent} has {free / 1e9:.1f} GB free. "
            "Choose another disk, or lower --text-layers or --layers."
        )
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        yield (draft := Path(scratch, "checkpoint"))
        if folder.exists():
            folder.rmdir()
        draft.rename(folder)


def write_weights(model: torch.nn.Module, folder: Path, stem: str, seed: int) -> None:
    """Write random weights for a model on the meta device, holding one shard in memory at a time."""
    weights = dict(model.named_parameters())  # Lists a tied weight once, as the real checkpoint does.
    shards = list(_split(weights))
    weight_map = {}
    for number, names in enumerate(shards, start=1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        save_file(
            {name: random_weight(name, weights[name].shape, weights[name].dtype, seed) for name in names},
            folder / file,
            metadata={"format": "pt"},
        )
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(w.nbytes for w in weights.values())}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _split(weights: dict[str, torch.nn.Parameter]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, weight in weights.items():
        if names and size + weight.nbytes > SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += weight.nbytes
    yield names


def t5_tokenizer(size: int) -> T5Tokenizer:
    """Cuts English into pairs of letters. Made-up Georgian words bring it to `size`, and so to a real one's memory."""
    pairs = ["".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2)]
    characters = string.ascii_letters + string.digits + string.punctuation
    pieces = ["▁", *characters, *pairs, *(f"▁{piece}" for piece in (*characters, *pairs))]
    generator, letters, words = random.Random(0), [chr(code) for code in range(0x10D0, 0x10F1)], set[str]()
    while len(words) < size - len(pieces) - 3:
        words.add("".join(generator.choices(letters, k=generator.randint(2, 5))))
    pieces += sorted(words)
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((piece, -5.0) for piece in pieces)]
    return T5Tokenizer(vocab=vocabulary, extra_ids=0)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoint", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--14b", dest="large", action="store_true", help="the 14B transformer, in bfloat16")
    parser.add_argument("--layers", type=int, help="blocks: by default 30 of 186 MB each, or 40 of 703 MB")
    parser.add_argument("--text-layers", type=int, default=Shape.text_layers, help="of UMT5, 386 MB each (default 24)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    shape = WAN_14B if options.large else Shape()
    layers = shape.layers if options.layers is None else options.layers
    if min(layers, options.text_layers) < 1 or options.seed < 0:
        parser.error("--layers and --text-layers must be 1 or more, and --seed 0 or more")
    try:
        build(options.folder, replace(shape, layers=layers, text_layers=options.text_layers), options.seed)
    except (OutputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(options.folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
