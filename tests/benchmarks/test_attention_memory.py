import re
import sys

import pytest

from benchmarks import attention_memory


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux restarts the count of peak memory")
def test_a_fresh_process_shows_at_least_its_inputs(capsys):
    assert attention_memory.main(["--grid", "4", "12", "16", "--only", "vmoba"]) == 0
    assert float(re.search(r"vmoba .* ([\d.]+)× Q, K, V and the output\n", capsys.readouterr().out)[1]) > 0.75


def test_a_miss_at_the_full_size_is_a_failure(monkeypatch, capsys):
    answers = {"vsa": {"peak": 5, "tensors": 1, "kernel": "cpp"}, "int8": {"refused": "No such instructions."}}
    monkeypatch.setattr(attention_memory, "_afresh", lambda name, *_: answers[name])
    assert attention_memory.main(["--only", "vsa", "int8"]) == 1
    assert re.search(r"MISSED.*not measured: No such", capsys.readouterr().out, re.DOTALL)
