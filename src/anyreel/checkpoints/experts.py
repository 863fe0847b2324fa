"""Tell from a file's name which of a model's two experts it was made for."""

import posixpath
import re

#: In the order in which they run.
EXPERTS = ("high", "low")


def expert_named(path: str) -> str | None:
    """A word in passing, as in `low_poly`, does not count: it must be capitals, the last, or followed by "noise"."""
    stem = posixpath.splitext(path)[0]
    found = {
        word
        for word in EXPERTS
        if re.search(rf"(?<![a-z]){word}$", stem, re.IGNORECASE)
        or re.search(rf"((?<![A-Za-z])(?i:{word})|{word.title()})[\W_]?(?i:noise)", stem)
        or re.search(rf"(?<![A-Za-z]){word.upper()}(?![A-Za-z])", stem)
    }
    return found.pop() if len(found) == 1 else None


def expert_mentioned(path: str) -> str | None:
    """The one of the two words that the file's own name has at all, even in passing."""
    words = re.findall(r"[A-Z]?[a-z]+", posixpath.basename(path))
    found = set(EXPERTS) & {word.lower() for word in words}
    return found.pop() if len(found) == 1 else None
