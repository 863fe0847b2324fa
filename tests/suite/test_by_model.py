"""What differs between models. A feature that can be asked for either works, or is refused before anything loads."""

import os
import pickle
import sys
from functools import partial, wraps

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import anyreel
from tests.parity import relative_error
from tests.suite.case import assert_exact, assert_same, drafts_in, in_processes
from tests.suite.rows import Has, on_rows

_SPARSE = {"attention": "vsa_h3", "attention_options": {"tile": [1, 1, 2], "sparsity": 0.5}}
_WORKERS = {"workers": 2, "parallel": {"ulysses": 2}}


def having(feature, always="models"):
    return on_rows(lambda row: feature in row.has, always=always)


def lacking(feature):
    return on_rows(lambda row: feature not in row.has)


def assert_refused(case, cause, previews=False, **settings):
    def loading(update):
        pytest.fail(f"it came as far as {update.stage}")

    with pytest.raises(anyreel.UnsupportedError, match=cause), case.open(**settings) as generator:
        generator.generate(previews=previews, on_progress=loading)


@having(Has.PREVIEWS, always="main")
def test_previews(case):
    updates = []
    assert case.generator.describe()["previews"]
    assert_same(case.generator.generate(previews=True, on_progress=updates.append), case.plain)
    previews = {update.done: update.preview for update in updates if update.preview is not None}
    assert list(previews) == list(range(1, case.steps + 1))
    first, *_, last = previews.values()
    assert (last.dtype, last.shape[2]) == (np.uint8, 3)
    assert last.shape[0] * case.request["width"] == last.shape[1] * case.request["height"]
    assert last.std() > 1
    assert not np.array_equal(first, last)


@lacking(Has.PREVIEWS)
def test_previews_are_refused(case):
    assert not case.generator.describe()["previews"]
    assert_refused(case, "Leave previews out", previews=True)


@having(Has.SPARSE_ATTENTION, always="main")
def test_sparse_attention(case):
    with case.open(**_SPARSE) as generator:
        result = generator.generate()
    assert result.report["execution"]["approximations"] == ["attention"]
    assert any(row["keys_skipped"] > 0.05 for row in result.report["attention"]["ran"] if row["method"] == "vsa_h3")
    assert 1e-4 < relative_error(result.latents, case.plain.latents) < 0.3


@lacking(Has.SPARSE_ATTENTION)
def test_sparse_attention_is_refused(case):
    assert_refused(case, "Use attention 'dense'", **_SPARSE)


@on_rows(always="models")
def test_fused_blocks(case, monkeypatch):
    """They are never asked for: a model that has none runs its stock blocks."""
    lists = [child for child in case.denoiser.children() if isinstance(child, torch.nn.ModuleList)]
    stock_calls = []

    def counted(forward):
        return wraps(forward)(lambda *args, **kwargs: stock_calls.append(forward) or forward(*args, **kwargs))

    for kind in {type(block) for blocks in lists for block in blocks if not hasattr(block, "to_q")}:
        monkeypatch.setattr(kind, "forward", counted(kind.forward))

    def forget_the_planning(update):
        if (update.stage, update.done) == ("denoise", 0):
            stock_calls.clear()

    with case.open() as generator:
        generator.generate(on_progress=forget_the_planning)
    assert lists
    assert (not stock_calls) == (Has.FUSED_BLOCKS in case.row.has)


@having(Has.SEVERAL_WORKERS, always="main")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and the name of the loopback interface")
def test_two_workers(case, tmp_path):
    """As under torchrun, in a script that has joined its ranks itself."""

    def rank(index):
        os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=2, rank=index)
        result = case.open(**_WORKERS).generate()
        (tmp_path / f"{index}.pickle").write_bytes(pickle.dumps(result))
        dist.barrier()

    expected = case.plain
    assert in_processes(partial(rank, 0), partial(rank, 1)) == [0, 0]
    result = pickle.loads((tmp_path / "0.pickle").read_bytes())
    assert result.report["parallel"]["ulysses"] == 2
    assert result.report["parallel"]["sent_bytes"]
    assert_exact(result, expected)


@lacking(Has.SEVERAL_WORKERS)
def test_two_workers_are_refused(case):
    assert_refused(case, "replicas", **_WORKERS)


@having(Has.INT8, always="main")
def test_int8(case):
    with case.open(quantize="int8") as generator:
        result = generator.generate()
    denoisers = [rows for name, rows in result.report["outcomes"]["linears"].items() if "encoder" not in name]
    assert denoisers
    assert all("int8" in {row["format"] for row in rows} for rows in denoisers)
    assert 1e-5 < relative_error(result.latents, case.plain.latents) < 0.1


class _Convolutions(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += "conv" in getattr(func, "__name__", "")
        return func(*args, **(kwargs or {}))


# A pipeline that works in segments decodes each as it goes.
@on_rows(lambda row: "num_frames" in row.request and "segment_frame_length" not in row.options)
def test_streaming_decoder(case, tmp_path):
    """It is still at work when the file is begun. Others have decoded the whole video by then."""
    counts = {}

    def look(update):
        if update.stage == "decode":
            counts.setdefault("writing" if drafts_in(tmp_path) else "starting", convolutions.count)

    with _Convolutions() as convolutions:
        case.generator.generate(output=tmp_path / "out.mp4", num_inference_steps=2, on_progress=look)
    assert counts["writing"] > counts["starting"]
    assert (convolutions.count > counts["writing"]) == (Has.STREAMING_DECODER in case.row.has)
