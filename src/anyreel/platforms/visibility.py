"""The syntax of `CUDA_VISIBLE_DEVICES`, which most vendors have copied. Entries stay strings."""

import re
from itertools import takewhile


def leading_ordinals(value: str) -> list[str]:
    """The ordinals before the first negative or malformed entry. A duplicate hides every device."""
    matches = (re.match(r"\s*\+?([0-9]+)", entry) for entry in value.split(","))
    return _unless_repeated([str(int(match[1])) for match in takewhile(bool, matches) if match])


def ordinals_or_uuids(value: str) -> list[str]:
    """The first entry decides whether all are ordinals, GPU UUIDs or MIG UUIDs."""
    if value.startswith(("GPU-", "MIG-")):
        return _unless_repeated(list(takewhile(lambda entry: entry[:4] == value[:4], value.split(","))))
    return leading_ordinals(value)


def _unless_repeated(entries: list[str]) -> list[str]:
    return entries if len(set(entries)) == len(entries) else []
