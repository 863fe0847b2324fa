"""The reader is checked on clips drawn by Pillow, which shares no code with the training data."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage.filters import gaussian

from quality.prompts import COLOURS, DIRECTIONS, PROMPT_SET, SCENES, SHAPES
from quality.reader import Reading, read_clip

OUTLINES = {
    "square": [(-1, -1), (1, -1), (1, 1), (-1, 1)],
    "triangle": [(0, -1), (1, 1), (-1, 1)],
    "bar": [(-1.4, -0.5), (1.4, -0.5), (1.4, 0.5), (-1.4, 0.5)],
    "diamond": [(0, -1), (1, 0), (0, 1), (-1, 0)],
    "upside-down triangle": [(0, 1), (1, -1), (-1, -1)],
}


def draw(rgb, shape, centres, radius=22):
    frames = []
    for x, y in centres:
        image = Image.new("RGB", (128, 128), (24, 24, 24))
        if shape == "circle":
            ImageDraw.Draw(image).circle((x, y), radius, fill=rgb)
        else:
            ImageDraw.Draw(image).polygon([(x + radius * a, y + radius * b) for a, b in OUTLINES[shape]], fill=rgb)
        frames.append(np.array(image))
    return np.stack(frames)


def line(step):
    return [(64 + step[0] * distance, 64 + step[1] * distance) for distance in range(-24, 25, 12)]


def test_reads_every_scene():
    for index, scene in enumerate(SCENES):
        clip = draw(COLOURS[scene.colour], scene.shape, line(DIRECTIONS[scene.direction]), radius=18 + index % 13)
        assert read_clip(clip) == Reading(scene.colour, scene.shape, scene.direction)


def test_directions_are_those_of_the_screen():
    assert read_clip(draw(COLOURS["red"], "circle", [(64, 90), (64, 40)])).direction == "up"
    assert read_clip(draw(COLOURS["red"], "circle", [(90, 64), (40, 64)])).direction == "left"


@pytest.mark.parametrize("shape", SHAPES)
def test_reads_through_blur_and_grain(shape):
    clip = gaussian(draw(COLOURS["orange"], shape, line((0, 1))), sigma=(0, 1.5, 1.5, 0), preserve_range=True)
    clip += np.random.default_rng(0).normal(0, 12, clip.shape)
    assert read_clip(clip.clip(0, 255).astype(np.uint8)) == Reading("orange", shape, "down")


@pytest.mark.parametrize("blur", [0, 2, 6, 16])
@pytest.mark.parametrize("seed", range(3))
def test_noise_does_not_score(blur, seed):
    noise = gaussian(np.random.default_rng(seed).normal(size=(9, 128, 128, 3)), sigma=(blur / 8, blur, blur, 0))
    assert read_clip((128 + 50 * noise / noise.std()).clip(0, 255).astype(np.uint8)) == Reading()


def test_an_empty_picture_two_objects_and_flicker_do_not_score():
    one = draw(COLOURS["red"], "circle", [(x, 32) for x, _ in line((1, 0))])
    flickering = one.copy()
    flickering[1::2] = 24
    for clip in (np.full_like(one, 24), np.maximum(one, one[:, ::-1]), flickering):
        assert read_clip(clip) == Reading()


@pytest.mark.parametrize("shape", ["bar", "diamond", "upside-down triangle"])
def test_other_shapes_are_not_named(shape):
    assert read_clip(draw(COLOURS["red"], shape, line((1, 0)))) == Reading("red", None, "right")


def test_other_colours_are_not_named():
    assert read_clip(draw((140, 140, 140), "square", line((1, 0)))) == Reading(None, "square", "right")


@pytest.mark.parametrize(
    "centres",
    [line((0, 0)), line((1, 1)), [(40, 64), (90, 64), (40, 64), (90, 64)], [(64, 64)]],
    ids=["still", "diagonal", "jumping", "one frame"],
)
def test_other_motions_are_not_named(centres):
    assert read_clip(draw(COLOURS["red"], "circle", centres)) == Reading("red", "circle", None)


@pytest.mark.parametrize("clip", [np.zeros((2, 8, 8, 3)), np.zeros((1, 2, 8, 8, 3), np.uint8)])
def test_refuses_other_layouts(clip):
    with pytest.raises(ValueError, match="Expected uint8"):
        read_clip(clip)


def test_the_prompt_set_is_balanced():
    assert len(set(PROMPT_SET)) == 48
    assert {scene for scene in SCENES if scene.held_out} <= set(PROMPT_SET)
    assert {scene.colour for scene in PROMPT_SET} == set(COLOURS)
    motions = [(scene.shape, scene.direction) for scene in PROMPT_SET]
    assert {motions.count(motion) for motion in motions} == {4}
