"""Collects what `anyreel doctor` reports. A part that fails is itself a finding, and the rest is still collected."""

import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from typing import TYPE_CHECKING, Any

from anyreel import env
from anyreel.cli.packages import explain, import_torch, package_statuses
from anyreel.cli.redaction import redact, redact_variable
from anyreel.errors import AnyreelError, SettingsError

if TYPE_CHECKING:
    from anyreel.platforms import Device, Platform

Report = dict[str, Any]

_FORMAT_VERSION = 1
_TUNING_VARIABLES = (
    "CUDA_DEVICE_ORDER",
    "HSA_OVERRIDE_GFX_VERSION",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "PYTORCH_MPS_HIGH_WATERMARK_RATIO",
    "TORCH_DEVICE_BACKEND_AUTOLOAD",
    "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL",
)


def collect() -> Report:
    """The report, fit for JSON and free of secrets. Its `problems` are what would stop or spoil a run."""
    report: Report = {
        "version": _FORMAT_VERSION,
        "anyreel": _own_version(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": None,
        "host": None,
        "platform": None,
        "platforms": [],
        "devices": [],
        "kernels": [],
        "packages": [],
        "variables": env.anyreel_variables(),
        "cautions": [],
        "problems": [],
    }
    with _noting(report, "torch"):
        report["torch"] = str(import_torch().__version__)
    if report["torch"]:
        with _noting(report, "the host"):
            report["host"] = _host()
        with _noting(report, "the platform"):
            _add_platforms(report)
        with _noting(report, "the packages"):
            _add_packages(report)
        with _noting(report, "the settings"):
            _check_settings()
    report["problems"] = list(dict.fromkeys(report["problems"]))
    report["variables"] = {name: redact_variable(name, value) for name, value in report["variables"].items()}
    return dict(redact(report))


@contextmanager
def _noting(report: Report, subject: str) -> Iterator[None]:
    try:
        yield
    except AnyreelError as error:
        report["problems"].append(str(error))
    except Exception as error:
        report["problems"].append(f"Examining {subject} failed. {explain(error)}")


def _own_version() -> str | None:
    try:
        return metadata.version("anyreel")
    except metadata.PackageNotFoundError:
        return None


def _host() -> Report:
    import torch

    from anyreel.platforms import cgroups, cpu_info, host

    cpu, memory, bound = cpu_info(), host.memory(), cgroups.memory_bound()
    return asdict(cpu) | {
        "flags": sorted(cpu.flags),
        "threads": min(cpu.threads, torch.get_num_threads()),
        "torch_instruction_set": torch.backends.cpu.get_cpu_capability(),
        "memory_total": memory.total,
        "memory_free": memory.free,
        "memory_limit": bound.limit if bound else None,
    }


def _add_platforms(report: Report) -> None:
    from anyreel import platforms

    names = list(_TUNING_VARIABLES)
    for candidate in platforms.all_platforms():
        toolkit = candidate.toolkit()
        folder = {"path": str(toolkit), "exists": toolkit.is_dir()} if toolkit else None
        report["platforms"].append({"name": candidate.name, **asdict(candidate.detect()), "toolkit": folder})
        names += candidate.visibility_variables
    report["variables"] |= {name: value for name in names if (value := env.raw(name)) is not None}

    current = platforms.current()
    if reason := platforms.fallback_reason():
        report["cautions"].append(f"Runs use the CPU. {reason}")
    report["cautions"] += current.cautions()
    models: dict[str, Device] = {}
    for device in current.devices():
        with _noting(report, str(device)):
            report["devices"].append(device.describe())
            if obstacle := current.obstacle(device.properties):
                # A display adapter beside the card in use stops no run.
                report["cautions" if device.index else "problems"].append(f"{device}: {obstacle}")
            else:
                models.setdefault(device.name, device)
    for device in models.values():
        # As in a run. Some containers turn TF32 on, which no float32 self-test would pass.
        with _noting(report, f"the kernels of {device}"), platforms.tf32(False):
            _add_kernels(report, device)
    report["platform"] = _platform(current)


def _add_packages(report: Report) -> None:
    report["packages"] = package_statuses()
    for package in report["packages"]:
        if not (package["usable"] or package["extra"]):
            # The hardware layer may have been installed alone, on purpose.
            findings = report["problems" if package["version"] else "cautions"]
            findings.append(f"Generating needs {package['name']} ({package['reason']}). Fix: {package['fix']}")


def _check_settings() -> None:
    from anyreel.config import from_environment
    from anyreel.platforms import resolve_device
    from anyreel.settings import EngineSettings, Request

    try:
        given = from_environment()
        given.parse(Request)
        resolve_device(given.parse(EngineSettings).device)
    except SettingsError as error:  # It quotes the variable's value.
        raise SettingsError(redact_variable("", str(error))) from None


def _platform(current: "Platform") -> Report:
    return {
        "name": current.name,
        "collectives": asdict(current.collectives()),
        "compile_backend": current.compile_backend,
        "nvlink": current.links(),
    }


def _add_kernels(report: Report, device: "Device") -> None:
    from anyreel import kernels

    for status in kernels.kernel_statuses(device.torch_device):
        entry = {"device": str(device), **asdict(status), "self_test": None}
        report["kernels"].append(entry)
        if not status.usable:
            continue
        tolerance = status.tolerance
        test: Report = {"passed": False, "error": None}
        entry["self_test"] = test
        with _noting(report, f"the {status.name} kernel on {device}"):
            error = kernels.self_test(status.name, device.torch_device)
            test.update(passed=error <= tolerance, error=error if math.isfinite(error) else None)
            if not test["passed"]:
                report["problems"].append(
                    f"The {status.name} kernel is wrong on {device}: its error is {error:.1e}, above {tolerance:.1e}. "
                    "Choose another with attention_kernel, and report this."
                )
