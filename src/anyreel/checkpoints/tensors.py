"""Read a component's tensors, either mapped from their files or copied a slice at a time."""

import pickle
import zipfile
from collections.abc import Callable, Iterator

import torch

from anyreel.checkpoints.component import Component
from anyreel.checkpoints.headers import StoredTensor
from anyreel.checkpoints.source import Source
from anyreel.errors import CheckpointError

SLICE_BYTES = 16 << 20


class TensorReader:
    """The tensors in a component's weight files. `stored` has each one's shape and dtype, on the meta device."""

    def __init__(self, component: Component) -> None:
        if component.weights is None:
            raise ValueError(f"{component.name} has no weights; use load_component")
        self._source = component.source
        self._source.download([*component.support_files, *component.weight_files])
        self._sizes = component.weight_files
        self._mapped_files: dict[str, torch.Tensor] = {}
        self._entries: dict[str, StoredTensor | torch.Tensor] = {}
        component.verify()
        if component.weights.format == "safetensors":
            self._entries.update(component.read_headers())
        else:
            for path in component.weight_files:
                self._entries.update(_unpickle_tensors(self._source, path))
        self.stored = {
            name: torch.empty(entry.shape, dtype=_dtype(entry), device="meta") for name, entry in self._entries.items()
        }

    def map(self, name: str) -> torch.Tensor:
        """The tensor as a view of its file. Writing to it never changes the file."""
        entry = self._entries[name]
        if isinstance(entry, torch.Tensor):
            return entry
        if entry.path not in self._mapped_files:
            file, size = str(self._source.folder / entry.path), self._sizes[entry.path]
            self._mapped_files[entry.path] = torch.from_file(file, shared=False, size=size, dtype=torch.uint8)
        data = self._mapped_files[entry.path][entry.offset : entry.offset + entry.nbytes]
        if entry.offset % _dtype(entry).itemsize:
            data = data.clone()  # early safetensors files did not align their tensors
        return data.view(_dtype(entry)).view(entry.shape)

    def read(self, name: str, dtype: torch.dtype, device: torch.device, advance: Callable[[int], None]) -> torch.Tensor:
        """A copy of the tensor, made with one slice of extra memory. `advance` gets each slice's stored size."""
        result = torch.empty(self.stored[name].shape, dtype=dtype, device=device)
        flat, start = result.view(-1), 0
        for piece in self._slices(name):
            flat[start : start + len(piece)] = piece if device.type == "cpu" else piece.to(dtype)
            start += len(piece)
            advance(piece.nbytes)
        return result

    def equal(self, first: str, second: str) -> bool:
        a, b = self.stored[first], self.stored[second]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return all(torch.equal(*pair) for pair in zip(self._slices(first), self._slices(second), strict=True))

    def _slices(self, name: str) -> Iterator[torch.Tensor]:
        """The flattened tensor in pieces. Each is valid until the next is asked for."""
        entry = self._entries[name]
        if isinstance(entry, torch.Tensor):
            yield from entry.reshape(-1).split(SLICE_BYTES // entry.itemsize)
            return
        # Plain reads, because the pages of a mapped file would count as resident memory until it is unmapped.
        buffer = torch.empty(min(entry.nbytes, SLICE_BYTES), dtype=torch.uint8, device="cpu")
        with self._source.reading(entry.path), (self._source.folder / entry.path).open("rb") as file:
            file.seek(entry.offset)
            for start in range(0, entry.nbytes, SLICE_BYTES):
                piece = buffer[: entry.nbytes - start]
                if file.readinto(piece.numpy().data) != len(piece):
                    raise self._source.truncated(entry.path, "it shrank while it was being read")
                yield piece.view(_dtype(entry))


def _dtype(entry: StoredTensor | torch.Tensor) -> torch.dtype:
    return entry.dtype if isinstance(entry, torch.Tensor) else getattr(torch, entry.dtype)


def _unpickle_tensors(source: Source, path: str) -> dict[str, torch.Tensor]:
    file = source.folder / path
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} in {source.name} is unsafe: it is a pickle of more than tensors, and loading it could run code. "
            "Use a version of the checkpoint with safetensors files."
        ) from error
    except Exception as error:  # the unpickler fails in many ways on a cut file
        raise source.damaged(path, f"PyTorch cannot read it ({error})") from error
    if not (isinstance(tensors, dict) and all(isinstance(value, torch.Tensor) for value in tensors.values())):
        raise source.damaged(path, "it is not a dictionary of tensors")
    return tensors
