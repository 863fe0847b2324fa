import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from anyreel import platforms
from anyreel.errors import CheckpointError
from anyreel.families.wan.tiny_decoder import TinyDecoder
from anyreel.families.wan.tiny_weights import TinyWeights
from tests.families.tiny_decoders import Reference
from tests.parity import relative_error

WAN22 = {"z_dim": 48, "patch_size": 2, "is_residual": True}


def load(path, config, dtype=torch.float32):
    weights = pickle.loads(pickle.dumps(TinyWeights.for_wan(str(path), config)))
    return TinyDecoder(weights.read(), platforms.resolve_device("cpu"), dtype)


@pytest.mark.parametrize(("config", "name"), [({}, "a.safetensors"), (WAN22, "b.pth")])
@pytest.mark.parametrize("frames", [1, 3])
def test_matches_the_network_run_on_all_frames_at_once(config, name, frames, tmp_path):
    reference = Reference(config.get("z_dim", 16), config.get("patch_size", 1))
    decoder, seen = load(reference.save(tmp_path / name), config), []
    latents = 2 * torch.randn(config.get("z_dim", 16), frames, 3, 2)
    pictures = torch.stack(list(decoder(decoder.denormalise(latents), on_progress=seen.append)))
    expected = reference(latents) * 2 - 1
    assert pictures.shape == expected.shape
    assert expected.std() > 0.1
    assert relative_error(pictures, expected) < 1e-5
    assert (len(seen), seen[-1]) == (4 * frames - 3, 1)


def test_predicts_its_arithmetic(tmp_path):
    path = Reference(widths=(256, 128, 64, 64)).save(tmp_path / "taew2_1.safetensors")
    decoder = load(path, {})
    with FlopCounterMode(display=False) as counter:
        list(decoder(torch.zeros(16, 3, 4, 4)))
    assert TinyWeights.for_wan(str(path), {}).cost((3, 4, 4), 4).flops == pytest.approx(
        counter.get_total_flops(), rel=0.1
    )


def test_a_folder_gives_the_models_file_and_a_wrong_name_a_warning(tmp_path):
    (tmp_path / "safetensors").mkdir()
    for name in ("taehv.pth", "taew2_1.pth", "safetensors/taehv.safetensors", "safetensors/taew2_1.safetensors"):
        Reference().save(tmp_path / name)
    found = TinyWeights.for_wan(str(tmp_path), {})
    assert (found.file.path, found.warnings) == ("safetensors/taew2_1.safetensors", [])
    assert "HunyuanVideo" in TinyWeights.for_wan(str(tmp_path / "taehv.pth"), {}).warnings[0]
    with pytest.raises(CheckpointError, match="Name one"):
        TinyWeights.for_wan(str(tmp_path), WAN22)


@pytest.mark.parametrize("name", ["tiny.safetensors", "tiny.pth"])
def test_refuses_another_models_file_and_one_cut_short(name, tmp_path):
    path = Reference().save(tmp_path / name)
    with pytest.raises(CheckpointError, match=r"16 latent channels and enlarges 8×.*48 and needs 16×. Use taew2_2"):
        TinyWeights.for_wan(str(path), WAN22)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=name):
        TinyWeights.for_wan(str(path), {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("decoder.1.weight"), "not a TAEHV"),
        (lambda tensors: tensors.pop("decoder.9.conv.2.bias"), "decoder.9.conv.2.bias .* has none"),
        (lambda tensors: tensors.update({"decoder.3.pool.weight": torch.ones(1)}), "TAEHV has none"),
    ],
)
def test_refuses_other_networks(change, message, tmp_path):
    tensors = Reference().state_dict()
    change(tensors)
    save_file(tensors, tmp_path / "tiny.safetensors")
    with pytest.raises(CheckpointError, match=message):
        TinyWeights.for_wan(str(tmp_path), {})
