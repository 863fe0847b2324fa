"""Loading the compiled kernels, choosing an instruction set, and living with threads, forks and signals."""

import _thread
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from anyreel import kernels
from anyreel.errors import SettingsError, UnsupportedError
from anyreel.kernels import AttentionProblem, cpp, cpp_abi, run_kernel, select_kernel
from anyreel.kernels.cpp import (
    CppKernel,
    CppUnavailableError,
    Library,
    choose_isa,
    load_library,
    openmp_entry,
    self_check,
)
from anyreel.kernels.dispatch import forget_choices
from anyreel.kernels.protocol import AttentionInputs
from tests.kernels.reference import Case
from tests.native import drivers

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process interfaces")
WAN = AttentionProblem("cpu", "float32", 1, 12, 32_760, 32_760, 128)
X86 = ["avx512_bf16", "avx512", "avx2"]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.delenv("ANYREEL_CPU_ISA", raising=False)
    threads = torch.get_num_threads()
    forget_choices()
    yield
    torch.set_num_threads(threads)
    load_library.cache_clear()
    forget_choices()


class SimulatedCpu:
    """The real arithmetic under the names of other instruction sets, with errors in the sets or precisions `broken`."""

    built = X86

    def __init__(self, supported, amx=False, broken=(), int8=None):
        self.supported, self.cpu_has_amx, self.broken, self.int8 = supported, amx, broken, int8

    def int8_name(self, isa):
        return self.int8

    def attention(self, isa, inputs):
        out, lse = load_library().attention(load_library().supported[-1], inputs)
        if inputs.precision in self.broken:
            out = out.flip(-1)
        return out * (1.01 if isa in self.broken else 1), lse


def case(seed=0):
    q, k, v = torch.randn(3, 1, 200, 2, 32, generator=torch.Generator().manual_seed(seed))
    return Case(q, k, v, None, None, None)


def run(case):
    return run_kernel(case.q, case.k, case.v, kernel="cpp")[0]


@pytest.mark.parametrize("change", [{}, {"keys": 8}], ids=["itself", "a short prompt"])
def test_auto_takes_large_problems(change):
    choice = select_kernel(WAN._replace(**change))
    assert choice.name == "cpp"
    assert choice.variant in load_library().supported


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"queries": 8}, "queries"), ({"queries": 77, "keys": 77}, "products")],
)
def test_auto_leaves_thin_problems_to_sdpa_unless_they_are_sparse(change, reason):
    choice = select_kernel(WAN._replace(**change))
    assert choice.name == "sdpa"
    assert f"{reason} do not repay" in choice.passed_over["cpp"]
    assert select_kernel(WAN._replace(**change, table=True)).name == "cpp"


@pytest.mark.parametrize(
    ("supported", "amx", "change", "expected"),
    [
        (X86, False, {"dtype": "bfloat16"}, ("cpp", "avx512_bf16")),
        (X86, False, {}, ("cpp", "avx512")),
        (X86[2:], False, {"dtype": "bfloat16"}, ("cpp", "avx2")),
        (X86, True, {"dtype": "bfloat16"}, ("sdpa", "")),
        (X86, True, {"dtype": "bfloat16", "table": True}, ("cpp", "avx512")),
        (X86, True, {}, ("cpp", "avx512")),
        ([], False, {}, ("sdpa", "")),
    ],
)
def test_choice_on_simulated_cpus(monkeypatch, supported, amx, change, expected):
    cpu = SimulatedCpu(supported, amx)
    monkeypatch.setattr(cpp, "load_library", lambda: cpu)
    choice = select_kernel(WAN._replace(**change))
    assert (choice.name, choice.variant) == expected


@pytest.mark.parametrize(
    ("cpu", "reason"),
    [
        (SimulatedCpu(X86), "int8 needs dot-product instructions"),
        (SimulatedCpu(X86, broken=["int8"], int8="avx512_vnni"), "int8 code failed a self-check"),
    ],
)
@pytest.mark.parametrize("kernel", ["auto", "cpp"])
def test_int8_that_is_missing_or_wrong_is_refused_and_native_still_runs(monkeypatch, cpu, reason, kernel):
    monkeypatch.setattr(cpp, "load_library", lambda: cpu)
    with pytest.raises(UnsupportedError, match=f"{reason}.*Precision 'native' would work, on: cpp"):
        select_kernel(WAN._replace(precision="int8"), kernel)
    assert select_kernel(WAN, kernel).name == "cpp"


def test_the_variable_forces_an_instruction_set(monkeypatch):
    monkeypatch.setenv("ANYREEL_CPU_ISA", "AVX2")
    assert choose_isa(SimulatedCpu(X86)) == "avx2"


@pytest.mark.parametrize(
    ("name", "message"),
    [("avx512", "this CPU lacks. Choose from: auto, avx2"), ("neon", "this build"), ("avx-2", "Did you mean 'avx2'")],
)
def test_forcing_what_cannot_run_stops_auto_too(monkeypatch, name, message):
    monkeypatch.setattr(cpp, "load_library", lambda: SimulatedCpu(["avx2"]))
    monkeypatch.setenv("ANYREEL_CPU_ISA", name)
    with pytest.raises(SettingsError, match=f"ANYREEL_CPU_ISA.*{message}"):
        select_kernel(WAN)


def test_an_instruction_set_that_fails_its_self_check_is_not_used(monkeypatch, caplog):
    cpu = SimulatedCpu(X86, broken=["avx512_bf16"])
    assert choose_isa(cpu) == "avx512"
    assert "avx512_bf16 code failed a self-check" in caplog.text
    with pytest.raises(CppUnavailableError, match="failed a self-check"):
        choose_isa(SimulatedCpu(X86, broken=X86))
    monkeypatch.setenv("ANYREEL_CPU_ISA", "avx512_bf16")
    with pytest.raises(SettingsError, match="failed a self-check"):
        choose_isa(cpu)


@pytest.mark.parametrize(
    ("file", "reason"),
    [(None, "never compiled"), ("build-failed.log", "build-failed.log shows"), (cpp._FILE_NAME, "not load")],
)
def test_without_a_library_auto_says_why_and_a_named_kernel_is_refused(monkeypatch, tmp_path, file, reason):
    (tmp_path / "lib").mkdir()
    if file:
        (tmp_path / "lib" / file).write_text("not a library")
    monkeypatch.setattr(cpp, "kernels", SimpleNamespace(__path__=[tmp_path]))
    load_library.cache_clear()
    assert reason in select_kernel(WAN).passed_over["cpp"]
    assert select_kernel(WAN._replace(table=True)).name == "portable"
    with pytest.raises(UnsupportedError, match="reinstall anyreel"):
        select_kernel(WAN, "cpp")


def installed_file():
    return Path(load_library()._c._name)


def test_a_library_of_another_version_is_refused(monkeypatch):
    path = installed_file()
    monkeypatch.setattr(cpp_abi, "VERSION", cpp_abi.VERSION + 1)
    with pytest.raises(CppUnavailableError, match="interface version"):
        Library(path)


@linux_only
@pytest.mark.parametrize("fault", ["no compiler", "compile error"])
def test_the_package_installs_when_the_kernels_do_not_build(tmp_path, fault):
    drivers.require("cmake", "ninja", "g++")
    broken = {"no compiler": {"CXX": "no-such-compiler"}, "compile error": {"CXXFLAGS": "-Danyreel=+"}}[fault]
    configure = "cmake", "-S", drivers.ROOT, "-B", tmp_path / "build", "-G", "Ninja"
    drivers.run(*configure, env=os.environ | broken)
    drivers.run("cmake", "--install", tmp_path / "build", "--prefix", tmp_path)
    (log,) = (tmp_path / "anyreel/kernels/lib").iterdir()
    assert log.name == "build-failed.log"
    assert {"no compiler": "no-such-compiler", "compile error": "error: expected"}[fault] in log.read_text()


@pytest.mark.skipif(not drivers.ON_X86_LINUX, reason="emulates x86-64 Linux")
def test_the_installed_library_on_older_cpus(tmp_path):
    """An instruction that leaked out of its file would stop these emulated CPUs."""
    drivers.require("g++", "qemu-x86_64")
    program = tmp_path / "driver"
    drivers.run("g++", f"-I{drivers.ROOT / 'csrc'}", drivers.HERE / "driver.cpp", installed_file(), "-o", program)
    for cpu in ("Nehalem", "SandyBridge", "Haswell,-xsave"):
        with drivers.Driver("qemu-x86_64", "-cpu", cpu, program) as driver:
            assert not driver.supported
    with drivers.Driver("qemu-x86_64", "-cpu", "Haswell", program) as driver:
        assert list(driver.supported) == ["avx2"]
        q, k, v = torch.randn(3, 1, 20, 1, 8, generator=torch.Generator().manual_seed(0))
        Case(q, k, v, 0.3, None, None).check(*driver.attention("avx2", AttentionInputs(q, k, v, scale=0.3)))
        assert driver.int8_name("avx2") == "avx2"
        assert self_check(driver, "avx2", "int8") is None


def test_the_library_refuses_a_head_size_that_it_has_no_room_for():
    q = torch.zeros(1, 1, 1, cpp_abi.MAX_HEAD_DIM + 1)
    with pytest.raises(UnsupportedError, match="size 257"):
        load_library().attention(CppKernel().isa(), AttentionInputs(q, q, q, scale=1))


def test_lazily_negated_views():
    q, k, v = torch.randn(3, 1, 9, 1, 8, dtype=torch.complex64, generator=torch.Generator().manual_seed(0)).conj().imag
    assert v.is_neg()
    problem = Case(q, k, v, None, None, None)
    problem.check(run(problem))


def test_denormals_work_again_afterwards():
    run(case())
    assert float(torch.tensor(1e-30) * 1e-10) > 0


def test_two_python_threads_at_once():
    torch.set_num_threads(2)
    problems = [case(seed) for seed in range(8)]
    with ThreadPoolExecutor(2) as pool:
        for problem, out in zip(problems, list(pool.map(run, problems)), strict=True):
            problem.check(out)


@linux_only
def test_runs_on_torchs_own_workers():
    if not torch.backends.openmp.is_available():
        pytest.skip("this torch has no OpenMP")
    assert openmp_entry() is not None


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("imported_after_fork", [False, True])
def test_after_a_fork(imported_after_fork):
    torch.set_num_threads(2)
    problem = case()
    expected = run(problem).numpy()  # starts OpenMP's workers, which the child will lack
    if (pid := os.fork()) == 0:
        try:
            if imported_after_fork:
                kernels.cpp._IMPORTED_BY = os.getpid()
            os._exit(0 if (run(problem).numpy() == expected).all() else 1)
        finally:
            os._exit(2)
    child = psutil.Process(pid)
    try:
        assert child.wait(60) == 0
    except psutil.TimeoutExpired:
        child.kill()
        raise


def test_ctrl_c_stops_a_call_before_its_end(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    library, statuses = load_library(), []
    q = torch.zeros(1, 1, 1, 8).expand(1, 200_000, 1, 8)
    isa, advance = CppKernel().isa(), library._c.anyreel_attention_run

    def watched(*arguments):
        statuses.append(advance(*arguments))
        if len(statuses) == 1:
            threading.Timer(0.05, _thread.interrupt_main).start()
        return statuses[-1]

    monkeypatch.setattr(library._c, "anyreel_attention_run", watched)
    with pytest.raises(KeyboardInterrupt):
        library.attention(isa, AttentionInputs(q, q, q, scale=1))
    assert set(statuses) == {cpp_abi.PAUSED}


@linux_only
def test_running_out_of_memory_is_an_error_and_the_next_call_works():
    import resource

    q, k = torch.zeros(1, 1, 1, 256), torch.zeros(1, 1, 1, 256).expand(1, 4_000_000, 1, 256)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, limits[1]))
    try:
        with pytest.raises(MemoryError, match="4,000,000 keys"):
            run_kernel(q, k, k, kernel="cpp")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    case().check(run(case()))


@pytest.mark.parametrize("dtype", cpp_abi.DTYPES)
def test_the_peak_loop_counts_its_operations(dtype):
    lanes_times_sums = {"avx512_bf16": 16 * 24, "avx512": 16 * 24, "avx2": 8 * 12, "neon": 4 * 20}
    lanes_times_sums["amx"] = 4 * 16 * 16 * 32 if dtype == "bfloat16" else 16 * 24
    for isa in load_library().supported:
        products = 2 if (isa, dtype) == ("avx512_bf16", "bfloat16") else 1
        assert load_library().peak_loop(isa, dtype, 10) == 10 * 2 * products * lanes_times_sums[isa]
