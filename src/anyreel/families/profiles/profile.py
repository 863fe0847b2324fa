"""The fields of a profile."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Config = Mapping[str, Any]
Grid = tuple[int, int, int]  # frames, height, width


@dataclass(frozen=True)
class Recommended:
    """Settings that a model's makers advise, where its pipeline has another default or none."""

    settings: Mapping[str, Any]
    when: str | None = None  # only if the transformer's config sets this
    unless: str | None = None

    def applies(self, config: Config) -> bool:
        return bool((self.when is None or config.get(self.when)) and not config.get(self.unless or ""))


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    title: str
    #: The class by which the model is recognised.
    transformer: str
    #: Those whose tokens are the requested picture and nothing more. Others, such as editors, keep their own defaults.
    pipelines: tuple[str, ...]
    #: The transformer's lists of blocks, in the order that they run, each with the config key of its length.
    blocks: Mapping[str, str]
    #: The token grid, from the arguments of the transformer's forward and its config. None if they form no grid.
    grid: Callable[[Mapping[str, Any], Config], Grid | None]
    #: Where the text lies in a block's first attention. With "apart", later attention in the block reads it.
    text: Literal["first", "last", "apart"]
    #: The most text tokens in that attention, beyond the pipeline's `max_sequence_length`.
    more_text_tokens: int = 0
    #: The forward's argument that masks the text's padding, if the masked tokens can simply be left out.
    padding_mask: str | None = None
    #: Whether a block may also attend among the picture's tokens alone.
    second_attention: bool = False

    #: Later ones win.
    recommended: tuple[Recommended, ...] = ()
    #: The pipeline's parameter for a setting, where it is not the usual one.
    parameters: Mapping[str, str] = field(default_factory=dict)
    #: The negative prompt that stands for none, if the pipeline guides only when it is given one.
    blank_negative_prompt: str | None = None
    #: The autoencoder gives back as many frames as were asked for only if the latent frames, less one, divide by this.
    latent_frames_step: int = 1
    #: From the config, the fewest and the most latent pixels that the position tables allow for a width or height.
    side_limits: Callable[[Config], Mapping[str, tuple[int, int]]] = lambda config: {}
