"""A run's state on disk, beside its output: written as the run goes, read by `resume`, and removed on success."""

import json
import logging
import os
import time
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from anyreel.errors import CancelledError, OutputError, ResumeError

logger = logging.getLogger(__name__)

JOURNAL_VERSION = 1
_RECORD, _STATE = "run.json", "state.pt"


@dataclass(frozen=True)
class Record:
    identity: dict[str, Any]  # all that decides the result, the seed included
    rounding: dict[str, Any]  # what may change its last bits
    plan: dict[str, Any]
    seconds: float = 0.0  # of the work that the state holds
    reached: str = "the start"
    ending: str | None = None  # None while it runs, and so for ever if it is killed

    def summary(self, output: Path) -> str:
        ending = self.ending or "was killed, by a signal or for lack of memory,"
        return f"An earlier run for {output.name} {ending} and is saved as far as {self.reached}."


class Journal:
    """Holds the folder `OUTPUT.resume` for one run at a time."""

    def __init__(self, output: Path) -> None:
        self.output = output
        name = os.fsdecode(os.fsencode(output.name)[:240])  # File names end at 255 bytes.
        self.folder = output.with_name(f"{name}.resume")
        self._file = self.folder / "state.zip"
        self._lock = FileLock(self.folder / "lock", blocking=False)
        self._new_folders = [folder for folder in self.folder.parents if not folder.exists()]
        self._record: Record | None = None
        self._state: bytes | None = None
        self._started = self._seconds_on_disk = 0.0
        self._file_is_ours = self._warned = False

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise OutputError(f"Another run is making {self.output}. Wait for it, or choose another name.") from None
        except OSError as error:
            raise OutputError(f"Cannot write {self.folder}: {error.strerror}. Choose another name.") from error
        for left_by_a_kill in self.folder.glob("*.part"):
            left_by_a_kill.unlink()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or (self._file_is_ours and self._state is None):
            self._file.unlink(missing_ok=True)
        elif self._file_is_ours and self._record is not None:
            stopped = issubclass(kind, CancelledError) or not issubclass(kind, Exception)
            self._write(replace(self._record, ending="was stopped" if stopped else "failed"))
            logger.info("The work so far is saved. To go on from %s, run again with --resume.", self._record.reached)
        self._lock.release()
        if not self._file.exists():
            with suppress(OSError):  # They may hold the result, or files of the user's.
                Path(self._lock.lock_file).unlink(missing_ok=True)
                for folder in (self.folder, *self._new_folders):
                    folder.rmdir()

    def read(self) -> tuple[Record, bytes | None] | None:
        """What an earlier run left."""
        if not self._file.exists():
            return None
        try:
            with zipfile.ZipFile(self._file) as archive:
                fields = json.loads(archive.read(_RECORD))
                if (version := fields.pop("version")) != JOURNAL_VERSION:
                    raise ResumeError(
                        f"{self._file} has format version {version}; this anyreel reads version {JOURNAL_VERSION}. "
                        "Upgrade anyreel, or leave --resume out to start again."
                    )
                return Record(**fields), archive.read(_STATE) or None
        except (zipfile.BadZipFile, OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ResumeError(
                f"{self._file} is truncated or damaged ({error}). Leave --resume out to start again."
            ) from error

    def begin(self, record: Record, state: bytes | None, earlier: Record | None) -> None:
        """`earlier` is a run that this one does not continue. Its state stays until this one has done more work."""
        self._record, self._state, self._started = record, state, time.monotonic() - record.seconds
        self._seconds_on_disk = earlier.seconds if earlier else 0.0
        if not self._seconds_on_disk:
            self._write(record)

    def save(self, state: bytes, reached: str) -> None:
        assert self._record is not None
        self._state = state
        self._record = replace(self._record, seconds=time.monotonic() - self._started, reached=reached)
        if self._record.seconds >= self._seconds_on_disk:
            self._write(self._record)

    def _write(self, record: Record) -> None:
        draft = self._file.with_suffix(".part")
        try:
            with draft.open("wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr(_RECORD, json.dumps({"version": JOURNAL_VERSION} | asdict(record)))
                    archive.writestr(_STATE, self._state or b"")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._file)
            self._file_is_ours = True
        except OSError as error:
            # The run itself may still succeed, and the state saved before is whole.
            if not self._warned:
                logger.warning("Cannot save this run's progress in %s: %s.", self.folder, error.strerror)
            self._warned = True
        finally:
            with suppress(OSError):
                draft.unlink()
