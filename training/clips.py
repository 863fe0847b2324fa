"""Draws the training clips, and defines their latents by formula so that no encoder has to run."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from quality.prompts import COLOURS, DIRECTIONS, SCENES, Scene

SIZE = 128
FRAMES = 29
SPEED = 2.0  # pixels per frame
BACKGROUND = 24  # grey level
# Rounded statistics of full clips; they bring every channel near zero mean and unit variance.
LATENTS_MEAN = [0.11] * 12 + [0.07, 0.06, 0.05, 0.09]
LATENTS_STD = [0.3] * 12 + [0.21, 0.18, 0.18, 0.23]

_TRAINING_SCENES = [scene for scene in SCENES if not scene.held_out]
# Half the width of each shape, in pixels. The ranges give the three about the same area.
_RADII = {"circle": (23, 28), "square": (20, 25), "triangle": (27, 32)}
_MAX_SIDEWAYS = 24


@dataclass(frozen=True)
class Clip:
    """A scene with its geometry; `x` and `y` are the centre of the shape's box in the first frame."""

    scene: Scene
    frames: int
    radius: float
    x: float
    y: float


def random_clip(rng: random.Random, frames: int = FRAMES, scene: Scene | None = None) -> Clip:
    """A clip whose shape stays inside the picture, by default of a scene that is not held out."""
    scene = scene or rng.choice(_TRAINING_SCENES)
    radius = rng.uniform(*_RADII[scene.shape])
    travel = SPEED * (frames - 1)
    along = rng.uniform(-1, 1) * (SIZE / 2 - radius - travel / 2 - 2) - travel / 2
    sideways = rng.uniform(-1, 1) * _MAX_SIDEWAYS
    dx, dy = DIRECTIONS[scene.direction]
    return Clip(scene, frames, radius, SIZE / 2 + dx * along + dy * sideways, SIZE / 2 + dy * along + dx * sideways)


def coverage(clip: Clip, size: int = SIZE) -> Tensor:
    """How much of each pixel the shape covers: [frames, size, size]."""
    dx, dy = DIRECTIONS[clip.scene.direction]
    travelled = SPEED * torch.arange(clip.frames).view(-1, 1, 1)
    pixels = torch.arange(size) + 0.5
    x = pixels.view(1, 1, -1) - (clip.x + dx * travelled)
    y = pixels.view(1, -1, 1) - (clip.y + dy * travelled)
    if clip.scene.shape == "circle":
        outside = (x * x + y * y).sqrt_() - clip.radius
    elif clip.scene.shape == "square":
        outside = torch.maximum(x.abs() - clip.radius, y.abs() - clip.radius)
    else:
        outside = torch.maximum((2 * x.abs() - y - clip.radius) / 5**0.5, y - clip.radius)
    return (0.5 - outside).clamp_(0, 1)


def _contrast(colour: str) -> Tensor:
    return (torch.tensor(COLOURS[colour]) - BACKGROUND) / 255


def to_pixels(covered: Tensor, colour: str) -> Tensor:
    """The video in the VAE's range of -1 to 1: [3, frames, height, width]."""
    return (BACKGROUND / 255 + covered * _contrast(colour).view(3, 1, 1, 1)) * 2 - 1


def to_latents(covered: Tensor, colour: str) -> Tensor:
    """The latents before normalisation: [16, 1 + frames // 4, height / 8, width / 8].

    A cell spans 4 frames of 8×8 pixels; as in Wan, the first frame has cells of its own. Twelve channels hold the
    coverage of the cell's quarters at its start, middle and end, and four its mean red, green, blue and chroma.
    """
    quarters = F.avg_pool2d(covered, 4)
    groups = torch.cat([quarters[:1].expand(3, -1, -1), quarters]).unflatten(0, (-1, 4))
    moments = torch.stack([groups[:, 0], groups[:, 1:3].mean(1), groups[:, 3]], dim=1)
    geometry = F.pixel_unshuffle(moments, 2).transpose(0, 1)
    rgb = _contrast(colour)
    tint = torch.cat([rgb, (rgb.max() - rgb.min())[None]])
    return torch.cat([geometry, tint.view(4, 1, 1, 1) * F.avg_pool2d(groups.mean(1), 2)])


def normalise(latents: Tensor) -> Tensor:
    """From the VAE's latents to the transformer's."""
    return (latents - torch.tensor(LATENTS_MEAN).view(-1, 1, 1, 1)) / torch.tensor(LATENTS_STD).view(-1, 1, 1, 1)
