"""VSA as MiniMax H3 uses it: larger tiles, after segments of text, condition frames and audio."""

from typing import ClassVar

from torch import Tensor

from anyreel.attention.method import Extent
from anyreel.attention.scoring import best
from anyreel.attention.vsa import VSA


class VSAH3(VSA):
    name: ClassVar[str] = "vsa_h3"
    needs_trained_weights: ClassVar[bool] = False

    tile: Extent = (4, 8, 8)
    text_competes: bool = False  # blocks outside the video must win their place, in a budget grown by their number

    def select(self, scores: Tensor, count: int) -> Tensor:
        video, blocks = scores.shape[2:]
        return best(scores, count + blocks - video) if self.text_competes else super().select(scores, count)
