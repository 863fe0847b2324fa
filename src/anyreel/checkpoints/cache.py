"""One repository's place in huggingface_hub's cache, and what it takes to share that cache between users."""

import logging
import os
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from anyreel.errors import CheckpointError

logger = logging.getLogger(__name__)

_SPARE_BYTES = 64 << 20  # so that a download never leaves the disk completely full
_ABANDONED_SECONDS = 3600


class RepoCache:
    """The layout is huggingface_hub's, so Diffusers and `hf download` see the same files."""

    def __init__(self, root: Path, repo_id: str) -> None:
        name = f"models--{repo_id.replace('/', '--')}"
        self.root = root
        self.snapshots = root / name / "snapshots"
        self.blobs = root / name / "blobs"
        self._refs = root / name / "refs"
        self._locks = root / ".locks" / name

    def commit(self, revision: str) -> str | None:
        """The cached commit that a branch, tag or commit hash stands for."""
        with suppress(OSError, ValueError):
            revision = (self._refs / revision).read_text().strip()
        with suppress(OSError):
            if revision.isalnum() and (self.snapshots / revision).is_dir():
                return revision
        return None

    def remember(self, revision: str, commit: str) -> None:
        """Make `revision` mean `commit` offline."""
        if self.commit(revision) == commit:
            return
        ref = self._refs / revision
        draft = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")
        try:
            self._make_folder(ref.parent)
            draft.write_text(commit)
            self._share(draft)
            draft.replace(ref)
        except OSError as error:
            logger.warning("Cannot update %s (%s). Offline, pass revision=%s.", ref, error.strerror, commit)

    def is_writable(self) -> bool:
        return all(os.access(_nearest_existing(path), os.W_OK) for path in (self.snapshots, self.blobs, self._locks))

    def require_space(self, checkpoint: str, needed: int) -> None:
        free = shutil.disk_usage(_nearest_existing(self.blobs)).free
        if needed and needed + _SPARE_BYTES > free:
            raise CheckpointError(
                f"Not enough disk space for {checkpoint}: it needs {_size(needed + _SPARE_BYTES)} more, and "
                f"{self.root} has {_size(free)} free. Free some space, or set cache_dir to a folder on a larger disk."
            )

    @contextmanager
    def adding(self, file: Path, blob: str) -> Iterator[None]:
        """Hold the right to download one file, and leave it readable by the cache's other users."""
        self.root.mkdir(parents=True, exist_ok=True)
        for folder in (self._locks, self.blobs, file.parent):
            self._make_folder(folder)
        lock = FileLock(self._locks / f"{blob}.anyreel.lock", mode=0o644 | self._sharing() & 0o066)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            logger.warning("Waiting for another process that is downloading %s", file.name)
            lock.acquire()
        try:
            self._clear_leftovers(blob)
            yield
            self._share(file)
        finally:
            lock.release()

    def _clear_leftovers(self, blob: str) -> None:
        with suppress(OSError):
            hub_lock = self._locks / f"{blob}.lock"
            if not os.access(hub_lock, os.W_OK):
                hub_lock.unlink()  # another user's: huggingface_hub's locks are writable by their group alone
        # A killed download leaves its part behind, and huggingface_hub neither resumes nor removes it.
        for part in self.blobs.glob(f"{blob}*.incomplete"):
            with suppress(OSError):
                if time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
                    part.unlink()

    def _sharing(self) -> int:
        """The permission bits of those, besides its owner, who may write to the cache's top folder."""
        if os.name != "posix":
            return 0
        mode = self.root.stat().st_mode
        return (stat.S_IRWXG if mode & stat.S_IWGRP else 0) | (stat.S_IRWXO if mode & stat.S_IWOTH else 0)

    def _make_folder(self, folder: Path) -> None:
        if folder != self.root:
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            self._share(folder)

    def _share(self, path: Path) -> None:
        """Whatever the umask, let the cache's other users add to a folder or read a file."""
        if not (sharing := self._sharing()):
            return
        with suppress(OSError):  # only its owner may change a file, and some file systems let nobody
            mode = stat.S_IMODE(path.stat().st_mode)
            path.chmod(mode | (sharing | stat.S_ISGID if path.is_dir() else sharing & 0o044))
            os.chown(path, -1, self.root.stat().st_gid)


def _nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if os.access(candidate, os.F_OK))


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
