"""The bundled weights, through stock Diffusers and through `python -m quality`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import WanPipeline

import anyreel
from quality.__main__ import main
from quality.metrics import psnr
from quality.prompts import COLOURS, Scene
from quality.reader import Reading, read_clip
from tests.quality.test_reader import draw
from training.export import MANIFEST

FOLDER = Path(anyreel.__file__).parent / "checkpoints" / "demo"


@pytest.fixture(scope="module")
def pipeline():
    return WanPipeline.from_pretrained(FOLDER)


def test_the_checkpoint_is_at_most_15_mb():
    assert 0 < sum(path.stat().st_size for path in FOLDER.rglob("*") if path.is_file()) <= 15_000_000


def test_the_manifest_is_the_one_that_training_writes():
    assert json.loads((FOLDER / "anyreel.json").read_text()) == MANIFEST


def test_the_tokenizer_knows_the_vocabulary_and_nothing_else(pipeline):
    tokenizer = pipeline.tokenizer
    words = {word for group in MANIFEST["vocabulary"].values() for word in group}
    assert set(tokenizer.get_vocab()) == words | set(tokenizer.all_special_tokens)
    assert tokenizer.convert_ids_to_tokens(tokenizer("A RED fox").input_ids) == ["a", "red", "<unk>", "</s>"]


@pytest.mark.slow
def test_stock_diffusers_draws_a_held_out_scene(pipeline):
    scene = Scene("blue", "triangle", "up")
    assert scene.held_out
    defaults = {name: value for name, value in MANIFEST["defaults"].items() if name != "fps"}
    [frames] = pipeline(scene.prompt, generator=torch.Generator().manual_seed(0), **defaults).frames
    assert read_clip((255 * frames).round().astype(np.uint8)) == Reading("blue", "triangle", "up")


def test_the_vae_is_an_autoencoder(pipeline):
    clip = draw(COLOURS["cyan"], "square", [(50 + 2 * frame, 70) for frame in range(5)])
    with torch.no_grad():
        pixels = pipeline.vae(torch.from_numpy(clip).permute(3, 0, 1, 2)[None] / 127.5 - 1).sample
    assert psnr(((pixels[0].permute(1, 2, 3, 0) + 1) * 127.5).round().byte().numpy(), clip) > 30


def test_decoding_in_bfloat16_keeps_40_db():
    settings = {"device": "cpu", "dtype": "float32", "seed": 0}
    wide, narrow = (
        anyreel.Generator("demo", vae_dtype=dtype, **settings).generate("a red circle moving left").frames[0]
        for dtype in ("float32", "bfloat16")
    )
    assert 40 <= psnr(narrow, wide) < np.inf


def test_the_first_prompts_adhere(capsys):
    assert main(["--prompts", "2"]) == 0
    assert "| All | 2/2 | 2/2 | 2/2 |" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["config", "environment", "neither"])
def test_only_an_approximation_is_compared_with_the_exact_run(source, tmp_path, monkeypatch, capsys):
    settings = {"device": "cpu", "num_frames": 5, "width": 64, "height": 64, "num_inference_steps": 8}
    if source == "config":
        settings["step_cache"] = 1
    elif source == "environment":
        monkeypatch.setenv("ANYREEL_STEP_CACHE", "1")
    (tmp_path / "run.json").write_text(json.dumps(settings | {"dtype": "float32"}))
    assert main(["--prompts", "1", "--config", str(tmp_path / "run.json")]) == 0
    figures = re.findall(r"PSNR .* worst (\S+) dB", capsys.readouterr().out)
    assert [np.isfinite(float(figure)) for figure in figures] == ([] if source == "neither" else [True])


def test_mistakes_exit_2(tmp_path, capsys):
    assert main(["--config", str(tmp_path / "missing.yaml")]) == 2
    assert "missing.yaml" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["--prompts", "49"])
