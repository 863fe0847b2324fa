"""Whether each package that anyreel declares is installed, in range and importable."""

from importlib import import_module, metadata
from types import ModuleType
from typing import Any

from packaging.requirements import Requirement

from anyreel.errors import UnsupportedError

_MODULES = {"nvidia-ml-py": "pynvml", "pillow": "PIL"}
_DEVELOPERS_EXTRAS = {"bench", "dev"}


def package_statuses() -> list[dict[str, Any]]:
    return [_status(requirement, extra) for requirement, extra in _requirements()]


def import_torch() -> ModuleType:
    try:
        return import_module("torch")
    except Exception as error:
        # torch imports the vendors' plug-ins itself, so one without its runtime takes torch down with it.
        from_plugin = "TORCH_DEVICE_BACKEND_AUTOLOAD" in str(error)
        fix = "Install that plug-in's runtime, or uninstall the plug-in." if from_plugin else "Reinstall torch."
        raise UnsupportedError(f"torch cannot be imported. {explain(error)}. {fix}") from error


def explain(error: BaseException) -> str:
    """An error and those that it was raised from, on one line. A failed import's real cause is often the last."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return f"{text} <- {explain(error.__cause__)}" if error.__cause__ else text


def _requirements() -> list[tuple[Requirement, str | None]]:
    """What applies on this system, each with the extra that brings it."""
    try:
        own = metadata.distribution("anyreel")
    except metadata.PackageNotFoundError:  # Run from a source tree, which has no declarations to read.
        return [(Requirement(name), None) for name in ("torch", "diffusers", "transformers")]
    extras = [extra for extra in own.metadata.get_all("Provides-Extra", []) if extra not in _DEVELOPERS_EXTRAS]
    found: dict[str, tuple[Requirement, str | None]] = {}
    for extra in ("", *extras):
        for requirement in map(Requirement, own.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                found.setdefault(requirement.name, (requirement, extra or None))
    return list(found.values())


def _status(requirement: Requirement, extra: str | None) -> dict[str, Any]:
    name = requirement.name
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        version = None
    target = f"anyreel[{extra}]" if extra else f"{name}{requirement.specifier}"
    reason, fix = None, f"pip install '{target}'"
    if version is None:
        reason = "not installed"
    elif not requirement.specifier.contains(version, prereleases=True):
        reason = f"anyreel needs {requirement.specifier}"
    else:
        try:
            import_module(_MODULES.get(name.lower(), name.lower().replace("-", "_")))
        except (Exception, SystemExit) as error:
            reason, fix = f"fails to import: {explain(error)}", f"Repair what that names, or reinstall {name}."
    status = {"name": name, "version": version, "extra": extra}
    return status | {"usable": reason is None, "reason": reason, "fix": fix if reason else None}
