from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import WanPipeline

from benchmarks import checkpoint
from benchmarks.checkpoint import Shape
from benchmarks.weights import random_weight

NARROW = Shape(layers=30, heads=1, ffn_dim=64, text_layers=2, text_dim=64, text_ffn_dim=64, vocabulary=2048, vae_dim=8)


@pytest.mark.parametrize(
    ("make", "parameters"),
    [
        (checkpoint.empty_transformer, 1_418_996_800),
        (checkpoint.empty_text_encoder, 5_680_910_336),
        (checkpoint.empty_vae, 126_892_531),
    ],
)
def test_the_default_shape_has_the_real_parameter_counts(make, parameters):
    assert sum(weight.numel() for weight in make(Shape()).parameters()) == parameters


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_follow_name_and_seed_and_keep_unit_variance(dtype):
    weight = random_weight("a.weight", (301, 1001), dtype, seed=0)
    assert torch.equal(weight, random_weight("a.weight", (301, 1001), dtype, seed=0))
    assert not torch.equal(weight, random_weight("b.weight", (301, 1001), dtype, seed=0))
    assert not torch.equal(weight, random_weight("a.weight", (301, 1001), dtype, seed=1))
    assert weight.float().square().sum(1).mean().item() == pytest.approx(1, rel=0.03)


@pytest.mark.slow
def test_stock_diffusers_loads_it_and_makes_a_video_that_follows_the_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", 300_000)
    checkpoint.build(tmp_path / "wan", NARROW)
    assert [path.name for path in tmp_path.iterdir()] == ["wan"]
    assert len(list(tmp_path.glob("wan/*/*.index.json"))) == 3
    pipe = WanPipeline.from_pretrained(tmp_path / "wan", dtype=torch.float32)
    stored = {"transformer": torch.float32, "vae": torch.float32, "text_encoder": torch.bfloat16}
    for component, dtype in stored.items():
        *_, (name, weight) = getattr(pipe, component).named_parameters()
        assert torch.equal(weight, random_weight(name, weight.shape, dtype, seed=0).float())

    options = {"width": 32, "height": 32, "num_frames": 5, "num_inference_steps": 2, "max_sequence_length": 16}
    fox, boat = (
        pipe(prompt, generator=torch.Generator().manual_seed(0), **options).frames for prompt in ("fox", "boat")
    )
    assert fox.std(axis=(2, 3)).min() > 0.02
    assert np.mean((fox > 0) & (fox < 1)) > 0.9
    assert np.abs(fox - boat).mean() > 0.005


def test_an_occupied_folder_and_a_small_disk_are_refused(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    assert checkpoint.main([str(tmp_path)]) == 2
    assert "not an empty folder" in capsys.readouterr().err
    with pytest.raises(checkpoint.OutputError, match="GB free"):
        checkpoint.build(tmp_path / "wan", replace(NARROW, layers=1, vocabulary=2**50))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
