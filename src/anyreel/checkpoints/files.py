"""Find one weight file from a path, a folder or a hub repository."""

import os
import platform
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from anyreel.checkpoints.names import resolve_file_name
from anyreel.checkpoints.source import LooseFiles, Progress, Source
from anyreel.errors import CheckpointError

_LISTED = 30
_WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True, eq=False)
class WeightFile:
    """A file that has been found. One on the hub is not downloaded until `fetch`."""

    source: Source
    path: str
    size: int
    fingerprint: str
    found_on: str = field(default_factory=platform.node)

    @property
    def name(self) -> str:
        """The way to name exactly this file in a setting."""
        return self.source.name_of(self.path)

    @property
    def download_bytes(self) -> int:
        return self.source.download_bytes([self.path])

    def fetch(self, on_progress: Progress | None = None) -> Path:
        """Where the file is on this machine, after downloading it if need be."""
        self.source.download([self.path], on_progress)
        self.verify()
        self.source.mark_complete()
        return self.source.folder / self.path

    def verify(self) -> None:
        """Check that it is still the file that was found, since what was read of its header is relied on."""
        if not self.source.is_local(self.path):
            return
        self.source.refuse_lfs_pointer(self.path)
        if platform.node() == self.found_on:
            if self.source.fingerprint(self.path) != self.fingerprint:
                raise CheckpointError(f"{self.name} has changed since it was opened. Run again.")
        elif (self.source.folder / self.path).stat().st_size != self.size:  # a copy has a time of its own
            raise CheckpointError(f"{self.name} on {platform.node()} differs from {self.found_on}'s. Copy it again.")


def find_file(
    name: str | os.PathLike[str],
    what: str,
    *,
    suffixes: Sequence[str] = (".safetensors",),
    cache_dir: str | os.PathLike[str] | None = None,
    prefer: Callable[[str], bool] | None = None,
) -> WeightFile:
    """The one file that `name` stands for. `what` is its role, for messages.

    Among several, those whose path `prefer` accepts are kept; if that does not leave one, the error lists them.
    """
    files = find_files(name, what, suffixes=suffixes, cache_dir=cache_dir)
    if prefer is not None:
        files = [file for file in files if prefer(file.path)] or files
    if len(files) > 1:
        raise several_files_error(name, what, files)
    return files[0]


def find_files(
    name: str | os.PathLike[str], what: str, *, suffixes: Sequence[str], cache_dir: str | os.PathLike[str] | None
) -> list[WeightFile]:
    """Every candidate at a file, a folder or `org/repo[@revision][/path]`: at least one. Downloads nothing."""
    suffixes = tuple(suffixes)
    location, only = resolve_file_name(name, what, (*suffixes, *_WEIGHT_SUFFIXES))
    if isinstance(location, Path):
        source: Source = LooseFiles(str(location), location)
    else:
        from anyreel.checkpoints.hub import find_files_on_hub  # huggingface_hub is slow to import

        source = find_files_on_hub(location, only, cache_dir)

    listed = source.files(recursive=only is None)
    kinds = " or ".join(suffixes)
    if only is None:
        hidden = {path for path in listed if any(part.startswith(".") for part in path.split("/"))}
        paths = [path for path in listed if path.lower().endswith(suffixes) and path not in hidden]
    elif not only.lower().endswith(suffixes):
        raise CheckpointError(f"The {what} {os.fspath(name)} is not a {kinds} file. Use a version in that format.")
    else:
        paths = [only] if only in listed else []
    if paths:
        return [WeightFile(source, path, listed[path], source.fingerprint(path)) for path in paths]

    others = [source.name_of(path) for path in source.files(recursive=True) if path.lower().endswith(suffixes)]
    if only is not None:
        fix = f"Choose from:{_listing(others)}" if others else "Check the name."
        raise CheckpointError(f"The {what} {only} was not found in {source.name}. {fix}")
    unread = [posixpath.basename(path) for path in listed if path.lower().endswith(_WEIGHT_SUFFIXES)]
    fix = f"It has {unread[0]}: use a version in that format." if unread else "Check the name."
    raise CheckpointError(f"The {what} {os.fspath(name)} holds no {kinds} file. {fix}")


def several_files_error(name: str | os.PathLike[str], what: str, files: Sequence[WeightFile]) -> CheckpointError:
    names = [file.name for file in files]
    return CheckpointError(f"The {what} {os.fspath(name)} holds {len(files)} files. Name one:{_listing(names)}")


def _listing(names: Sequence[str]) -> str:
    more = [f"and {len(names) - _LISTED} more"] if len(names) > _LISTED else []
    return "".join(f"\n  {name}" for name in (*names[:_LISTED], *more))
