"""AMX: the twin of its instructions, its convolution, and when it is chosen. Its attention is in the C++ suites too."""

import math
import struct
import subprocess
from functools import partial

import numpy as np
import pytest
import torch

from anyreel.errors import SettingsError, UnsupportedError, warn_once
from anyreel.kernels import AttentionProblem, amx, cpp, expected_kernel, recording, run_kernel, select_kernel, winograd
from anyreel.kernels.cpp import Core, load_library
from anyreel.kernels.dispatch import forget_choices, self_test
from anyreel.kernels.sdpa import SdpaKernel
from anyreel.kernels.self_check import FAULTS
from anyreel.parallel import ProcessGroup
from anyreel.vae.base import DecodePlan
from anyreel.vae.convolutions import WinogradSum, WinogradUpsampling
from anyreel.vae.strips import TensorFormat
from anyreel.vae.wan import WanDecoder
from benchmarks import amx as benchmark
from benchmarks import harness, machine
from tests.kernels.cpp_problems import inputs, random_table, threads
from tests.kernels.racing import Race
from tests.kernels.reference import Case, relative_error
from tests.kernels.test_winograd import LIMITS, convolved, expected, problem
from tests.native import drivers
from tests.vae import wan_vaes

pytestmark = pytest.mark.skipif(not drivers.ON_X86_LINUX, reason="the emulated builds need x86-64 Linux")
ON_AMX = "amx" in load_library().supported
BUILDS = ["sanitized-amx"] + ["installed-amx"] * ON_AMX
WHOLE = ((16, 64),) * 3
WAN = AttentionProblem("cpu", "bfloat16", 1, 12, 32_760, 32_760, 16)


@pytest.fixture(scope="module", params=["twin"] + ["cpu"] * ON_AMX)
def product(request, tmp_path_factory):
    """Where there is AMX, the CPU is held to the same facts as the twin."""
    drivers.require("g++")
    program = tmp_path_factory.mktemp("tiles") / "tiles"
    folder = drivers.HERE / "emulated" if request.param == "twin" else drivers.ROOT / "csrc"
    drivers.run("g++", "-std=c++17", "-mfma", f"-iquote{folder}", drivers.HERE / "tiles.cpp", "-o", program)

    def product(kind, *tiles, shapes=WHOLE, palette=1):
        rows, row_bytes = zip(*shapes, strict=True)
        given = struct.pack("B15x3H26x3B13x", palette, *row_bytes, *rows) + b"".join(x.tobytes() for x in tiles)
        done = subprocess.run([program, kind], input=given, capture_output=True, check=False, cwd=program.parent)
        return None if done.returncode < 0 else np.frombuffer(done.stdout, tiles[0].dtype).reshape(16, 16)

    return product


@pytest.mark.parametrize(
    ("c", "a", "b", "total"),
    [
        (0, [1, 2**-24, 0, 2**-24], [1] * 4, 1 + 2**-23),  # The odd elements have a sum of their own.
        (0, [1, 0, 2**-24, 0, 2**-24], [1] * 5, 1),  # Each step rounds, to even.
        (1, [2**-24, 2**-24], [1] * 2, 1 + 2**-23),  # C comes last.
        (0, [2**-127], [2**100], 0),  # Denormals count as zero: a factor,
        (0, [2**-100, 0, 2**-100], [2**-27] * 3, 0),  # a partial sum,
        (2**-127, [2**-126], [1], 2**-126),  # and C.
    ],
)
def test_products_of_pairs_round_as_intel_says(product, c, a, b, total):
    factors = np.zeros((2, 16, 32), np.float32)
    factors[0, 3, : len(a)] = a
    factors[1].reshape(16, 16, 2)[:, 5] = np.pad(b, (0, 32 - len(b))).reshape(16, 2)
    sums = product("pairs", np.full((16, 16), c, np.float32), *(factors.view(np.uint32) >> 16).astype(np.uint16))
    assert sums[3, 5] == total


@pytest.mark.parametrize(("kind", "dtype"), [("signed", np.int8), ("unsigned", np.uint8)])
def test_products_of_bytes_are_exact_and_wrap_around(product, kind, dtype):
    (a, b), c = np.random.default_rng(0).integers(-128, 128, (2, 16, 16, 4), np.int8), np.full((16, 16), 2**31 - 1)
    exact = c + np.einsum("mki,kni->mn", a.astype(int), b.view(dtype).astype(int))
    assert (product(kind, c.astype(np.int32), a, b) == exact.astype(np.int32)).all()


def test_what_faults_on_a_cpu_stops_the_twin(product):
    run = partial(product, "pairs", *np.zeros((3, 16, 16), np.float32))
    assert run(shapes=((3, 20), (3, 28), (7, 20))) is not None
    assert run(palette=0) is run(palette=2) is None
    for b in ((0, 0), (17, 64), (16, 68), (16, 62), (15, 64), (16, 60)):
        assert run(shapes=(*WHOLE[:2], b)) is None


@pytest.mark.parametrize(
    ("rows", "width", "channels", "windows", "adds"),
    [
        (1, 1, (16, 16), 1, False),
        (3, 17, (48, 80), 3, True),
        (2, 32, (64, 32), 2, False),
        (35, 5, (32, 48), 1, True),
    ],
)
def test_convolutions_of_any_size(build, rows, width, channels, windows, adds):
    frames, weights, bias = problem(rows, width, *channels, windows, torch.bfloat16)
    bias = None if adds else bias
    exact = expected(frames, weights, bias)
    out = torch.randn_like(exact, dtype=torch.bfloat16).contiguous()
    exact += out * adds
    winograd.convolve(build, frames, weights, bias, out, adds=adds)
    assert relative_error(out, exact) < LIMITS[torch.bfloat16]


def test_convolutions_depend_neither_on_threads_nor_on_cuts_and_nan_stays_near(build):
    (frame,), weights, bias = problem(21, 18, dtype=torch.bfloat16)
    frame[9, 16, 15] = math.nan
    with threads(1):
        whole = convolved(build, [frame], weights, bias)
    assert whole.isnan().nonzero()[:, :2].unique(dim=0).tolist() == [[y, x] for y in (7, 8, 9) for x in (15, 16, 17)]
    with threads(3):
        torch.testing.assert_close(
            convolved(build, [frame[5:]], weights, bias), whole[5:], rtol=0, atol=0, equal_nan=True
        )


def test_attention_at_a_models_head_size_through_several_strips_and_tiles(build):
    case = Case(*inputs(110, 300, 128, torch.bfloat16), 0.09, None, None)
    case.check(*build.library.attention("amx", cpp.AttentionInputs(case.q, case.k, case.v, 0.09, return_lse=True)))


class Chip:
    """A CPU with AMX, on which it and its rivals take as long as a test says. `twin` computes for it, if given."""

    cpu_has_amx, built = True, ("amx", "avx512")

    def __init__(self, patch, cache):
        self.supported, self.race = list(self.built), Race(patch, cache)
        self.seconds, self.error, self.twin = {"amx": 1, "avx512": 2, "torch": 2}, 0, None
        self.tables = []
        patch.delenv("ANYREEL_CPU_ISA", raising=False)
        patch.setattr(cpp, "load_library", lambda: self)
        patch.setattr(winograd, "_LEVELS", ((32, 2, 16),))
        for owner, name in ((SdpaKernel, "run"), (winograd.F, "conv2d")):
            patch.setattr(owner, name, self._by_torch(getattr(owner, name)))

    def _by_torch(self, function):
        def call(*arguments, **options):
            self._spend("torch")
            return function(*arguments, **options)

        return call

    def _spend(self, name):
        if self.seconds[name] is None:
            raise MemoryError
        self.race.now += self.seconds[name]

    def _core(self, isa):
        self._spend(isa)
        return (self.twin, isa) if self.twin and isa == "amx" else (load_library(), "avx2")

    def int8_name(self, isa):
        return {"amx": "amx", "avx512": "avx512_vnni"}[isa]

    def attention(self, isa, given):
        library, name = self._core(isa)
        self.tables += [given.table] * (given.table is not None)
        out, lse = library.attention(name, given)
        return out + self.error * (isa == "amx"), lse

    def call(self, isa, sizes, dtype, **arrays):
        library, name = self._core(isa)
        library.call(name, sizes, dtype, **arrays)
        if "out" in arrays:  # A transposition is the same code with AMX.
            arrays["out"] += self.error * 50 * (isa == "amx")


@pytest.fixture
def chip(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        yield Chip(patch, tmp_path)
    forget_choices()


@pytest.mark.parametrize(
    ("change", "usual"),
    [({}, "sdpa"), ({"table": True}, "cpp"), ({"precision": "int8"}, "cpp"), ({"lse": True, "key_bias": True}, "sdpa")],
)
@pytest.mark.parametrize(("seconds", "wins"), [(1, True), (1.99, False), (3, False)])
def test_auto_takes_it_only_where_it_measures_faster(chip, change, usual, seconds, wins):
    chip.seconds["amx"], problem = seconds, WAN._replace(**change)
    assert (expected_kernel(problem).name, expected_kernel(problem).seconds) == ("auto", {})
    choice = select_kernel(problem)
    assert (choice.name, list(choice.seconds)) == ("amx" if wins else usual, [usual, "amx"])
    assert bool(chip.tables) == problem.table
    forget_choices()
    chip.seconds["amx"] = 4 - seconds
    assert expected_kernel(problem).name == select_kernel(problem).name == choice.name


@pytest.mark.parametrize(
    "change", [{"dtype": "float32"}, {"queries": 300, "keys": 300}, {"table": True, "blocks": (64, 4)}]
)
def test_what_is_not_timed_never_gets_it(chip, change):
    choice = select_kernel(WAN._replace(**change))
    assert choice.seconds is None
    assert "amx" not in (choice.name, choice.variant)


def test_it_does_not_win_because_its_rival_gave_no_time(chip):
    chip.seconds["torch"] = None
    assert select_kernel(WAN).name == "sdpa"
    assert winograd.core_for(torch.bfloat16) is None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"supported": ["avx512"]}, "the system refuses this process AMX"),
        ({"supported": ["avx512"], "built": ["avx512"]}, "this build of anyreel lacks AMX"),
        ({"error": 0.1}, "amx code failed a self-check"),
    ],
)
def test_refused_missing_or_wrong_it_is_not_used_and_naming_it_says_why(chip, monkeypatch, caplog, change, reason):
    vars(chip).update(change)
    warn_once.cache_clear()
    assert [select_kernel(WAN._replace(table=table)).name for table in (False, True)] == ["sdpa", "cpp"]
    assert winograd.core_for(torch.bfloat16) is None
    for fault in ("amx convolution failed a self-check", "amx code failed a self-check"):
        assert (fault in caplog.text) == any(fault in each for each in FAULTS) == bool(chip.error)
    with pytest.raises(UnsupportedError, match=reason):
        select_kernel(WAN, "amx")
    monkeypatch.setenv("ANYREEL_CPU_ISA", "amx")
    with pytest.raises(SettingsError, match=reason):
        cpp.choose_isa(chip)


@pytest.mark.parametrize(("isa", "name", "convolution"), [("avx512", "sdpa", "torch"), ("amx", "cpp", "amx")])
def test_a_forced_instruction_set_is_not_timed(chip, monkeypatch, isa, name, convolution):
    chip.seconds["amx"] = 3 if isa == "amx" else 1
    monkeypatch.setenv("ANYREEL_CPU_ISA", isa)
    choice = select_kernel(WAN)
    assert (choice.name, choice.seconds) == (name, None)
    assert TensorFormat.on(wan_vaes.CPU, torch.bfloat16).convolution == convolution


@pytest.mark.parametrize(("seconds", "name"), [(1, "amx"), (1.99, "torch")])
def test_a_decoder_takes_it_only_where_it_measures_faster(chip, seconds, name):
    chip.seconds["amx"] = seconds
    fmt, kernel = TensorFormat.on(wan_vaes.CPU, torch.bfloat16), torch.empty(32, 32, 3, 3)
    assert (fmt.convolution, WinogradSum.takes(kernel, fmt)) == (name, name == "amx")
    assert not WinogradUpsampling.takes(kernel, fmt)
    assert winograd.core_for(torch.float32) == Core(chip, "avx512")


@torch.no_grad()
def test_a_decoder_on_it_errs_at_most_twice_as_much_as_stock(chip, start):
    chip.twin, vae = start("sanitized"), wan_vaes.make_vae(base_dim=16).bfloat16()
    z, decoder = wan_vaes.noise(vae, 2, 2, 3), WanDecoder(vae, wan_vaes.CPU)
    ours, stock = decoder.decode(z, DecodePlan(), ProcessGroup(), wan_vaes.ignore), vae.decode(z).sample
    exact = vae.float().decode(z.float()).sample.double()
    assert decoder.kernels["convolution"] == "amx"
    assert relative_error(ours, exact) <= 2 * relative_error(stock, exact)


def test_a_sparse_call_is_timed_on_blocks_like_its_own_and_reported(chip, start, monkeypatch):
    chip.twin = start("sanitized")
    monkeypatch.setattr(amx.AmxKernel, "timed_from", 0)
    case = Case(*inputs(80, 120, 16, torch.bfloat16), None, None, random_table(80, 120, 40, 20))
    with recording() as usage:
        case.check(run_kernel(case.q, case.k, case.v, table=case.table)[0])
    assert [(row["kernel"], row["variant"]) for row in usage.summary()] == [("amx", "amx")]
    assert {table.mean_blocks(80, 120) for table in chip.tables} == {(40, 20)}
    assert self_test("amx", "cpu") < 1e-2


def test_the_benchmark_compares_every_variant(chip, start, monkeypatch, capsys):
    chip.twin = start("sanitized")
    settings = {"ATTENTION": [(1, 70, 70)], "CONVOLUTIONS": [(32, 2, 5)], "_ROUNDS": 1, "load_library": lambda: chip}
    for name, value in settings.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(harness, "SHORTEST_TURN_SECONDS", 0)
    monkeypatch.setattr(machine, "measure_peaks", lambda _: {"amx": 1e12})
    assert benchmark.main() == 0
    printed = capsys.readouterr().out
    assert all(f"× {rival}" in printed for rival in ("sdpa native", "cpp native", "cpp int8", "oneDNN"))
    chip.supported.remove("amx")
    forget_choices()
    assert benchmark.main() == 2
