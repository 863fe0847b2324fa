"""The folder in which a tuning keeps its measurements, so that a later one need not repeat them."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from anyreel.errors import OutputError
from anyreel.media.files import Drafts, explained, sync

logger = logging.getLogger(__name__)

_VERSION = 1


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


class Journal:
    """One file for each entry, written whole or not at all. Keys are JSON-able. A damaged entry counts as absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, key: Any, suffix: str) -> Path:
        return self.folder / f"{digest(key)}{suffix}"

    def get(self, key: Any) -> Any:
        return self._read(self.path(key, ".json"), lambda path: json.loads(path.read_bytes()))

    def put(self, key: Any, value: Any) -> Any:
        """Returns the value as `get` will, so that a resumed tuning sees the same as an unbroken one."""
        text = json.dumps(value)
        with self._writing(self.path(key, ".json")) as draft:
            draft.write_text(text, encoding="utf-8")
        return json.loads(text)

    def get_frames(self, key: Any) -> np.ndarray | None:
        frames: np.ndarray | None = self._read(self.path(key, ".npy"), lambda path: np.load(path, mmap_mode="r"))
        return frames

    def put_frames(self, key: Any, frames: np.ndarray) -> None:
        with self._writing(self.path(key, ".npy")) as draft, draft.open("wb") as file:
            np.save(file, frames)

    def _read(self, path: Path, read: Callable[[Path], Any]) -> Any:
        try:
            return read(path)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, EOFError):
            logger.warning("%s is damaged, so it will be measured again.", path)
            with explained(path):
                path.unlink()
            return None

    @contextmanager
    def _writing(self, path: Path) -> Iterator[Path]:
        with explained(path), Drafts() as drafts:
            draft = drafts.beside(path)
            yield draft
            sync(draft)
            draft.replace(path)


@contextmanager
def open_journal(root: Path, identity: Any) -> Iterator[Journal]:
    """The journal of everything that `identity` describes, for this process alone."""
    folder = root / digest([_VERSION, identity])
    lock = FileLock(folder / "lock", timeout=0)
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise OutputError(
                f"Another tuning is at work in {folder}. Wait for it: two at once would spoil each other's times."
            ) from None
    try:
        yield Journal(folder)
    finally:
        lock.release()
