"""Keeps the server's paths out of what clients see: messages, warnings and the settings stored in files."""

import re
from collections.abc import Mapping
from pathlib import Path

_ROOTED = re.compile(r"""(?<![\w./:<>-])(?:[A-Za-z]:[\\/]|\\\\|~?/(?!v1/))[^\s'",;:()]*[^\s'",;:().]""")


def is_local(source: str) -> bool:
    """Whether this names something on disk. A hub id is no secret."""
    try:
        return Path(source).expanduser().exists()
    except (OSError, RuntimeError, ValueError):
        return False


class Censor:
    def __init__(self, stand_ins: Mapping[str, str]) -> None:
        """`stand_ins` holds the paths that the operator gave, each with what to say in its place."""
        spellings: dict[str, str] = {}
        for source, stand_in in stand_ins.items():
            if source and is_local(source):
                path = Path(source).expanduser()
                spellings |= dict.fromkeys((source, str(path), str(path.absolute()), str(path.resolve())), stand_in)
        # A bare name gives nothing away, and may be a common word.
        nested = [(spelling, name) for spelling, name in spellings.items() if len(Path(spelling).parts) > 1]
        self._longest_first = sorted(nested, key=lambda pair: -len(pair[0]))

    def __call__(self, text: str) -> str:
        for path, stand_in in self._longest_first:
            text = text.replace(path, stand_in)
        return _ROOTED.sub("<path>", text)
