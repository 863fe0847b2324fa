"""Compiling, the memory trace, releasing memory, seeding, and telling when memory ran out."""

import errno
import gc
import json
import logging
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from anyreel import platforms
from anyreel.errors import OutputError, SettingsError
from tests.platforms.vendors import GIB


@pytest.fixture
def graphs():
    """A backend that compiles nothing. It fails while `graphs.broken` is set, and notes each graph's limit."""

    def backend(graph, inputs):
        if backend.broken:
            raise OSError("no C++ compiler found")
        backend.limits.append(torch._dynamo.config.recompile_limit)
        return graph

    backend.broken, backend.limits = False, []
    yield backend
    torch.compiler.reset()


def double(values):
    return values * 2


def test_the_recompile_limit_holds_only_inside_the_calls(graphs):
    before = torch._dynamo.config.recompile_limit
    compiled = platforms.Compiled(double, "cpu", recompile_limit=2, backend=graphs, dynamic=False)
    assert [compiled(torch.ones(size)).sum() for size in (2, 3, 4)] == [4, 6, 8]
    assert graphs.limits == [2, 2]
    assert (torch._dynamo.config.recompile_limit, compiled.failure) == (before, None)


@pytest.mark.parametrize("good_calls", [0, 1], ids=["at the first call", "at a recompile"])
def test_a_compiler_failure_is_survived_and_told_once(graphs, caplog, good_calls):
    compiled = platforms.Compiled(double, "cpu", backend=graphs, dynamic=False)
    for call, size in enumerate((2, 3, 4)):
        graphs.broken = call >= good_calls
        assert compiled(torch.ones(size)).sum() == 2 * size
    assert "no C++ compiler found" in compiled.failure
    (warning,) = [record.message for record in caplog.records if record.name.startswith("anyreel")]
    assert "Compiling double failed, so it runs uncompiled" in warning


def test_the_functions_own_error_is_not_blamed_on_the_compiler(graphs):
    compiled = platforms.Compiled(lambda a, b: a @ b, "cpu", backend=graphs)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiled(torch.ones(2, 3), torch.ones(2, 3))
    assert compiled(torch.ones(2, 3), torch.ones(3, 2))[0, 0] == 3
    assert (compiled.failure, len(graphs.limits)) == (None, 1)


def test_the_platforms_backend_is_used_and_running_out_of_memory_is_passed_on(machine, monkeypatch):
    def compile_(function, backend):
        raise torch.OutOfMemoryError(backend)

    machine.install("hpu")
    monkeypatch.setattr(torch, "compile", compile_)
    with pytest.raises(torch.OutOfMemoryError, match="hpu_backend"):
        platforms.Compiled(double)(torch.ones(1))
    with pytest.raises(SettingsError, match="recompile_limit"):
        platforms.Compiled(double, recompile_limit=0)


def test_the_trace_appends_json_lines_and_marks_a_failure(machine, monkeypatch, tmp_path):
    device = machine.install("cuda").devices()[1]
    monkeypatch.setenv("ANYREEL_MEMORY_TRACE", str(tmp_path / "trace.jsonl"))
    with platforms.trace_memory(device, "load"):
        machine.cards[1].used += GIB
    with pytest.raises(KeyError), platforms.trace_memory(device, "decode"):
        raise KeyError
    lines = [json.loads(line) for line in (tmp_path / "trace.jsonl").read_text().splitlines()]
    assert [(line["label"], line["event"], line["used"] // GIB) for line in lines] == [
        ("load", "start", 3),
        ("load", "end", 4),
        ("decode", "start", 4),
        ("decode", "failed", 4),
    ]
    assert {(line["version"], line["device"]) for line in lines} == {(1, "cuda:1")}


def test_the_trace_is_off_by_default_and_can_go_to_the_log(machine, caplog):
    device = machine.install("cuda").devices()[0]
    caplog.set_level(logging.INFO, "anyreel")
    with platforms.trace_memory(device, "load"):
        assert not machine.runtime.started
    with platforms.trace_memory(device, "load", "log"):
        pass
    assert len(caplog.messages) == 2
    assert "load end (GiB): total 80.00, free 73.00, used 3.00" in caplog.messages[1]


def test_an_unwritable_trace_is_refused_before_the_work_and_never_after_it(tmp_path, caplog):
    device, file = platforms.resolve_device("cpu"), tmp_path / "folder" / "trace"
    with pytest.raises(OutputError, match="memory trace"), platforms.trace_memory(device, "load", file):
        pytest.fail("the work began")
    file.parent.mkdir()
    with platforms.trace_memory(device, "load", file):
        file.parent.rename(tmp_path / "moved")
    assert "lacks the end of load" in caplog.text


def test_garbage_is_collected_only_on_request_and_timed(caplog):
    caplog.set_level(logging.DEBUG, "anyreel")
    device = platforms.resolve_device("cpu")
    gc.disable()
    try:
        tensor = torch.ones(1)
        tensor.cycle, alive = tensor, weakref.ref(tensor)
        del tensor
        device.release_memory()
        assert alive() is not None
        device.release_memory(collect_garbage=True)
        assert alive() is None
    finally:
        gc.enable()
    assert " ms" in caplog.text


@pytest.mark.parametrize("old_api", [False, True])
def test_mlx_is_cleared_when_loaded(machine, monkeypatch, old_api):
    cache = [1]
    mlx = SimpleNamespace(clear_cache=cache.clear)
    monkeypatch.setitem(sys.modules, "mlx.core", SimpleNamespace(metal=mlx) if old_api else mlx)
    machine.install("mps").devices()[0].release_memory()
    assert cache == []


def test_seeding_reaches_numpy_with_any_seed_that_torch_takes():
    platforms.seed_everything(2**64 - 1)
    first = np.random.random()
    platforms.seed_everything(2**64 - 1)
    assert np.random.random() == first
    with pytest.raises(SettingsError, match="seed"):
        platforms.seed_everything(-1)


def test_a_real_allocation_failure_is_recognised_also_as_a_cause():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    wrapper = ValueError("the decoder failed")
    assert not platforms.is_out_of_memory(wrapper)
    wrapper.__cause__ = caught.value
    assert platforms.is_out_of_memory(wrapper)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError(), True),
        (MemoryError(), True),
        (OSError(errno.ENOMEM, "mmap"), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"), True),
        (RuntimeError("Invalid buffer size: 48.00 GB"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"), True),
        (ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (SettingsError("The prompt 'out of memory' is too long"), False),
    ],
)
def test_out_of_memory_is_told_from_other_errors(error, expected):
    assert platforms.is_out_of_memory(error) == expected
