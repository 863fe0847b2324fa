"""What a setting names: the bundled model, a local file or folder, or one in a hub repository."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from anyreel.errors import CheckpointError, SettingsError

DEMO = "demo"
_DEMO_FOLDER = Path(__file__).parent / DEMO

_REPO_PART = re.compile(r"\w([\w.-]{0,94}\w)?", re.ASCII)
_LOOKS_LIKE_PATH = re.compile(r"^[./~]|^[A-Za-z]:|\\")
_URL = re.compile(r"\w+://")
_HUB_PAGE = re.compile(r"https?://[^/]+/([^/]+/[^/?#]+)")
_HUB_FILE_PAGE = re.compile(r"https?://[^/]+/([^/]+/[^/?#]+)(?:/(?:blob|resolve|tree)/([^/?#]+)([^?#]*))?/?(?:[?#].*)?")
_GLOB = re.compile(r"[*?\[\]]")
_FORMS = "a local folder, a hub id such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers, org/repo/subfolder, or 'demo'"


@dataclass(frozen=True)
class HubName:
    repo_id: str
    subfolder: str
    revision: str

    def __str__(self) -> str:
        return f"{self.repo_id}/{self.subfolder}" if self.subfolder else self.repo_id


def resolve_name(model: str | os.PathLike[str], revision: str | None) -> Path | HubName:
    """A path that exists wins over a hub id of the same spelling."""
    text = os.fspath(model)
    if not text.strip() or "\0" in text:
        raise SettingsError(f"The model {text!r} is not a name. Give {_FORMS}.")
    path = _DEMO_FOLDER if model == DEMO else Path(os.path.expanduser(text))  # noqa: PTH111 (keeps an unknown ~user)
    is_path = model == DEMO or not isinstance(model, str) or _LOOKS_LIKE_PATH.search(text) is not None
    try:
        path.stat()
    except OSError as error:
        if not is_path:
            return _hub_name(text, revision)
        if isinstance(error, FileNotFoundError):
            raise CheckpointError(f"The model folder {path} does not exist. Check the path.") from error
        raise CheckpointError(f"Cannot open the model folder {path}: {error.strerror}. Check the path.") from error
    if not path.is_dir():
        raise CheckpointError(f"{text} is a file. Give the folder that holds the checkpoint's model_index.json.")
    if revision is not None:
        raise SettingsError(f"revision={revision!r} is for hub models, but {text} is a local folder. Leave it out.")
    return path.absolute()


def _hub_name(text: str, revision: str | None) -> HubName:
    if _URL.match(text):
        page = _HUB_PAGE.match(text)
        raise SettingsError(f"The model {text} is a URL. Give {f'its hub id, {page[1]}' if page else _FORMS}.")
    parts = text.removesuffix("/").split("/")
    if _GLOB.search(text) or any(part in ("", ".", "..") for part in parts):
        raise SettingsError(
            f"The model {text!r} is no local folder, and a hub id cannot hold '.', '..', empty parts or wildcards. "
            "Spell out org/repo or org/repo/subfolder."
        )
    repo_id = "/".join(parts[:2])
    if not _is_repo_id(repo_id):
        raise CheckpointError(f"The model {text!r} was not found: it is no folder and no hub id. Give {_FORMS}.")
    return HubName(repo_id, "/".join(parts[2:]), _checked_revision(revision))


def resolve_file_name(
    name: str | os.PathLike[str], what: str, suffixes: tuple[str, ...]
) -> tuple[Path | HubName, str | None]:
    """A folder, and the file in it if one is named. On the hub, only its suffix tells a file from a folder."""
    text = os.fspath(name)
    forms = "a file, a folder, or on the hub org/repo or org/repo/path/to/file"
    if not text.strip() or "\0" in text:
        raise SettingsError(f"The {what} {text!r} is not a name. Give {forms}.")
    if _URL.match(text):
        if page := _HUB_FILE_PAGE.fullmatch(text):
            at = "" if page[2] in (None, "main") else f"@{page[2]}"
            forms = f"{page[1]}{at}{unquote(page[3] or '')} if it is on the hub; otherwise download it first"
        raise SettingsError(f"The {what} {text} is a URL. Give {forms}.")
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (keeps an unknown ~user)
    try:
        path.stat()
    except OSError as error:
        reason = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be opened ({error.strerror})"
    else:
        return (path, None) if path.is_dir() else (path.parent, path.name)

    parts = text.removesuffix("/").split("/")
    repo_id, at, revision = "/".join(parts[:2]).partition("@")
    is_path = not isinstance(name, str) or _LOOKS_LIKE_PATH.search(text) or repo_id.lower().endswith(suffixes)
    if is_path or not _is_repo_id(repo_id) or any(part in ("", ".", "..") for part in parts):
        raise CheckpointError(f"The {what} {text} {reason}. Give {forms}.")
    file = parts.pop() if parts[-1].lower().endswith(suffixes) else None
    return HubName(repo_id, "/".join(parts[2:]), _checked_revision(unquote(revision) if at else None)), file


def _is_repo_id(text: str) -> bool:
    parts = text.split("/")
    return len(parts) == 2 and all(map(_REPO_PART.fullmatch, parts)) and not re.search(r"--|\.\.|\.git$", text)


def _checked_revision(revision: str | None) -> str:
    revision = "main" if revision is None else revision
    # The revision becomes a path in the cache. Git allows none of these in a name either.
    if re.search(r"[\x00-\x20\\:*?\[~^]|\.\.", revision) or any(part in ("", ".") for part in revision.split("/")):
        raise SettingsError(f"revision={revision!r} is not valid. Give a branch, a tag or a commit hash.")
    return revision
