"""The reuse of a CPU's large activations: it changes no result, spares fresh memory, and adds little to the peak."""

import copy

import pytest
import torch

import anyreel
from anyreel.engine.memory.footprint import _FOR_POOL
from anyreel.kernels import pool
from anyreel.optimize import rows
from benchmarks import models
from tests.models.test_blocks import SPARSE, TILE, fresh, run
from tests.small_families import FAMILIES
from tests.vae.test_costs import Tracker

NEVER = 1 << 60
GRID, HEADS = (2, 16, 32), 2
QUERY_BYTES = 1024 * HEADS * 128 * 4


@pytest.fixture
def lent(monkeypatch):
    """The address of each loan. Loans are filled with NaN, which spoils any tensor that still lives there."""
    addresses, lend = [], pool.Pool.lend

    def spoiled(self, size):
        addresses.append((loan := lend(self, size).fill_(255)).data_ptr())
        return loan

    monkeypatch.setattr(pool.Pool, "lend", spoiled)
    monkeypatch.setattr(pool, "SMALLEST_BYTES", 1)
    monkeypatch.setattr(rows, "row_limit", lambda **_: 20)
    return addresses


@torch.no_grad()
def test_memory_is_lent_again_only_when_its_last_view_has_died(lent):
    like = torch.empty(0, dtype=torch.bfloat16)
    with pool.Pool().lending():
        view = pool.empty(like, 10, 10).zero_()[3:]
        other = pool.empty(like, 10, 10)
        assert not view.any()
        del view
        smaller = pool.empty(like, 9, 10)
    assert lent[0] == smaller.data_ptr() != other.data_ptr()
    assert (smaller.shape, smaller.dtype, smaller.untyped_storage().nbytes()) == ((9, 10), like.dtype, 180)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_model_gives_the_same_bits(name, lent, monkeypatch):
    pipeline = fresh(name)
    anyreel.accelerate(pipeline, attention="vsa", attention_options=TILE, attention_kernel="cpp")
    pooled = run(pipeline, name)
    assert lent
    monkeypatch.setattr(pool, "SMALLEST_BYTES", NEVER)
    assert torch.equal(pooled, run(pipeline, name))


def blocks(name, count, **settings):
    model = models.stock_model(name, HEADS, torch.float32)
    for layers in filter(len, (layers for key, layers in model.named_children() if key.endswith("blocks"))):
        layers.extend(copy.deepcopy(layers[0]) for _ in range(count - 1))
    anyreel.accelerate(model, **settings)
    return lambda: model(**models.inputs_of(name, GRID, torch.float32))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("wan", {}),
        ("wan", {"attention_kernel": "sdpa"}),
        ("wan", {"attention": "svg2", "attention_options": SPARSE["svg2"] | {"dense_steps": 0}}),
        ("flux-single", {"attention": "vsa"}),
    ],
)
@torch.no_grad()
def test_the_peak_rises_by_no_more_than_the_plan_allows_and_nothing_stays(name, settings, lent, monkeypatch):
    # The text and a method's slices shrink with the video, as chunks do.
    monkeypatch.setattr(models, "_TEXT", 16)
    monkeypatch.setattr("anyreel.attention.blocks._CPU_ELEMENTS", 1 << 15)
    work, peaks, left = blocks(name, 3, **settings), [], []
    work()
    for smallest in (NEVER, QUERY_BYTES // 2):
        monkeypatch.setattr(pool, "SMALLEST_BYTES", smallest)
        with Tracker() as tracker:
            work()
        peaks.append(tracker.peak)
        left.append(sum(tracker.live.values()))
    assert peaks[0] <= peaks[1] <= peaks[0] + _FOR_POOL * QUERY_BYTES
    assert left[0] == left[1]


@torch.no_grad()
def test_later_blocks_take_no_fresh_memory(lent, monkeypatch):
    monkeypatch.setattr(pool, "SMALLEST_BYTES", QUERY_BYTES)
    monkeypatch.setattr(pool.Pool, "free_idle", lambda _: misses.append(len(lent)))
    misses = []
    blocks("wan", 4, attention="vsa")()
    assert len(lent) == 4 * 7
    assert 0 < max(misses) < 2 * 7


def test_nothing_is_kept_with_gradients_or_when_memory_is_short(lent):
    work = blocks("wan", 2)
    work()
    with torch.no_grad(), rows.chunked_activations(True):
        work()
    assert not lent
