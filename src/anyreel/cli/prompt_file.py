"""Reads a prompt file and names each prompt's output."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from anyreel.errors import SettingsError
from anyreel.text_files import read_text


@dataclass(frozen=True)
class Prompt:
    text: str
    line: int
    repeat: int  # how many earlier lines hold the same text

    def output(self, pattern: str) -> Path:
        """Named by the text and not by the line, so that editing the file does not rename finished work."""
        words = "-".join(re.findall(r"[^\W_]+", self.text.lower()))[:32].strip("-")
        digest = hashlib.sha256(self.text.encode()).hexdigest()[:8]
        label = "-".join(filter(None, (words, digest, str(self.repeat + 1) if self.repeat else "")))
        path = Path(pattern)
        return path.parent / f"{path.stem}_{label}{path.suffix}"


def read_prompts(path: str) -> list[Prompt]:
    prompts, seen = [], Counter[str]()
    for line, text in enumerate(map(str.strip, read_text(path, "prompt file").split("\n")), 1):
        if text:
            prompts.append(Prompt(text, line, seen[text]))
            seen[text] += 1
    if not prompts:
        raise SettingsError(f"The prompt file {path} is empty. Write one prompt on each line.")
    return prompts
