"""What a GGUF file holds. The gguf package's own reader needs the whole file, and planning must not download it."""

import math
import struct
from importlib import import_module
from types import ModuleType
from typing import Any

from anyreel.checkpoints.headers import StoredTensor
from anyreel.checkpoints.source import Source
from anyreel.errors import UnsupportedError

_MAGIC = b"GGUF"
_READ_BYTES = 1 << 18
_MAX_HEADER_BYTES = 100_000_000
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_PLAIN |= {"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8"}
# ComfyUI's converter reshapes a tensor whose rows are no whole number of blocks, and notes its real shape here.
_REAL_SHAPE = "comfy.gguf.orig_shape."


def gguf_package(file: str) -> ModuleType:
    try:
        return import_module("gguf")
    except ImportError as error:
        raise UnsupportedError(
            f"Reading {file} needs the gguf package. Install it with `pip install 'anyreel[gguf]'`."
        ) from error


def read_gguf_header(source: Source, path: str, size: int) -> dict[str, StoredTensor]:
    gguf = gguf_package(source.name_of(path))
    cursor = _Cursor(source, path, size)
    if cursor.take(len(_MAGIC)) != _MAGIC:
        raise source.damaged(path, "it is not a GGUF file")
    if (version := cursor.number("I")) not in (2, 3):
        raise UnsupportedError(f"{source.name_of(path)} is GGUF version {version}. Use a file of version 2 or 3.")
    tensors = {}
    try:
        tensor_count, field_count = cursor.number("Q"), cursor.number("Q")
        fields = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(field_count)}
        entries = [
            (cursor.string(), cursor.array("Q", cursor.number("I"))[::-1], cursor.number("I"), cursor.number("Q"))
            for _ in range(tensor_count)
        ]
        data_start = cursor.position + -cursor.position % fields.get("general.alignment", 32)
        for name, shape, code, offset in entries:
            kind, (block, block_bytes) = _kind(gguf, code, source.name_of(path))
            count, shape = math.prod(shape), tuple(fields.get(_REAL_SHAPE + name, shape))
            if count % block or count != math.prod(shape):
                raise ValueError(f"{name} cannot have the shape {list(shape)}")
            dtype, encoding = (_PLAIN[kind], None) if kind in _PLAIN else ("float32", kind)
            nbytes = count // block * block_bytes
            tensors[name] = StoredTensor(path, dtype, shape, data_start + offset, nbytes, encoding=encoding)
    except (ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise source.damaged(path, f"its header is not valid ({error})") from error
    end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if size < end:
        raise source.truncated(path, f"it has {size:,} of {end:,} bytes")
    return tensors


def _kind(gguf: ModuleType, code: int, file: str) -> tuple[str, tuple[int, int]]:
    """A tensor type's name, and the values and bytes in one of its blocks."""
    kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind.value == code), None)
    if kind is None or not (kind.name in _PLAIN or hasattr(gguf.quants, kind.name)):
        raise UnsupportedError(
            f"{file} holds tensors of type {code if kind is None else kind.name}, which the installed gguf package "
            "cannot decode. Upgrade it, or use a Q8_0 or K-quant file."
        )
    return kind.name, gguf.GGML_QUANT_SIZES[kind]


class _Cursor:
    """Reads little-endian values from the start of a file."""

    def __init__(self, source: Source, path: str, size: int) -> None:
        self._source, self._path, self._size = source, path, size
        self._data = bytearray()
        self.position = 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > _MAX_HEADER_BYTES:
            raise ValueError("it does not end")
        if len(self._data) < self.position <= self._size:
            self._data += self._source.read_range(self._path, len(self._data), max(count, _READ_BYTES))
        if len(self._data) < self.position:
            raise self._source.truncated(self._path, f"it ends inside its header, after {self._size:,} bytes")
        return bytes(self._data[start : self.position])

    def array(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.array(code, 1)[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _ARRAY:
            item, count = self.number("I"), self.number("Q")
            return self.array(_NUMBERS[item], count) if item in _NUMBERS else [self.value(item) for _ in range(count)]
        return self.string() if kind == _STRING else self.number(_NUMBERS[kind])
