import pytest
import torch
from hypothesis import given, settings

from anyreel.errors import SettingsError
from anyreel.kernels import BlockTable, run_kernel
from anyreel.kernels.portable import PortableKernel
from tests.kernels.reference import expand_table, tables

X = torch.ones(2, 10, 3, 4)
TOP = 2**31 - 1


def ints(values):
    return torch.tensor([[values]], dtype=torch.int32)


VALID = {
    "query_blocks": ints([[4, 6], [0, 4], [5, 0]]),
    "key_blocks": ints([[0, 5], [3, 7]]),
    "selected": ints([[1, 0], [1, -7], [TOP, TOP]]),
    "counts": ints([2, 1, 0]),
}


def test_the_table_that_the_others_spoil_is_valid():
    assert torch.equal(run_kernel(X, X, X, table=BlockTable(**VALID), kernel="portable")[0], X)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_blocks": ints([[4, 7], [0, 4], [5, 0]])}, "query_blocks must lie within the 10"),
        ({"query_blocks": ints([[4, 6], [-1, 4], [5, 0]])}, "query_blocks must lie within"),
        ({"query_blocks": ints([[4, 6], [0, 4], [11, 0]])}, "query_blocks must lie within"),
        ({"query_blocks": ints([[4, 6], [0, 4], [5, -1]])}, "query_blocks must lie within"),
        ({"query_blocks": ints([[4, 6], [0, 5], [4, 0]])}, "must not overlap"),
        ({"query_blocks": ints([[0, 10], [2, 0], [8, 1]])}, "must not overlap"),
        ({"query_blocks": ints([[4, 1], [4, 1], [0, 0]])}, "must not overlap"),
        ({"key_blocks": ints([[0, 5], [3, 8]])}, "key_blocks must lie within the 10"),
        ({"key_blocks": ints([[0, 5], [TOP, TOP]])}, "key_blocks must lie within"),
        ({"key_blocks": ints([[0, 5], [3, TOP]])}, "key_blocks must lie within"),
        ({"selected": ints([[2, 0], [1, 0], [0, 0]])}, "one of the 2 key blocks"),
        ({"selected": ints([[1, 0], [-1, 0], [0, 0]])}, "one of the 2 key blocks"),
        ({"selected": ints([[1, 1], [1, 0], [0, 0]])}, "twice"),
        ({"selected": ints([[1, 0, 1]] * 3), "counts": ints([3, 0, 0])}, "twice"),
        ({"counts": ints([3, 1, 0])}, "counts must lie between"),
        ({"counts": ints([2, -1, 0])}, "counts must lie between"),
        ({"counts": ints([2, 1])}, "one entry per query block"),
        ({"query_rows": ints([0] * 9 + [10])}, "one of the 10 queries"),
        ({"query_rows": ints([0] * 9)}, "within the 9 query positions"),
        ({"key_rows": ints([0] * 9 + [-1])}, "one of the 10 keys"),
        ({"key_rows": ints([0] * 9)}, "within the 9 key positions"),
        ({"counts": VALID["counts"].long()}, "int32 tensor, not torch.int64"),
        ({"counts": [2, 1, 0]}, "int32 tensor"),
        ({"selected": None}, "int32 tensor"),
        ({"counts": VALID["counts"][0]}, r"counts must be \[batch\|1, heads\|1, query blocks\]"),
        ({"key_blocks": ints([[0, 5, 0]])}, "key_blocks must be"),
        ({"counts": VALID["counts"].expand(1, 2, 3)}, r"must start with \[2 or 1, 3 or 1\]"),
        ({"key_blocks": VALID["key_blocks"].expand(3, 1, 2, 2)}, "must start with"),
        ({"selected": VALID["selected"].to("meta")}, "is on meta"),
    ],
)
def test_malformed_tables_never_reach_a_kernel(change, message, monkeypatch):
    monkeypatch.setattr(PortableKernel, "run", lambda *args, **kwargs: pytest.fail("the kernel ran"))
    with pytest.raises(SettingsError, match=message):
        run_kernel(X, X, X, table=BlockTable(**VALID | change), kernel="portable")


def test_a_table_changed_after_its_first_use_is_checked_again():
    table = BlockTable(**{name: x.clone() for name, x in VALID.items()})
    run_kernel(X, X, X, table=table)
    table.key_blocks[..., 1] = 99
    with pytest.raises(SettingsError, match="key_blocks"):
        run_kernel(X, X, X, table=table)


@pytest.mark.parametrize("shape", [(3, 2), (0, 2), (3, 0)])
def test_tables_that_select_nothing(shape):
    blocks = VALID["query_blocks"][:, :, : shape[0]], VALID["key_blocks"][:, :, : shape[1]]
    table = BlockTable.from_mask(torch.zeros(1, 1, *shape, dtype=torch.bool), *blocks)
    out, lse = run_kernel(X, X, X, table=table, return_lse=True)
    assert torch.equal(out, torch.zeros_like(X))
    assert lse.isneginf().all()


def test_from_mask():
    mask = torch.rand(2, 3, 3, 5, generator=torch.Generator().manual_seed(0)) > 0.6
    table = BlockTable.from_mask(mask, VALID["query_blocks"], ints([[0, 2]] * 5))
    for row, selected, count in zip(
        mask.view(-1, 5), table.selected.flatten(0, 2), table.counts.flatten(), strict=True
    ):
        assert selected[:count].tolist() == row.nonzero()[:, 0].tolist()
    with pytest.raises(SettingsError, match="the mask must be"):
        BlockTable.from_mask(mask, VALID["query_blocks"], VALID["key_blocks"])


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(tables(2, 3, 17, 23))
def test_pairs_counts_the_products(table):
    expected = sum(expand_table(table, item, head, 17, 23)[1].sum() for item in range(2) for head in range(3))
    assert table.pairs(2, 3) == expected
