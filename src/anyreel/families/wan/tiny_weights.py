"""Find the weights of a TAEHV tiny decoder, and check that they fit a model's latents."""

import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from safetensors.torch import load_file

from anyreel.checkpoints.files import WeightFile, find_files, several_files_error
from anyreel.checkpoints.headers import read_header
from anyreel.checkpoints.source import Progress
from anyreel.checkpoints.tensors import unpickle_tensors
from anyreel.errors import CheckpointError
from anyreel.families.wan.vae_costs import Cost, Size, with_overheads
from anyreel.families.wan.vae_shape import VaeShape

Shapes = Mapping[str, tuple[int, ...]]
Statistics = tuple[Sequence[float], Sequence[float]]  # each latent channel's mean and standard deviation

# The published files. Those for 16 channels have the same tensors, and only their names tell them apart.
_MODELS = {"taew2_1": "Wan2.1", "taew2_2": "Wan2.2 5B", "taehv": "HunyuanVideo", "taecvx": "CogVideoX"}
# LightX2V's retrained ones, such as lighttaew2_1, have those tensors too, but take the latents that the VAE takes.
_ON_VAE_SCALE = "lighttae"
# In the stored sequence of layers: where each level's three blocks begin, and the frames that it makes of one.
LEVELS = ((3, 1), (9, 2), (15, 2))
BLOCKS = 3
FIRST, LAST = "decoder.1", "decoder.22"
_SCALE = 8


@dataclass(frozen=True, eq=False)
class TinyWeights:
    """A file that has been found, and is downloaded by `read`."""

    file: WeightFile
    channels: int  # of the model's latents
    patch: int
    expected: str  # the published file for the model
    statistics: Statistics | None = None  # for one that takes latents on the VAE's scale

    @classmethod
    def for_wan(cls, name: str, vae_config: Mapping[str, Any], cache_dir: str | None = None) -> "TinyWeights":
        shape = VaeShape.of(vae_config)
        if (shape.scale, shape.pictures(2)) != (_SCALE, 5):
            raise CheckpointError("No tiny decoder fits this model's VAE, whose strides are not Wan's. Use its own.")
        expected = "taew2_2" if shape.bypassed else "taew2_1"
        weights = cls.find(name, shape.latent_channels, shape.patch, expected, cache_dir)
        if not _stem(weights.file).startswith(_ON_VAE_SCALE):
            return weights
        if not all(vae_config.get(key) for key in ("latents_mean", "latents_std")):
            raise CheckpointError(f"{name} needs latents_mean and latents_std in the VAE's config. Use {expected}.")
        return replace(weights, statistics=(vae_config["latents_mean"], vae_config["latents_std"]))

    @classmethod
    def find(cls, name: str, channels: int, patch: int, expected: str, cache_dir: str | None = None) -> "TinyWeights":
        """Of a folder or a repository, the file called `expected`. A .pth is checked only once it is downloaded."""
        files = find_files(name, "decoder", suffixes=(".safetensors", ".pth"), cache_dir=cache_dir)
        files = [file for file in files if _stem(file) == expected] or files
        if len({_stem(file) for file in files}) == 1:
            files = [file for file in files if _is_safetensors(file)] or files
        if len(files) > 1:
            raise several_files_error(name, "decoder", files)
        weights = cls(file := files[0], channels, patch, expected)
        if _is_safetensors(file):
            header = read_header(file.source, file.path, file.size)
            weights._check({key: tensor.shape for key, tensor in header.items()})
        elif not file.download_bytes:
            weights.read()
        return weights

    @property
    def warnings(self) -> list[str]:
        stem = _stem(self.file)
        if stem not in _MODELS or stem == self.expected:
            return []
        return [
            f"By its name {self.file.name} is for {_MODELS[stem]}, and will give wrong colours. Use {self.expected}."
        ]

    def read(self, on_progress: Progress | None = None) -> dict[str, torch.Tensor]:
        path = self.file.fetch(on_progress)
        tensors = load_file(path) if _is_safetensors(self.file) else unpickle_tensors(self.file.source, self.file.path)
        self._check({key: tuple(tensor.shape) for key, tensor in tensors.items()})
        return tensors

    def cost(self, size: Size, itemsize: int) -> Cost:
        """At the published widths. Frames are always whole, and every rank decodes them all."""
        widths, pixels = (256, 128, 64, 64), size[1] * size[2]
        weights = sum(math.prod(shape) for _, shape in _layout(self.channels, self.patch, widths))
        frames, held, products = size[0], 0, size[0] * pixels * 9 * self.channels * widths[0]
        for (_, growth), width, narrower in zip(LEVELS, widths, widths[1:], strict=False):
            held += pixels * width * (BLOCKS + 2 + growth)
            products += frames * pixels * width * ((BLOCKS * 36 + growth) * width + growth * 16 * narrower)
            frames, pixels = frames * growth, pixels * 4
        picture = pixels * 3 * self.patch**2
        working = (held + int(2.25 * pixels * widths[-1])) * itemsize + 4 * picture * 4
        return with_overheads(
            int(1.05 * weights) * itemsize, working, 0, 2 * (products + frames * 9 * widths[-1] * picture)
        )

    def _check(self, shapes: Shapes) -> None:
        name, fix = self.file.name, f"Use {self.expected} from madebyollin's taehv, or leave decoder as auto."
        landmarks = [
            shapes.get(f"{layer}.weight", ()) for layer in (FIRST, *(f"decoder.{at + 5}" for at, _ in LEVELS), LAST)
        ]
        if any(len(shape) != 4 for shape in landmarks):
            raise CheckpointError(f"The decoder {name} is not a TAEHV tiny decoder of the plain kind. {fix}")
        channels, scale = landmarks[0][1], _SCALE * math.isqrt(landmarks[-1][0] // 3)
        if (channels, scale) != (self.channels, _SCALE * self.patch):
            raise CheckpointError(
                f"The decoder {name} takes {channels} latent channels and enlarges {scale}×, but this model has "
                f"{self.channels} and needs {_SCALE * self.patch}×. {fix}"
            )
        layout = dict(_layout(channels, self.patch, tuple(shape[0] for shape in landmarks[:-1])))
        for key in sorted(layout.keys() | {key for key in shapes if key.startswith("decoder.")}):
            if (found := shapes.get(key)) != (wanted := layout.get(key)):
                has, takes = (f"shape {list(shape)}" if shape else "none" for shape in (found, wanted))
                raise CheckpointError(f"For {key} the decoder {name} has {has}, where TAEHV has {takes}. {fix}")


def _layout(channels: int, patch: int, widths: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    def convolution(name: str, inputs: int, outputs: int) -> list[tuple[str, tuple[int, ...]]]:
        return [(f"{name}.weight", (outputs, inputs, 3, 3)), (f"{name}.bias", (outputs,))]

    yield from convolution(FIRST, channels, widths[0])
    for (at, growth), width, narrower in zip(LEVELS, widths, widths[1:], strict=False):
        for block in range(at, at + BLOCKS):
            for index, inputs in ((0, 2 * width), (2, width), (4, width)):
                yield from convolution(f"decoder.{block}.conv.{index}", inputs, width)
        yield f"decoder.{at + 4}.conv.weight", (growth * width, width, 1, 1)
        yield f"decoder.{at + 5}.weight", (narrower, width, 3, 3)
    yield from convolution(LAST, widths[-1], 3 * patch**2)


def _stem(file: WeightFile) -> str:
    return posixpath.splitext(posixpath.basename(file.path))[0].lower()


def _is_safetensors(file: WeightFile) -> bool:
    return file.path.lower().endswith(".safetensors")
