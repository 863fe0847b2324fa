"""`anyreel doctor`: what a bug report needs, as text or JSON."""

import io
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from anyreel.cli.checkup import Report, collect

_Rows = Iterator[tuple[str, str]]


def run(as_json: bool) -> int:
    """Print the report. The exit code is 1 if it lists a problem; an absent package or accelerator is none."""
    with _silenced():
        report = collect()
    print(json.dumps(report, indent=2) if as_json else render(report))
    return 1 if report["problems"] else 0


def render(report: Report) -> str:
    sections = {
        "System": _system(report),
        "Host": _host(report["host"]) if report["host"] else (),
        "Platforms": _platforms(report),
        **{f"Device {device['device']}": _device(device) for device in report["devices"]},
        "Kernels": map(_kernel, report["kernels"]),
        "Packages": map(_package, report["packages"]),
        "Variables": ((name, repr(value)) for name, value in report["variables"].items()),
        "Cautions": (("-", text) for text in report["cautions"]),
        "Problems": (("-", text) for text in report["problems"]),
    }
    blocks = []
    for title, section in sections.items():
        if rows := list(section):
            width = max(len(label) for label, _ in rows)
            blocks.append("\n".join([title, *(f"  {label:<{width}}  {text}" for label, text in rows)]))
    return "\n\n".join(blocks if report["problems"] else [*blocks, "No problems found."])


@contextmanager
def _silenced() -> Iterator[None]:
    """What packages print or log as they load would break the JSON, and has not been cleared of secrets."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _system(report: Report) -> _Rows:
    yield "anyreel", report["anyreel"] or "from a source tree"
    yield "torch", report["torch"] or "not usable"
    yield "python", report["python"]
    yield "os", report["system"]


def _host(host: Report) -> _Rows:
    quota = f", container quota {host['quota']:g}" if host["quota"] else ""
    limit = f", container limit {_size(host['memory_limit'])}" if host["memory_limit"] else ""
    yield "cpu", f"{host['model']} ({host['architecture']})"
    yield "instructions", f"{' '.join(host['flags'])} (torch uses {host['torch_instruction_set']})"
    yield "threads", f"{host['threads']} (cores {host['cores']}{quota})"
    yield "memory", f"{_size(host['memory_free'])} free of {_size(host['memory_total'])}{limit}"


def _platforms(report: Report) -> _Rows:
    current = report["platform"] or {}
    for found in report["platforms"]:
        if not found["count"]:
            yield found["name"], _refusal(found["reason"], found["fix"] if found["expected"] else None)
        else:
            in_use = ", in use" if found["name"] == current.get("name") else ""
            yield found["name"], f"{found['count']} device{'s' * (found['count'] > 1)}{in_use}"
        if toolkit := found["toolkit"]:
            yield "", f"toolkit in {toolkit['path']}{'' if toolkit['exists'] else ', which does not exist'}"
    if current:
        collectives = current["collectives"]
        yield "collectives", f"{collectives['backend']} ({collectives['library_path'] or collectives['library']})"
        yield "compiler", current["compile_backend"]
        if current["nvlink"]:
            yield "nvlink", " ".join(f"{first}-{second}" for first, second in current["nvlink"])


def _device(device: Report) -> _Rows:
    for key in ("name", "uuid", "generation", "architecture", "capability", "runtime_version", "driver_version"):
        if device[key]:
            yield key.removesuffix("_version"), device[key]
    memory, supports = device["memory"], device["supports"]
    pool = ", the host's own" if device["unified_memory"] else ""
    yield "memory", f"{_size(memory['free'])} free of {_size(memory['total'])}{pool}"
    yield "dtype", f"{device['dtype']}: {device['dtype_reason']}"
    yield "has", " ".join(name for name, value in supports.items() if value is True)
    yield "lacks", " ".join(name for name, value in supports.items() if value is False) or "nothing"
    yield "quantizations", " ".join(supports["quantizations"])


def _kernel(kernel: Report) -> tuple[str, str]:
    label = f"{kernel['name']} on {kernel['device']}"
    if not kernel["usable"]:
        return label, _refusal(kernel["reason"], kernel["fix"])
    test = kernel["self_test"]
    variant = f" ({kernel['variant']})" if kernel["variant"] else ""
    error = "" if test["error"] is None else f": error {test['error']:.1e}, limit {kernel['tolerance']:.1e}"
    return label, f"usable{variant}, self-test {'passed' if test['passed'] else 'FAILED'}{error}"


def _package(package: Report) -> tuple[str, str]:
    refusal = None if package["usable"] else _refusal(package["reason"], package["fix"])
    optional = "optional" if package["extra"] else None
    return package["name"], ", ".join(part for part in (package["version"], optional, refusal) if part)


def _refusal(reason: str, fix: str | None) -> str:
    return f"not usable: {reason.rstrip('.')}." + (f" Fix: {fix}" if fix else "")


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
