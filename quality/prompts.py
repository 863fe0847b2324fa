"""What the demo model can draw, and the fixed prompts that it is scored on."""

from dataclasses import dataclass
from itertools import product

COLOURS = {
    "red": (240, 40, 40),
    "orange": (240, 135, 30),
    "yellow": (240, 230, 40),
    "green": (40, 240, 60),
    "cyan": (40, 230, 240),
    "blue": (40, 70, 240),
    "magenta": (240, 50, 230),
    "white": (240, 240, 240),
}
SHAPES = ("circle", "square", "triangle")
# Unit steps as (x, y), with y growing downwards.
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
# Training never draws these pairs, in any direction.
HELD_OUT = (("magenta", "circle"), ("yellow", "square"), ("blue", "triangle"))


@dataclass(frozen=True)
class Scene:
    """One shape in motion."""

    colour: str
    shape: str
    direction: str

    @property
    def prompt(self) -> str:
        article = "an" if self.colour[0] in "aeiou" else "a"
        return f"{article} {self.colour} {self.shape} moving {self.direction}"

    @property
    def held_out(self) -> bool:
        return (self.colour, self.shape) in HELD_OUT


SCENES = tuple(Scene(*words) for words in product(COLOURS, SHAPES, DIRECTIONS))


def _prompt_set() -> tuple[Scene, ...]:
    """Each shape goes each way in its held-out colour and in three others, ordered so that any prefix is varied."""
    scenes = []
    for index in range(48):
        lap, shape = index // 12, SHAPES[index % 3]
        direction = list(DIRECTIONS)[index % 4]
        colours = [colour for colour in COLOURS if (colour, shape) not in HELD_OUT]
        if (index + lap) % 4 == 3:
            colour = next(colour for colour, held in HELD_OUT if held == shape)
        else:
            colour = colours[index % len(colours)]
        scenes.append(Scene(colour, shape, direction))
    return tuple(scenes)


PROMPT_SET = _prompt_set()
