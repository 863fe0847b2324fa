"""The stand-ins offer nothing that the installed torch and pynvml lack."""

import ast
import inspect
from pathlib import Path

import pynvml
import pytest
import torch

from tests.platforms import vendors

STAND_INS = {vendors.Cuda: torch.cuda, vendors.Xpu: torch.xpu, vendors.Mps: torch.mps, vendors.Nvml: pynvml}
MEMBERS = [(fake, name) for fake in STAND_INS for name in dir(fake) if not name.startswith("_")]


def parameters(function):
    """Each named parameter, and whether it is required."""
    return [
        (parameter.name, parameter.default is parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls") and parameter.kind is not parameter.VAR_KEYWORD
    ]


@pytest.mark.parametrize(("stand_in", "name"), MEMBERS, ids=[f"{fake.__name__}.{name}" for fake, name in MEMBERS])
def test_each_member_matches_the_real_one(stand_in, name):
    fake, real = getattr(stand_in, name), getattr(STAND_INS[stand_in], name)
    if callable(fake):
        assert parameters(fake) == parameters(real.__new__ if name == "Stream" else real)
    else:
        assert fake == real


def test_the_patched_functions_of_torch_exist_with_these_parameters():
    for call in ("current_stream", "max_memory_allocated", "reset_peak_memory_stats"):
        assert [required for _, required in parameters(getattr(torch.accelerator, call))] == [False]
    assert parameters(torch.backends.mps.is_macos_or_newer) == [("major", True), ("minor", True)]
    assert parameters(torch.backends.mps.get_name) == parameters(torch.backends.mps.is_built) == []


@pytest.mark.parametrize("stand_in", [vendors.Cuda, vendors.Xpu])
def test_device_properties_are_those_of_torchs_type_stubs(stand_in):
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text(encoding="utf-8")
    source = stubs[stubs.index(f"class _{stand_in.__name__}DeviceProperties:") :].partition("\n\n")[0]
    declared = {line.target.id for line in ast.parse(source).body[0].body}
    module = stand_in(vendors.Runtime(lambda: [vendors.Card("card")]))
    assert set(vars(module.get_device_properties(0))) <= declared
