"""What the user is told about a prompt."""

import re
import textwrap
from collections.abc import Mapping, Sequence


def cut_short(prompt: str, tokens: int, limit: int) -> str:
    return (
        f"The prompt {textwrap.shorten(prompt, 40, placeholder='...')!r} is {tokens} tokens long and was cut short "
        f"at {limit}, all that its text encoder reads. Shorten it, or put what matters first."
    )


def outside_vocabulary(prompt: str, vocabulary: Mapping[str, Sequence[str]]) -> str | None:
    """For a model that knows only a few words: a message if the prompt uses others."""
    known = {word for words in vocabulary.values() for word in words}
    unknown = [word for word in dict.fromkeys(re.findall(r"\w+", prompt.lower())) if word not in known]
    if not unknown:
        return None
    listing = "; ".join(f"{group}: {', '.join(words)}" for group, words in vocabulary.items())
    return f"This model does not know {', '.join(map(repr, unknown[:8]))}. Its whole vocabulary is {listing}."
