"""The data folder: one server's lock, the database, and a folder of files for each job."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from anyreel.errors import OutputError, SettingsError
from anyreel.server.job import ID_PATTERN, Job

_EXTENSIONS = {"video": "mp4", "image": "png"}


class DataFolder:
    """Held from its making until `release`. File names come from ids alone, never from a request."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.database = self.path / "jobs.sqlite"
        self._jobs = self.path / "jobs"
        # The system drops the lock with the process, so a crash leaves nothing to clear away.
        self._lock = FileLock(self.path / "lock", thread_local=False)
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._jobs.mkdir(exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise SettingsError(f"Another server is using {path}. Stop it, or choose another --data-dir.") from None
        except OSError as error:
            raise OutputError(f"Cannot use {path}: {error.strerror}. Choose another --data-dir.") from error

    def release(self) -> None:
        self._lock.release()

    def image(self, job: Job) -> Path:
        return self._jobs / job.id / "input"

    def target(self, job: Job) -> Path:
        """The name that the generator writes to, and keeps its state beside."""
        return self._jobs / job.id / f"run.{_EXTENSIONS[job.kind]}"

    def result(self, job: Job, index: int) -> Path:
        return self._jobs / job.id / f"{index}.{_EXTENSIONS[job.kind]}"

    def thumbnail(self, job: Job, index: int) -> Path:
        return self._jobs / job.id / f"{index}.jpg"

    def write(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def sync(self, job: Job) -> None:
        """Wait until the names of the job's files are on disk too."""
        for folder in (self._jobs / job.id, self._jobs):
            # Windows, and some network file systems, cannot do this for a folder.
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def keep_only(self, job: Job, kept: Collection[Path]) -> int:
        """Remove all but these files and the input image. Returns the bytes left."""
        size = 0
        for path in (self._jobs / job.id).glob("*"):
            with suppress(OSError):
                if path in kept or path == self.image(job):
                    size += path.stat().st_size
                elif path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        return size

    def remove(self, job_id: str) -> None:
        # What cannot go now, such as a file being downloaded on Windows, goes at the next start.
        shutil.rmtree(self._jobs / job_id, ignore_errors=True)

    def job_ids(self) -> Iterator[str]:
        return (path.name for path in self._jobs.iterdir() if ID_PATTERN.fullmatch(path.name))
