"""Keeps secrets out of text that is meant to be pasted in public."""

import re
from typing import Any

from anyreel import env

_HIDDEN = "***"
_SECRET_WORDS = r"token|secret|passw|key|credential|auth|signature"
_HUB_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_SHORTEST_SECRET = 6  # Replacing a value such as "1" everywhere would garble the report.

# In each pattern the first group stays and the rest of the match goes.
_PATTERNS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)\S+(?=@)",  # A URL's user and password.
        r"((?<![^\s=,'\"])[\w.-]+:)(?!//)[^\s@]+(?=@)",  # The same without a scheme.
        r"(://[^\s?#]*[?#])[^\s'\"]+",  # A URL's query, where signed links carry their proof.
        r"(://[^\s/]+/)[^\s'\"]*[\w-]{24}[^\s'\"]*",  # A URL's path, if part of it is long enough to be a token.
        r"(\b(?:bearer|basic)\s+)[\w.~+/=-]{8,}",
        rf"((?:{_SECRET_WORDS})(?:s|d|ord|orization)?['\"]?\s*[=:]\s*)(?:\"[^\"]*\"|'[^']*'|[^\s,;'\"}}]+)",
        r"()(?<![a-z0-9])(?:hf_[a-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|github_pat_\w{20,})",
    )
)


def redact_variable(name: str, value: str) -> str:
    """Stricter than `redact`: a user's URL may hold a secret in its path too, so only the host is left."""
    if re.search(_SECRET_WORDS, name, re.IGNORECASE):
        return _HIDDEN
    return re.sub(r"(://[^\s/]+/)[^\s'\"]+", rf"\1{_HIDDEN}", redact(value))


def redact(data: Any) -> Any:
    """A copy of JSON-like data with every string cleaned."""
    if isinstance(data, dict):
        return {key: redact(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [redact(value) for value in data]
    if not isinstance(data, str):
        return data
    for secret in _known_secrets():
        data = data.replace(secret, _HIDDEN)
    for pattern in _PATTERNS:
        data = pattern.sub(rf"\1{_HIDDEN}", data)
    return data


def _known_secrets() -> list[str]:
    names = [*_HUB_VARIABLES, *(name for name in env.anyreel_variables() if re.search(_SECRET_WORDS, name.lower()))]
    values = (value for value in map(env.read, names) if value and len(value) >= _SHORTEST_SECRET)
    return sorted(values, key=len, reverse=True)
