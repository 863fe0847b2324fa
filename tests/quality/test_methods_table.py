import pytest

from anyreel.attention.registry import method_names
from quality import methods


def test_every_method_has_blocks_scaled_to_the_demo():
    assert {"dense", *methods.SCALED_OPTIONS} == set(method_names())


@pytest.mark.slow
def test_a_row_gives_the_share_skipped_in_the_sparse_steps(capsys):
    methods.main(["--prompts", "1", "--only", "vsa"])
    assert "| vsa | 80% |" in capsys.readouterr().out
