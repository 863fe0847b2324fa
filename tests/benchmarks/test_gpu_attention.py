"""The GPU benchmark's logic, tried on the CPU at a tiny size."""

import json

import pytest

from anyreel import platforms
from benchmarks import gpu_attention, harness

TINY = ["--device", "cpu", "--grid", "3", "10", "10", "--heads", "1", "--rounds", "1", "--dtype", "float32"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    def masked_sdpa(q, k, v, block_mask=None):
        """FlexAttention takes long to trace. Its compiled form follows the block lists, and so does this."""
        mask = None
        if block_mask is not None:
            mask = block_mask.to_dense().bool().repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :300, :300]
        return gpu_attention.scaled_dot_product_attention(q, k, v, mask)

    monkeypatch.setattr(gpu_attention, "flex_attention", masked_sdpa)
    monkeypatch.setattr(harness, "SHORTEST_TURN_SECONDS", 0)


def test_peers_and_kernels_get_the_same_problem(tmp_path):
    assert gpu_attention.main([*TINY, "--json", str(tmp_path / "gpu.json")]) == 0
    dense, blocks, vsa = json.loads((tmp_path / "gpu.json").read_text())["results"]
    assert [row["name"] for row in dense["rows"][:2]] == ["SDPA", "FlexAttention"]
    assert [row["name"] for row in blocks["rows"][:2]] == ["FlexAttention", "portable"]
    assert vsa["rows"][0]["name"] == "portable"


def test_a_wrong_output_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(gpu_attention, "flex_attention", lambda q, k, v, block_mask=None: v)
    assert gpu_attention.main(TINY) == 1
    assert "DISAGREES" in capsys.readouterr().out


@pytest.mark.skipif(platforms.current().name != "cpu", reason="there is a GPU")
def test_without_a_gpu_it_does_not_time_the_cpu(capsys):
    assert gpu_attention.main([]) == 2
    assert "There is no GPU" in capsys.readouterr().err
