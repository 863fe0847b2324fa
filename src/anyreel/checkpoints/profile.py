"""anyreel.json: a checkpoint's optional note of its description, default settings and vocabulary."""

from typing import Any

from anyreel.checkpoints.source import Source
from anyreel.errors import CheckpointError, suggest

PROFILE = "anyreel.json"
_VERSION = 1
_FIELDS = {"description": (str, "a string"), "defaults": (dict, "an object"), "vocabulary": (dict, "an object")}


def read_profile(source: Source) -> dict[str, Any] | None:
    """The profile with every field present, or None. The settings in `defaults` are checked where they are used."""
    if PROFILE not in source.files():
        return None
    profile = source.read_config(PROFILE)
    where = f"{PROFILE} in {source.name}"
    version = profile.get("version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f'{where} has no valid version. Add "version": {_VERSION}.')
    if version > _VERSION:
        raise CheckpointError(f"{where} has version {version}, and this anyreel reads {_VERSION}. Upgrade anyreel.")
    if unknown := sorted(profile.keys() - {"version", *_FIELDS}):
        raise CheckpointError(f"{where} has the unknown field {unknown[0]!r}. {suggest(unknown[0], _FIELDS)}")
    for key, (kind, kind_name) in _FIELDS.items():
        if not isinstance(profile.setdefault(key, kind()), kind):
            raise CheckpointError(f"{where} is not valid: make {key!r} {kind_name}.")
    for group, words in profile["vocabulary"].items():
        if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
            raise CheckpointError(f"{where} is not valid: make the vocabulary group {group!r} a list of strings.")
    return profile
