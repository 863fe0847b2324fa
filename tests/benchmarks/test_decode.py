import sys
from functools import partial

import pytest
import torch

from anyreel.errors import SettingsError
from benchmarks import decode, decode_memory, harness, report


def test_both_decoders_are_timed_and_agree(monkeypatch):
    monkeypatch.setattr(harness, "SHORTEST_TURN_SECONDS", 0)
    monkeypatch.setattr(decode, "Shape", partial(decode.Shape, vae_dim=4))
    with torch.no_grad():
        result = report.summarise("decode", decode.decode((5, 16, 24), torch.float32, rounds=1), {}, ())
    assert list(result["contenders"][0]["ratios"]) == ["Diffusers"]
    assert "5×16×24" in report.results_text([result])


@pytest.mark.parametrize("video", [(4, 16, 16), (5, 12, 16), (5, 16, 4)])
def test_refuses_a_size_that_no_latents_give(video):
    with pytest.raises(SettingsError, match="multiples of 8"):
        decode.decode(video, torch.float32, rounds=1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux restarts the count of peak memory")
def test_memory_is_measured_for_each_way_and_length(monkeypatch, capsys):
    def here(*case):
        # This process's heap may already have room for so small a video.
        return (seen := decode_memory.measure(*case)) | {"bytes": seen["bytes"] + 1}

    monkeypatch.setattr(decode_memory, "_afresh", here)
    monkeypatch.setattr(sys, "argv", ["", "--video", "1", "32", "16", "--vae-dim", "2", "--strips", "2"])
    decode_memory.main()
    text = capsys.readouterr().out
    assert "decode exact strips of 2 latent rows" in text
    assert "encode exact strips of 2 latent rows" in text
    assert "13 frames" in text
