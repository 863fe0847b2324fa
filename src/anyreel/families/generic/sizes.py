"""Infers the sizes that a pipeline can make from its autoencoder's and denoiser's configs."""

from typing import Any

from anyreel.checkpoints import Checkpoint
from anyreel.families.sizes import SizeRule


def size_rules(checkpoint: Checkpoint) -> dict[str, SizeRule]:
    configs = {name: component.config for name, component in checkpoint.components.items()}
    vae, transformer = configs.get("vae", {}), configs.get("transformer", {})
    side = _space_factor(vae) * _patch_size(transformer, vae)
    rules = dict.fromkeys(("width", "height"), SizeRule(side, side))
    return rules | {"num_frames": SizeRule(_time_factor(vae), 1)}


def _space_factor(vae: dict[str, Any]) -> int:
    if stated := vae.get("spatial_compression_ratio") or vae.get("scale_factor_spatial"):
        return int(stated)
    if "spatio_temporal_scaling" in vae:
        return int(vae.get("patch_size", 1) * 2 ** sum(vae["spatio_temporal_scaling"]))
    levels = vae.get("block_out_channels") or vae.get("encoder_block_out_channels") or vae.get("dim_mult") or [None]
    return 1 << (len(levels) - 1)


def _time_factor(vae: dict[str, Any]) -> int:
    if stated := vae.get("temporal_compression_ratio") or vae.get("scale_factor_temporal"):
        return int(stated)
    return 1 << sum(vae.get("spatio_temporal_scaling") or vae.get("temperal_downsample") or ())


def _patch_size(transformer: dict[str, Any], vae: dict[str, Any]) -> int:
    patch = transformer.get("patch_size") or 1
    patch = patch[-1] if isinstance(patch, list) else patch
    # FLUX folds each 2×2 of latents into channels before its transformer sees them.
    folded = patch == 1 and transformer.get("in_channels") == 4 * vae.get("latent_channels", 0)
    return 2 if folded else int(patch)
