"""What a Wan transformer is told besides the noisy latents: the prompts, and the picture to start from."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Conditions:
    texts: list[Tensor]  # for each guidance branch
    features: Tensor | None = None  # CLIP's view of the picture (Wan2.1)
    channels: Tensor | None = None  # a mask, and the latents of a video that starts with the picture
    first_frame: Tensor | None = None  # the picture's latents, which replace the first latent frame (Wan2.2 5B)

    def pinned(self, latents: Tensor) -> Tensor:
        if self.first_frame is None:
            return latents
        return torch.cat([self.first_frame.to(latents), latents[:, :, 1:]], dim=2)

    def inputs(self, latents: Tensor, timestep: Tensor, patch: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
        """The transformer's first two arguments."""
        if self.channels is not None:
            return torch.cat([latents, self.channels.to(latents)], dim=1), timestep.expand(1)
        if self.first_frame is None:
            # Stock gives the 5B a timestep for each token here too. All are equal, so one is enough.
            return latents, timestep.expand(1)
        each = timestep.float().repeat([side // size for side, size in zip(latents.shape[2:], patch, strict=True)])
        each[0] = 0
        return self.pinned(latents), each.view(1, -1)


def with_mask(latents: Tensor, time_factor: int) -> Tensor:
    """`latents` [1, channels, frames, h, w] behind channels that mark the first frame as given."""
    mask = latents.new_zeros(1, time_factor, *latents.shape[2:])
    mask[:, :, 0] = 1
    return torch.cat([mask, latents], dim=1)
