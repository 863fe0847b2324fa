"""One item of the `lora` setting: PATH_OR_ID[:STRENGTH][:EXPERT]."""

import math
import os
import re
from dataclasses import dataclass

from anyreel.checkpoints.experts import EXPERTS
from anyreel.errors import SettingsError

BOTH = "both"
_FORM = "Write PATH_OR_ID[:STRENGTH][:high|low|both], as in style.safetensors:0.8."
_DRIVE = re.compile(r"(\\\\[?.]\\)?[A-Za-z]")
_REST_OF_PATH = re.compile(r"[/\\]|\.safetensors$")


@dataclass(frozen=True)
class Spec:
    location: str
    strength: float = 1.0
    expert: str | None = None


def parse_spec(text: str) -> Spec:
    """Options come off the end, in either order, until what is left is a path that exists or has none."""
    location, strength, expert = text, None, None
    while not _exists(location):
        head, colon, option = location.rpartition(":")
        if not colon:
            break
        if expert is None and option.lower() in (*EXPERTS, BOTH):
            expert = option.lower()
        elif strength is None and (number := _number(option)) is not None:
            strength = number
        elif _DRIVE.fullmatch(head) or _REST_OF_PATH.search(option):
            break
        else:
            raise SettingsError(f"Invalid lora {text!r}: {option!r} is not its strength or its expert. {_FORM}")
        location = head
    if not location.strip():
        raise SettingsError(f"Invalid lora {text!r}: it names no file. {_FORM}")
    return Spec(location, 1.0 if strength is None else strength, expert)


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (these never raise)


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
