"""The settings of a run, stored as versioned JSON in a file's comment."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import av

from anyreel.media.files import StrPath
from anyreel.media.formats import FORMATS

VERSION = 1


def encode_metadata(settings: Mapping[str, Any], output: int | None) -> str:
    """`output` says which of the run's outputs the file holds; a grid holds all and has None."""
    record = {"anyreel": VERSION, "output": output, "settings": dict(settings)}
    text = json.dumps(record, ensure_ascii=False, default=str)
    # Undecodable bytes in arguments arrive as lone surrogates, which only a JSON escape can carry.
    return text.encode(errors="backslashreplace").decode()


def read_metadata(path: StrPath) -> dict[str, Any] | None:
    """The settings stored in a file, or None where it is missing, unreadable or not written by anyreel."""
    file = Path(os.fspath(path))
    if (format_ := FORMATS.get(file.suffix.lower())) is None:
        return None
    try:
        file = file.expanduser()
        if not file.is_file():
            return None
        record = json.loads(format_.read_comment(file))
    except (OSError, ValueError, RuntimeError, SyntaxError, av.FFmpegError):  # Pillow raises SyntaxError on damage.
        return None
    if not isinstance(record, dict) or record.get("anyreel") != VERSION:
        return None
    settings = record.get("settings")
    return settings if isinstance(settings, dict) else None
