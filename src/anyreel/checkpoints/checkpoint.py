"""A checkpoint whose model_index.json and components have been checked."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anyreel.checkpoints import trust
from anyreel.checkpoints.component import Component, find_component
from anyreel.checkpoints.names import resolve_name
from anyreel.checkpoints.profile import read_profile
from anyreel.checkpoints.source import INDEX, Progress, Source
from anyreel.errors import CheckpointError


class Checkpoint:
    """A Diffusers-format checkpoint. Its configs are on this machine; `fetch` brings the rest."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.name: str = source.name
        self.folder: Path = source.folder
        self.revision: str | None = source.revision
        self.index: dict[str, Any] = source.read_config(INDEX)
        self.pipeline_class: str = _pipeline_class_name(source, self.index)
        self.profile: dict[str, Any] | None = read_profile(source)
        self.components: dict[str, Component] = {
            name: find_component(source, name, *entry) for name, entry in _component_entries(source, self.index).items()
        }
        self._verify()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name}: {self.pipeline_class}>"

    def with_components(self, components: Mapping[str, Component]) -> "Checkpoint":
        """A copy in which these components stand in for its own."""
        result = copy.copy(self)
        result.components = self.components | dict(components)
        return result

    @property
    def options(self) -> dict[str, Any]:
        """The entries of model_index.json that are settings of the pipeline, such as `boundary_ratio`."""
        return {
            name: value
            for name, value in self.index.items()
            if not (
                name.startswith("_") or name in self.components or (isinstance(value, list) and value[:1] == [None])
            )
        }

    @property
    def download_bytes(self) -> int:
        """What `fetch` still has to download."""
        return self._source.download_bytes(self._needed_files())

    def fetch(self, on_progress: Progress | None = None) -> None:
        """Download the files still needed, if the disk has room, and verify them all."""
        self._source.download(self._needed_files(), on_progress)
        self._verify()
        self._source.mark_complete()

    def _needed_files(self) -> list[str]:
        # Weights go last. Offline, nothing says which small files exist, so whole weights must imply all of them.
        support = [path for component in self.components.values() for path in component.support_files]
        weights = [path for component in self.components.values() for path in component.weight_files]
        return list(dict.fromkeys(support + weights))

    def _verify(self) -> None:
        for component in self.components.values():
            component.verify()


def open_checkpoint(
    model: str | os.PathLike[str], *, revision: str | None = None, cache_dir: str | os.PathLike[str] | None = None
) -> Checkpoint:
    """Open a folder, a hub id, `org/repo/subfolder` or "demo". Downloads configs, but no weights."""
    location = resolve_name(model, revision)
    if isinstance(location, Path):
        source = Source(os.fspath(model), location)
        if INDEX not in source.files():
            raise _not_a_checkpoint(source)
        return Checkpoint(source)

    from anyreel.checkpoints.hub import find_on_hub  # huggingface_hub is slow to import

    return Checkpoint(find_on_hub(location, cache_dir))


def _not_a_checkpoint(source: Source) -> CheckpointError:
    folder = source.folder
    nearby = [*folder.parent.glob(INDEX), *sorted(folder.glob(f"*/{INDEX}")), *folder.glob(f"snapshots/*/{INDEX}")]
    if nearby:
        fix = f"Did you mean {' or '.join(str(path.parent) for path in nearby[:5])}?"
    else:
        fix = "Give the folder that a Diffusers pipeline was saved to, or finish copying it."
    return CheckpointError(f"{source.name} has no {INDEX}, so it is not a Diffusers checkpoint. {fix}")


def _pipeline_class_name(source: Source, index: dict[str, Any]) -> str:
    name = index.get("_class_name")
    if isinstance(name, list):
        raise trust.own_code_error(source.name, f"its pipeline is the custom class {'.'.join(map(str, name))}")
    if not (isinstance(name, str) and name.isidentifier()):
        raise source.damaged(INDEX, "it names no pipeline class in _class_name")
    return name


def _component_entries(source: Source, index: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """The [library, class] entries. The rest are unused components ([null, null]) and the pipeline's options."""
    entries = {}
    for name, entry in index.items():
        if name.startswith("_") or not (isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)):
            continue
        library, class_name = entry
        if not (name.isidentifier() and isinstance(class_name, str) and class_name.isidentifier()):
            raise source.damaged(INDEX, f"its entry {name!r}: {entry} is not a component's name, library and class")
        entries[name] = (library, class_name)
    if not entries:
        raise source.damaged(INDEX, "it lists no components")
    return entries
