"""Choose one set of weight files among the formats and variants that a component's folder may offer."""

import logging
import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from anyreel.checkpoints.headers import StoredTensor
from anyreel.checkpoints.source import Source
from anyreel.errors import CheckpointError

logger = logging.getLogger(__name__)

_STEM = r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)"
_FORMAT = r"\.(?P<format>safetensors|bin)"
_VARIANT = r"(\.(?P<variant>\w+))?"
_ENTRY_POINTS = (
    re.compile(_STEM + _VARIANT + _FORMAT),
    re.compile(_STEM + _FORMAT + r"\.index" + _VARIANT + r"\.json"),
    re.compile(_STEM + _FORMAT + _VARIANT + r"\.index\.json"),  # as Diffusers wrote variants until 0.30
)
_SHARD = re.compile(r".*-\d+-of-\d+.*\.(safetensors|bin)")
_PLAIN_FILE_NAME = re.compile(r"[^/\\:\x00]+")
_VARIANT_ORDER = (None, "fp32", "bf16", "fp16", "ema")


@dataclass(frozen=True)
class Weights:
    """A component's weight files with their sizes, and the index that lists them if they are shards."""

    files: dict[str, int]
    format: str
    variant: str | None
    index: str | None = None
    #: The tensors under Diffusers' names, where the file has its own.
    tensors: dict[str, StoredTensor] | None = None


def has_weight_files(names: Collection[str]) -> bool:
    return bool(_candidates(names))


def choose_weights(source: Source, subfolder: str) -> Weights:
    """The files that `from_pretrained` would read by default; failing those, the best variant."""
    listed = source.files(subfolder)
    choices = (_weights(source, subfolder, match, listed) for match in _candidates(listed))
    # Downloading "*.json" and one variant leaves the others' indexes behind, with none of their shards.
    first_error = None
    for weights, absent in choices:
        if not absent:
            if weights.variant:
                logger.info("Using the %s weights of %s", weights.variant, posixpath.join(source.name, subfolder))
            return weights
        count = f"{len(absent)} of the {len(absent) + len(weights.files)} shards in {weights.index}"
        error = source.partial(f"{count} {'is' if len(absent) == 1 else 'are'} missing, starting with {absent[0]}")
        if weights.files:
            raise error
        first_error = first_error or error
    if first_error:
        raise first_error

    where = f"{subfolder}/" if subfolder else "its folder"
    if any(map(_SHARD.fullmatch, listed)):
        raise source.partial(f"{where} has weight shards but not the *.index.json that lists them")
    if others := [
        name for name in listed if name.endswith((".onnx", ".msgpack", ".h5", ".gguf", ".pt", ".pth", ".ckpt"))
    ]:
        raise CheckpointError(
            f"In {source.name}, {where} has its weights only as {others[0]}, which anyreel does not read. "
            "Use a version of the checkpoint with Diffusers' safetensors files."
        )
    raise source.partial(f"{where} has no weights (diffusion_pytorch_model.safetensors or model.safetensors)")


def _candidates(names: Collection[str]) -> list[re.Match[str]]:
    def rank(match: re.Match[str]) -> tuple[int, bool, bool, bool, str]:
        variant = match["variant"]
        is_diffusers = match["stem"].startswith("diffusion")
        return (
            _VARIANT_ORDER.index(variant) if variant in _VARIANT_ORDER else len(_VARIANT_ORDER),
            match["format"] != "safetensors",
            not is_diffusers,
            match.string.endswith(".json") != is_diffusers,  # Diffusers prefers shards, transformers a single file
            match.string,
        )

    return sorted(
        (match for name in names for pattern in _ENTRY_POINTS if (match := pattern.fullmatch(name))), key=rank
    )


def _weights(
    source: Source, subfolder: str, entry: re.Match[str], listed: Mapping[str, int]
) -> tuple[Weights, list[str]]:
    """The files behind a single file's or an index's name, and those of them that are absent."""
    index = posixpath.join(subfolder, entry.string) if entry.string.endswith(".json") else None
    names = _shard_names(source, index, entry["format"]) if index else [entry.string]
    files = {posixpath.join(subfolder, name): listed[name] for name in names if name in listed}
    return Weights(files, entry["format"], entry["variant"], index), [name for name in names if name not in listed]


def _shard_names(source: Source, index: str, file_format: str) -> list[str]:
    weight_map = source.read_config(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise source.damaged(index, "it has no weight_map")
    for name in weight_map.values():
        if not (isinstance(name, str) and _PLAIN_FILE_NAME.fullmatch(name) and name.endswith(f".{file_format}")):
            raise CheckpointError(
                f"{index} in {source.name} is unsafe: it points to {name!r}, which is not a .{file_format} file in "
                "its own folder. Get the checkpoint from a source that you trust."
            )
    return sorted(set(weight_map.values()))
