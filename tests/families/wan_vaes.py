"""Small Wan VAEs, and how their results are compared."""

import torch
from diffusers import AutoencoderKLWan
from torch.utils.flop_counter import FlopCounterMode

from anyreel import platforms
from anyreel.families.wan.bands import Storage
from anyreel.families.wan.decoder import Decoder
from anyreel.kernels import winograd
from tests.parity import relative_error

SMALL = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [True, True]}
CONFIGS = {
    "small": SMALL,
    "bundled": {"base_dim": 8, "num_res_blocks": 1},
    "wan2.2": {
        "base_dim": 4,
        "decoder_base_dim": 6,
        "z_dim": 5,
        "is_residual": True,
        "patch_size": 2,
        "in_channels": 12,
        "out_channels": 12,
    },
}


@torch.no_grad()
def make_vae(name="small", **config):
    """With weights under which every branch matters, and few pixels reach the clamp."""
    torch.manual_seed(0)
    channels = CONFIGS[name].get("z_dim", 16)
    statistics = {"latents_mean": torch.randn(channels).tolist(), "latents_std": (torch.rand(channels) + 1).tolist()}
    vae = AutoencoderKLWan(**statistics | CONFIGS[name] | config).eval()
    for key, weight in vae.named_parameters():
        if key.endswith("gamma"):
            weight.normal_(1, 0.2)
        elif key.endswith("bias"):
            weight.normal_(0, 0.1)
        else:
            weight.normal_(0, weight[0].numel() ** -0.5)
    vae.decoder.conv_out.weight.mul_(0.5)
    return vae


def noise(vae, *size, batch=1, seed=1):
    return torch.randn(batch, vae.config.z_dim, *size, generator=torch.Generator().manual_seed(seed)).to(vae.dtype)


def make_decoder(vae):
    return Decoder(vae, platforms.resolve_device("cpu"))


def flops_of(work, monkeypatch):
    """The arithmetic of its products, with those of the C++ kernel, which torch's counter does not see."""
    unseen, convolve = [], winograd.convolve

    def counted(core, windows, weights, bias, out, **how):
        tiles = out.numel() / winograd.TILE**2
        unseen.append(2 * 36 * tiles * len(windows) * weights.shape[3])
        convolve(core, windows, weights, bias, out, **how)

    with monkeypatch.context() as patch, FlopCounterMode(display=False) as counter:
        patch.setattr(winograd, "convolve", counted)
        patch.setattr(Storage, "accumulates_in_place", lambda _: False)  # Nor does it know that operator.
        work()
    return counter.get_total_flops() + sum(unseen)


def winograd_threads():
    return Storage.on(platforms.resolve_device("cpu"), torch.float32).winograd_threads


def as_video(pictures):
    return torch.stack(list(pictures)).permute(3, 0, 1, 2)[None].clamp(-1, 1)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert expected.std() > 0.1
    assert relative_error(actual, expected) < 1e-5
