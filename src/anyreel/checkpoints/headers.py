"""What a weight file holds, and whether it is whole, from its first and last bytes."""

import json
import math
import zipfile
from dataclasses import dataclass
from typing import Any

from anyreel.checkpoints.source import Source
from anyreel.errors import CheckpointError

# safetensors' name for a dtype: torch's name and the bytes per element.
_DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "C64": ("complex64", 8),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U64": ("uint64", 8),
    "U32": ("uint32", 4),
    "U16": ("uint16", 2),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_FIRST_READ_BYTES = 1 << 17  # about a thousand tensors, so that one request is usually enough
_ZIP_MAGIC, _PICKLE_MAGIC = b"PK\x03\x04", b"\x80"


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a weight file. `dtype` is torch's name; `offset` counts from the start of the file."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    #: Which of GGUF's block formats it is in. `dtype` is then that of the decoded values.
    encoding: str | None = None
    #: What to multiply it by: one value, or one for each row.
    scale: "StoredTensor | None" = None
    #: Where it begins in the tensor at `offset`, if that joins several; and whether its halves change places.
    first_row: int = 0
    swapped: bool = False

    @property
    def is_verbatim(self) -> bool:
        """Whether the bytes at `offset` are its values."""
        return not (self.encoding or self.scale or self.first_row or self.swapped)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])


def read_header(source: Source, path: str, size: int) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file of `size` bytes, which they must fill exactly."""
    return read_header_and_metadata(source, path, size)[0]


def read_header_and_metadata(source: Source, path: str, size: int) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    head = source.read_range(path, 0, _FIRST_READ_BYTES)
    if len(head) <= _LENGTH_BYTES:
        raise source.truncated(path, f"it has only {size} bytes")
    data_start = _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")
    if data_start > _MAX_HEADER_BYTES or not head.startswith(b"{", _LENGTH_BYTES):
        raise source.damaged(path, "it is not a safetensors file")
    if data_start > size:
        raise source.truncated(path, f"it ends inside its header, after {size:,} bytes")
    if data_start > len(head):
        head += source.read_range(path, len(head), data_start - len(head))

    try:
        entries = json.loads(head[_LENGTH_BYTES:data_start])
        metadata = dict(entries.pop("__metadata__", None) or {})
        tensors = {name: _stored_tensor(path, data_start, **entry) for name, entry in entries.items()}
    except (ValueError, TypeError, RecursionError) as error:
        raise source.damaged(path, f"its header is not valid ({error})") from error

    end = data_start
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise source.damaged(path, "its tensors overlap or leave gaps")
        end += tensor.nbytes
    if size < end:
        raise source.truncated(path, f"it has {size:,} of {end:,} bytes")
    if size > end:
        raise source.damaged(path, f"it has {size:,} bytes where its header describes {end:,}")
    return tensors, metadata


def _stored_tensor(
    path: str, data_start: int, /, dtype: str, shape: list[int], data_offsets: list[int], **_: object
) -> StoredTensor:
    if dtype not in _DTYPES:
        raise CheckpointError(
            f"{path} holds {dtype} tensors, which anyreel cannot read. Use an unquantized checkpoint."
        )
    torch_name, itemsize = _DTYPES[dtype]
    begin, end = data_offsets
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise ValueError("a shape or offset is not a whole number")
    if end - begin != math.prod(shape) * itemsize:
        raise ValueError(f"{end - begin} bytes cannot hold {dtype} of shape {shape}")
    return StoredTensor(path, torch_name, tuple(shape), data_start + begin, end - begin)


def verify_pickle(source: Source, path: str) -> None:
    """Check a .bin file's container without unpickling it. Files from before torch 1.6 have none to check."""
    magic = source.read_range(path, 0, len(_ZIP_MAGIC))
    if _ZIP_MAGIC.startswith(magic):
        if not zipfile.is_zipfile(source.folder / path):
            raise source.truncated(path, "its archive has no end")
    elif not magic.startswith(_PICKLE_MAGIC):
        raise source.damaged(path, "it is not a PyTorch weight file")
