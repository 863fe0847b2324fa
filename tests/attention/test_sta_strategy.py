import json
import pickle
from itertools import product

import pytest
import torch

from anyreel.attention import STA, AttentionContext, attend
from anyreel.errors import SettingsError

GRID, TILE = (4, 4, 4), (1, 1, 2)
ENTRIES = {f"{t}_{n}_{h}": [1 + 2 * t, 1 + 2 * (n % 2), 1 + h] for t, n, h in product(range(2), range(3), range(4))}
QKV = torch.randn(3, 1, 64, 2, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "strategy.json").write_text(json.dumps(ENTRIES))
    return tmp_path / "strategy.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_step_layer_and_head_gets_its_window(path, encoding):
    path.write_text(json.dumps(ENTRIES), encoding=encoding)
    method = STA(tile=TILE, strategy=str(path))
    method.check(steps=2, layers=3, heads=4)
    path.unlink()  # a worker on another machine has no such file
    method = pickle.loads(pickle.dumps(method))
    for step, layer, offset in product(range(2), range(3), (0, 2)):
        windows = [ENTRIES[f"{step}_{layer}_{offset + head}"] for head in range(2)]
        out = attend(*QKV, method, grid=GRID, context=AttentionContext(step=step, layer=layer, head_offset=offset))
        assert torch.equal(out, attend(*QKV, STA(tile=TILE, window=windows), grid=GRID))


@pytest.mark.parametrize("run", [(1, 3, 4), (50, 3, 4), (2, 4, 4), (2, 3, 2)])
def test_a_file_for_another_model_is_refused_before_the_run(path, run):
    with pytest.raises(SettingsError, match="is for 2 steps, 3 layers and 4 heads, but this run has"):
        STA(strategy=path).check(*run)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (None, "needs context"),
        (AttentionContext(step=2, layer=0), "this is step 2"),
        (AttentionContext(step=0, steps=50, layer=0), "this run has 50 steps"),
        (AttentionContext(step=0, layer=0, head_offset=3), "windows for 4 heads"),
    ],
)
def test_and_during_it(path, context, message):
    with pytest.raises(SettingsError, match=message):
        attend(*QKV, STA(strategy=path), grid=GRID, context=context)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        ("", "is not JSON"),
        ("[]", "holds no entries"),
        ('{"0_0": [1, 1, 1]}', "bad entry '0_0'"),
        ('{"0_0_0": [1, 1]}', "bad entry"),
        ('{"0_0_0": [1, 0, 1]}', "bad entry"),
        ('{"0_0_0": [1, 1.5, 1]}', "bad entry"),
        ('{"0_0_0": [1, 1, 1], "1_0_1": [1, 1, 1]}', "no entry '0_0_1'"),
    ],
)
def test_bad_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.json").write_text(content)
    with pytest.raises(SettingsError, match=message):
        STA(strategy=tmp_path / "bad.json")


def test_windows_that_conflict(path):
    with pytest.raises(SettingsError, match="not both"):
        STA(strategy=path, window=(3, 3, 3))
    with pytest.raises(SettingsError, match="2 windows for 12 heads"):
        STA(window=[(1, 1, 1), (3, 3, 3)]).check(steps=1, layers=1, heads=12)
