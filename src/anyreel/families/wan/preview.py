"""A rough picture of unfinished latents, through a linear map fitted to the model's own VAE."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyreel.families.wan.encoder import Encoder

_PROBE_SIDE = 24  # latent pixels
_DETAIL = 2  # preview pixels along each side of a latent one
_RIDGE = 0.01


@dataclass(frozen=True, eq=False)
class Preview:
    weight: Tensor  # [3 × _DETAIL², channels], on the CPU
    bias: Tensor

    @classmethod
    def fit(cls, encoder: Encoder) -> "Preview":
        """Encode one small made-up picture, and regress its colours on its latents."""
        picture = _probe(_PROBE_SIDE * encoder.pixels_per_latent)
        latents = encoder(picture, 1)[:, 0].flatten(1).cpu().double()
        small = F.avg_pool2d(picture, encoder.pixels_per_latent // _DETAIL)
        colours = F.pixel_unshuffle(small, _DETAIL).flatten(1).double()
        centred = latents - latents.mean(1, keepdim=True)
        spread = centred @ centred.T
        # Channels that the probe hardly moves would otherwise get weights that magnify a video's noise.
        spread.diagonal().add_(_RIDGE * spread.diagonal().mean() + 1e-12)
        weight = torch.linalg.solve(spread, centred @ colours.T).T
        return cls(weight.float(), (colours.mean(1) - weight @ latents.mean(1)).float())

    def __call__(self, latents: Tensor) -> np.ndarray:
        """uint8 [2h, 2w, 3] of the first frame of the transformer's latents [channels, frames, h, w]."""
        colours = F.linear(latents[:, 0].float().cpu().permute(1, 2, 0), self.weight, self.bias).float()
        picture = F.pixel_shuffle(colours.permute(2, 0, 1), _DETAIL).permute(1, 2, 0).nan_to_num()
        return (picture * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8).contiguous().numpy()


def _probe(side: int) -> Tensor:
    """Coloured patches of many sizes, with fainter ones within, as a photograph has."""
    generator, picture = torch.Generator().manual_seed(0), torch.zeros(1, 3, side, side)
    for patches, strength in ((5, 0.5), (11, 0.3), (29, 0.12), (side // 2, 0.06)):
        colours = torch.randn(1, 3, patches, patches, generator=generator)
        picture += strength * F.interpolate(colours, (side, side))
    return picture[0].clamp(-1, 1)
