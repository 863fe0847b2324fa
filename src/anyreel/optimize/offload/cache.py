"""Prepared blocks on disk, shared by every process of one user, within a size limit.

An entry is one file: its blocks' bytes, one after another. Its name is a hash of the format's version and of all that
decides those bytes. It is written under another name and renamed when whole, so a file with that name is complete.
"""

import hashlib
import json
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from anyreel import env
from anyreel.checkpoints import Component
from anyreel.checkpoints.source import Progress
from anyreel.errors import CheckpointError, SettingsError
from anyreel.kernels.linear.build import LinearPlan
from anyreel.messages import gigabytes
from anyreel.optimize.offload.sources import BlockStore
from anyreel.settings import Bytes

VERSION = 2  # Raise it whenever the same inputs would give other bytes, as after a change to a quantizer.
DEFAULT_LIMIT = 64 * 10**9
_LEFT_FREE = 2 * 10**9  # for the video, and for everything else on that disk
_SLICE = 16 << 20
_MUCH_SMALLER = 0.75
_WHOLE, _PARTIAL, _LOCK = ".blocks", ".partial", ".lock"


class NoRoomError(Exception):
    """The entry cannot be stored. The message says why and what to do."""


def cache_folder() -> Path:
    if folder := env.read("ANYREEL_CACHE"):
        return Path(folder).expanduser()
    return Path(env.read("XDG_CACHE_HOME") or "~/.cache", "anyreel").expanduser()


def cache_limit() -> int:
    """The most bytes of prepared weights to keep."""
    text = env.read("ANYREEL_CACHE_LIMIT")
    if text is None:
        return DEFAULT_LIMIT
    try:
        return 0 if text == "0" else TypeAdapter(Bytes).validate_python(text)
    except ValidationError:
        raise SettingsError(f"Invalid ANYREEL_CACHE_LIMIT {text!r}: give a size such as 50GB, or 0.") from None


def is_worth_caching(component: Component, dtype: torch.dtype, linears: LinearPlan, *, rereads: bool) -> bool:
    """Whether prepared blocks are quicker to read than the checkpoint. `rereads` is for reading them at every step."""
    if not cache_limit():
        return False
    if linears.quantize is not None and not linears.quantizes_on_arrival:
        return True
    if component.edits:  # Merging takes less time than writing, and the next request may name other adapters.
        return rereads
    stored = component.stored_bytes / max(component.parameter_count, 1)
    is_quantized = stored < torch.float16.itemsize * _MUCH_SMALLER
    return dtype.itemsize < stored * _MUCH_SMALLER or (rereads and is_quantized)


class CachedBlocks:
    """A `BlockStore` in a file. It keeps the file open, so another process's eviction does not disturb it."""

    def __init__(self, path: Path, sizes: Sequence[int]) -> None:
        self.sizes, self._starts = sizes, list(accumulate(sizes, initial=0))
        self._path, self._file, self._turn = path, path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self._file.close)

    @property
    def is_whole(self) -> bool:
        return os.fstat(self._file.fileno()).st_size == self._starts[-1]

    def read(self, index: int, into: Tensor) -> None:
        # Plain reads, because the pages of a mapped file would count as resident memory.
        between = None if into.is_cpu else torch.empty(min(_SLICE, len(into)), dtype=torch.uint8, device="cpu")
        with self._turn:
            self._file.seek(self._starts[index])
            for part in into.split(_SLICE):
                piece = part if between is None else between[: len(part)]
                if self._file.readinto(piece.numpy().data) != len(piece):
                    raise CheckpointError(f"{self._path} shrank while it was in use. Run again, and it is made anew.")
                if between is not None:
                    part.copy_(piece)


def cached(store: BlockStore, identity: Any, on_progress: Progress) -> CachedBlocks:
    """`store` from the cache, written first if need be. `identity` is JSON data that decides its bytes."""
    folder, size = cache_folder() / "weights", sum(store.sizes)
    entry = folder / (hashlib.sha256(json.dumps([VERSION, identity]).encode()).hexdigest()[:32] + _WHOLE)
    try:
        if found := _open(entry, store.sizes):
            return found
        if size > (limit := cache_limit()):
            raise NoRoomError(
                f"they take {gigabytes(size)}, and the cache's limit is {gigabytes(limit)}. Raise ANYREEL_CACHE_LIMIT."
            )
        folder.mkdir(parents=True, exist_ok=True)
        # Whoever comes second waits for the first one's file, and can be cancelled meanwhile.
        with _locked(entry, lambda: on_progress(0, size)):
            return _open(entry, store.sizes) or _write(entry, store, limit, on_progress)
    except OSError as error:
        raise NoRoomError(f"{folder}: {error.strerror or error}. Set ANYREEL_CACHE to another folder.") from error


def _open(entry: Path, sizes: Sequence[int]) -> CachedBlocks | None:
    try:
        blocks = CachedBlocks(entry, sizes)
    except FileNotFoundError:
        return None
    with suppress(OSError):
        os.utime(entry)  # The entry unused for longest goes first.
    return blocks if blocks.is_whole else None


def _write(entry: Path, store: BlockStore, limit: int, on_progress: Progress) -> CachedBlocks:
    partial, size, done = entry.with_suffix(_PARTIAL), sum(store.sizes), 0
    try:
        with _locked(entry.parent / "folder", lambda: on_progress(0, size)):
            entry.unlink(missing_ok=True)
            partial.unlink(missing_ok=True)
            _make_room(entry.parent, size, limit)
            # At its full size from the start, so that other writers count it.
            with partial.open("wb") as file:
                file.truncate(size)
                if sys.platform == "linux":
                    os.posix_fallocate(file.fileno(), 0, size)
        buffer = torch.empty(max(store.sizes), dtype=torch.uint8, device="cpu")
        with partial.open("r+b") as file:
            for index, length in enumerate(store.sizes):
                store.read(index, buffer[:length])
                file.write(buffer[:length].numpy().data)
                on_progress(done := done + length, size)
            file.flush()
            os.fsync(file.fileno())
        with _locked(entry.parent / "folder", lambda: None):  # Or it could be evicted before it is open.
            return CachedBlocks(partial.replace(entry), store.sizes)
    finally:
        partial.unlink(missing_ok=True)


def _make_room(folder: Path, size: int, limit: int) -> None:
    for partial in folder.glob(f"*{_PARTIAL}"):
        with suppress(Timeout), FileLock(partial.with_suffix(_LOCK), timeout=0):
            partial.unlink(missing_ok=True)  # Nobody holds its lock, so its writer was killed.
    entries, writing = _sizes(folder, _WHOLE), sum(_sizes(folder, _PARTIAL).values())

    def shortfall(kept: int) -> int:
        return max(kept + writing + size - limit, size + _LEFT_FREE - free - (held - kept))

    held, free = sum(entries.values()), shutil.disk_usage(folder).free
    if shortfall(0) > 0:  # Nothing is evicted in vain.
        raise NoRoomError(
            f"they take {gigabytes(size)}, and {folder} has room for {gigabytes(max(0, size - shortfall(0)))}. "
            "Free some space, or set ANYREEL_CACHE to a folder on a larger disk."
        )
    kept = held
    for path, length in entries.items():
        if shortfall(kept) <= 0:
            break
        path.unlink(missing_ok=True)
        kept -= length


def _sizes(folder: Path, suffix: str) -> dict[Path, int]:
    """Oldest first."""
    found = {}
    for path in folder.glob(f"*{suffix}"):
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    return {path: found[path].st_size for path in sorted(found, key=lambda path: found[path].st_mtime_ns)}


@contextmanager
def _locked(path: Path, while_waiting: Callable[[], object]) -> Iterator[None]:
    lock = FileLock(path.with_suffix(_LOCK))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            while_waiting()
    try:
        yield
    finally:
        lock.release()
