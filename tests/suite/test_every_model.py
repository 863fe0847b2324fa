"""What every model gets."""

import logging
import math
import os
import shutil
import signal
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

import anyreel
from anyreel.settings import INPUTS
from tests.parity import psnr, relative_error
from tests.small_wans import picture
from tests.suite.case import SEED, assert_exact, assert_same, at_step, drafts_in, in_processes
from tests.suite.inputs import others_of
from tests.suite.rows import Has, on_rows


def file_for(case, folder):
    return folder / ("out.mp4" if "num_frames" in case.request else "out.png")


def interrupt_at(step, generator, **settings):
    def press_control_c():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generator.generate(on_progress=at_step(step, press_control_c), **settings)


@on_rows(always="tasks")
def test_parity(case):
    """In float32, latents, frames and sound match stock Diffusers."""
    assert_exact(case.plain, case.stock)
    assert case.plain.report["execution"]["approximations"] == []
    assert (case.plain.audio is not None) == (Has.SOUND in case.row.has)


@on_rows()
def test_parity_would_show_broken_attention(case):
    expected = case.stock.latents
    with ExitStack() as hooks:
        for name, module in case.denoiser.named_modules():
            if name.endswith("to_q"):
                hooks.enter_context(module.register_forward_hook(lambda module, inputs, queries: queries.flip(-1)))
        assert relative_error(case.run_stock().latents, expected) > 1e-3


@on_rows(lambda row: not row.request.keys().isdisjoint(INPUTS), always="models")
def test_every_input_matters(case):
    """Changing an input, leaving it out or swapping two changes the result, or is refused."""
    given = {name: case.request[name] for name in INPUTS if name in case.request}
    changes = [{name: other} for name, value in given.items() for other in others_of(name, value)]
    if given.keys() >= {"image", "last_image"}:
        changes.append({"image": given["last_image"], "last_image": given["image"]})
    for change in changes:
        assert relative_error(case.generator.generate(**change).latents, case.plain.latents) > 1e-3, list(change)
    with case.open(**dict.fromkeys(given)) as generator:
        for name in given:
            with suppress(anyreel.SettingsError):
                latents = generator.generate(**given | {name: None}).latents
                assert latents.shape != case.plain.latents.shape or relative_error(latents, case.plain.latents) > 1e-3


@on_rows()
def test_disk_offload(case):
    """With `offload` set to `disk`, the result is the same."""
    with case.open(offload="disk") as generator:
        result = generator.generate()
    assert result.report["memory"]["placement"]["offload"] == "disk"
    assert_same(result, case.plain)


@on_rows(always="tasks")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_killed_and_resumed(case, tmp_path, saving_every_step):
    """A run that is killed resumes to the same result, and repeats no step."""
    expected, output = case.plain, file_for(case, tmp_path)
    die = at_step(3, lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert in_processes(lambda: case.generator.generate(output=output, on_progress=die)) == [-signal.SIGKILL]
    assert not output.exists()
    with case.open(seed=None) as generator:
        result = generator.generate(output=output, resume=True)
    assert_same(result, expected)
    assert case.steps_computed(result) == case.steps - 3
    assert list(tmp_path.iterdir()) == [output]


@on_rows(lambda row: "prompt" in row.request)
def test_encoder_cache(case):
    """A prompt or picture that was seen before does not run its encoder again."""
    parts = [part for name, part in case.pipeline.components.items() if "_encoder" in name and part is not None]
    kinds = {type(module) for part in parts for module in part.modules()}
    kinds = {kind for kind in kinds if kind.__module__.startswith("transformers.models.")}
    kinds = {kind for kind in kinds if not issubclass(kind, PreTrainedModel)}  # It is called, and answers at once.
    expected, ran = case.plain, []

    def run(**changes):
        ran.clear()
        with register_module_forward_hook(lambda module, *_: ran.append(type(module))):
            result = case.generator.generate(**changes)
        return result, not kinds.isdisjoint(ran)

    again, has_encoded = run()
    assert not has_encoded
    assert_exact(again, expected)
    for name, value in {"prompt": "a red kite over the sea", "image": picture(48, 32, seed=1)}.items():
        if name in case.request:
            other, has_encoded = run(**{name: value})
            assert has_encoded or (name == "image" and not getattr(case.pipeline, "image_encoder", None))
            assert relative_error(other.latents, expected.latents) > 1e-3, f"the {name} hardly matters"


# The tiny distilled FLUX 3's prediction changes by more than half at every step, so it rightly skips none.
@on_rows(lambda row: row.name != "flux-3-distilled")
def test_step_cache(case, tmp_path, saving_every_step):
    """`step_cache` skips steps, stays near the exact result, and can be resumed."""
    output = file_for(case, tmp_path)
    with case.open(step_cache=0.5) as generator:
        result = generator.generate()
        (skipped,) = result.report["outcomes"]["skipped_steps"]
        assert skipped
        assert case.steps_computed(result) == case.steps - len(skipped)
        assert 0 < relative_error(result.latents, case.plain.latents) < 0.25
        interrupt_at(skipped[-1], generator, output=output)
        resumed = generator.generate(output=output, resume=True)
    assert_same(resumed, result)
    assert resumed.report["outcomes"]["skipped_steps"] == [skipped]


@on_rows()
def test_progress(case, capfd):
    """Progress counts every step, reaches its totals and never goes back."""
    updates, steps, frames = [], case.steps, case.plain.frames.shape[1]
    capfd.readouterr()
    assert_same(case.generator.generate(on_progress=updates.append), case.plain)
    assert "%|" not in capfd.readouterr().err, "Diffusers drew a progress bar of its own"
    stages = [update.stage for update in updates if update.stage != "load"]
    assert stages == sorted(stages, key=["encode", "denoise", "decode"].index)
    assert ("encode" in stages) == ("prompt" in case.request)
    assert {update.done for update in updates if update.stage == "denoise"} >= set(range(steps + 1))
    assert stages.count("decode") >= frames
    for stage, total in (("denoise", steps), ("decode", frames)):
        done = [update.done for update in updates if update.stage == stage]
        assert done == sorted(done)
        assert {update.total for update in updates if update.stage == stage} == {total} == {done[-1]}


@on_rows()
def test_cancelling(case, caplog, monkeypatch):
    """Cancelling stops a run within a step."""
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    cancel, updates = threading.Event(), []

    def follow(update):
        updates.append((update.stage, update.done))
        at_step(2, cancel.set)(update)

    with pytest.raises(anyreel.CancelledError):
        case.generator.generate(cancel=cancel, on_progress=follow)
    assert updates[-1] == ("denoise", 2)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@on_rows()
def test_finite_check(case, tmp_path):
    """NaN stops a run at the step that made it, and no file is written."""
    output, broken = file_for(case, tmp_path), threading.Event()

    def overflow(module, inputs, result):
        if broken.is_set() and type(module) is type(case.denoiser):
            return tree_map_only(torch.Tensor, lambda x: x * math.nan, result)
        return None

    message = f"NaN or infinity in the latents after step 3 of {case.steps}"
    with register_module_forward_hook(overflow), pytest.raises(anyreel.GenerationError, match=message):
        case.generator.generate(output=output, on_progress=at_step(2, broken.set))
    assert not output.exists()


# One of each way from a decoder to the file: streamed, deferred, a picture, and held back for the sound.
@on_rows(lambda row: row.name in ("wan", "ltx-2", "flux", "minimax-h3"))
def test_finite_check_of_the_decoder(case, tmp_path):
    output, folder = file_for(case, tmp_path), shutil.copytree(case.folder, tmp_path / "damaged")
    for index in folder.glob("modular_model_index.json"):  # It names the folder that it was saved in.
        index.write_text(index.read_text().replace(str(case.folder), str(folder)))
    (file,) = folder.glob("vae/*.safetensors")
    save_file({name: x * (math.nan if "decoder" in name else 1) for name, x in load_file(file).items()}, file)
    with case.open(folder) as generator, pytest.raises(anyreel.GenerationError, match="NaN or infinity in decoded"):
        generator.generate(output=output, num_inference_steps=2)
    assert not output.exists()


@on_rows(lambda row: "num_frames" in row.request)
def test_frames_reach_the_file(case, tmp_path):
    """A video's frames go to its file as the decoder gives them."""
    output, drafts = tmp_path / "out.mp4", []

    def look(update):
        if update.stage == "decode":
            drafts.append(drafts_in(tmp_path))

    result = case.generator.generate(output=output, on_progress=look)
    assert not drafts[0]
    assert sum(map(len, drafts)) >= result.frames.shape[1], "the file was not begun with the first frame"
    assert not any(output.name in names for names in drafts)
    with av.open(output) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    assert frames.shape == result.frames.shape[1:]
    # Frames of noise lose their colours to chroma subsampling, so only their brightness can be compared.
    stored, made = (x @ [0.2126, 0.7152, 0.0722] for x in (frames, case.plain.frames[0]))
    assert psnr(stored, made) > 33


@on_rows(lambda row: Has.SOUND in row.has)
def test_sound(case, tmp_path):
    """A model's sound is in the result and in the file, and lasts as long as the video."""
    result, pipeline = case.generator.generate(output=tmp_path / "out.mp4"), case.pipeline
    vocoder = getattr(pipeline, "vocoder", None)
    assert result.sample_rate == (vocoder.config.output_sampling_rate if vocoder else pipeline.audio_sampling_rate)
    assert result.audio.dtype == np.float32
    assert_exact(result, case.stock)
    with av.open(result.paths[0]) as file:
        seconds = result.frames.shape[1] / file.streams.video[0].average_rate
        assert file.streams.audio[0].rate == result.sample_rate
        stored = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], 1)
    (made,) = result.audio
    assert made.shape[1] / result.sample_rate == pytest.approx(seconds, abs=0.05)
    for channel, wanted in zip(stored[:, : made.shape[1]], made, strict=True):
        assert np.corrcoef(channel, wanted)[0, 1] > 0.8


@on_rows()
def test_two_outputs(case, tmp_path, saving_every_step):
    """Output i uses seed + i, also when the run is resumed."""
    output, each = file_for(case, tmp_path), [case.plain, case.generator.generate(seed=SEED + 1)]
    assert relative_error(each[1].latents, each[0].latents) > 0.1
    # A pipeline that takes a batch size makes both outputs in one loop.
    interrupt_at(3 if case.row.name == "ddpm" else case.steps + 3, case.generator, output=output, num_outputs=2)
    both = case.generator.generate(output=output, num_outputs=2, resume=True)
    expected = SimpleNamespace(
        latents=torch.cat([one.latents for one in each]),
        frames=np.concatenate([one.frames for one in each]),
        audio=None if case.plain.audio is None else np.concatenate([one.audio for one in each]),
    )
    assert_exact(both, expected)
    assert case.steps_computed(both) == case.steps - 3
    assert [path.exists() for path in both.paths] == [True, True]
