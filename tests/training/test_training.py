import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import WanPipeline

from quality.prompts import PROMPT_SET, SCENES
from quality.reader import Reading, read_clip
from training import clips, vae
from training.__main__ import main
from training.export import MANIFEST
from training.loop import train
from training.muon import orthogonalise
from training.transformer import TEXT_LENGTH, TransformerStage, build_transformer, forward


def scramble(model):
    """Initial weights have branches at zero, which would hide mistakes."""
    torch.manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight.add_(0.05 * torch.randn_like(weight))
    return model


def test_clips_show_their_scene_and_stay_inside_the_picture():
    rng = random.Random(0)
    for scene in PROMPT_SET[:12]:
        covered = clips.coverage(clips.random_clip(rng, scene=scene))
        assert covered[:, [0, -1]].max() == covered[:, :, [0, -1]].max() == 0
        frames = (clips.to_pixels(covered[::4], scene.colour).permute(1, 2, 3, 0) + 1) * 127.5
        assert read_clip(frames.round().numpy().astype(np.uint8)) == Reading(scene.colour, scene.shape, scene.direction)


def test_training_draws_every_scene_but_the_held_out_ones():
    rng = random.Random(0)
    assert {clips.random_clip(rng).scene for _ in range(2000)} == {scene for scene in SCENES if not scene.held_out}


def test_latents_are_causal():
    covered = clips.coverage(clips.random_clip(random.Random(0)))
    latents = clips.to_latents(covered, "red")
    assert latents.shape == (16, 8, 16, 16)
    torch.testing.assert_close(clips.to_latents(covered[:9], "red"), latents[:, :3])


def test_the_training_forward_equals_the_stock_transformer():
    model = scramble(build_transformer(0))
    latents, timestep, text = torch.randn(2, 16, 3, 4, 6), torch.tensor([990.0, 300.0]), torch.randn(2, 6, 64)
    mask = torch.tensor([[1] * 6, [1] + [0] * 5])
    stock = model(latents, timestep, F.pad(text * mask[..., None], (0, 0, 0, TEXT_LENGTH - 6))).sample
    torch.testing.assert_close(forward(model, latents, timestep, text, mask)[0], stock, rtol=1e-4, atol=1e-4)
    assert (forward(model, latents, timestep, text, mask, padding=0.0)[0] - stock).abs().max() > 0.01


def test_the_training_forwards_equal_the_stock_vae():
    model = vae.build_vae(0)
    scramble(model.decoder)
    scramble(model.encoder)
    latents, pixels = 0.3 * torch.randn(1, 16, 3, 2, 3), torch.randn(1, 3, 9, 16, 24)
    decoded = vae.decode(model.decoder, clips.normalise(latents)).clamp(-1, 1)
    torch.testing.assert_close(decoded, model.decode(latents).sample, rtol=1e-4, atol=1e-4)
    encoded = clips.normalise(model.encode(pixels).latent_dist.mode())
    torch.testing.assert_close(vae.encode(model.encoder, pixels), encoded, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalise_keeps_directions_and_evens_out_their_sizes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(u.T @ orthogonalise(matrix) @ vh.T, torch.eye(16), rtol=0, atol=0.35)


@pytest.mark.parametrize("build", [TransformerStage, vae.DecoderStage])
def test_a_resumed_run_ends_with_identical_weights(build, tmp_path):
    straight, resumed = build(0), build(0)
    assert list(train(straight, tmp_path / "straight.pt", steps=2, seed=0)) == [2]
    stopped = build(0)
    assert next(train(stopped, tmp_path / "resumed.pt", steps=2, seed=0, save_every=1)) == 1
    assert list(train(resumed, tmp_path / "resumed.pt", steps=2, seed=0, save_every=1)) == [2]

    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=0)
    assert not all(map(torch.equal, stopped.parameters(), straight.parameters()))
    with pytest.raises(ValueError, match="belongs to the run"):
        next(train(resumed, tmp_path / "resumed.pt", steps=2, seed=1))


def test_the_command_writes_a_checkpoint_with_the_trained_weights(tmp_path):
    steps = ["--transformer-steps=1", "--decoder-steps=1", "--encoder-steps=1"]
    main([f"--state={tmp_path}", f"--output={tmp_path / 'demo'}", *steps])
    pipeline = WanPipeline.from_pretrained(tmp_path / "demo")
    parts = {"transformer": pipeline.transformer, "decoder": pipeline.vae.decoder, "encoder": pipeline.vae.encoder}
    for name, part in parts.items():
        trained = torch.load(tmp_path / f"{name}.pt")["weights"]
        assert all(torch.equal(weight, trained[f"model.{key}"]) for key, weight in part.state_dict().items())
    assert json.loads((tmp_path / "demo" / "anyreel.json").read_text()) == MANIFEST
