"""Every environment variable that anyreel reads. Each is read when asked for, never at import."""

import os

PREFIX = "ANYREEL_"


def raw(name: str) -> str | None:
    """The variable's exact value, for those where an empty string differs from unset."""
    return os.environ.get(name)


def read(name: str) -> str | None:
    """The variable's value, or None where it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def anyreel_variables() -> dict[str, str]:
    """The `ANYREEL_*` variables in force."""
    return {name: value for name in sorted(os.environ) if name.startswith(PREFIX) and (value := read(name))}
