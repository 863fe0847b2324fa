"""Read some rows of a stored tensor, however they are encoded."""

import math

import numpy as np
import torch

from anyreel.checkpoints.gguf_header import gguf_package
from anyreel.checkpoints.headers import StoredTensor
from anyreel.checkpoints.source import Source

_ALIGNMENT = 64  # torch's own; the rounding of a matrix product can depend on it


def value_dtype(tensor: StoredTensor) -> torch.dtype:
    """The dtype that `read_rows` gives."""
    return torch.float32 if tensor.scale else getattr(torch, tensor.dtype)


def read_rows(source: Source, tensor: StoredTensor, start: int = 0, count: int | None = None) -> torch.Tensor:
    """[count, columns], where a row is all of one index of the first dimension. By default, every row."""
    count = tensor.rows - start if count is None else count
    if not tensor.swapped:
        return _read_stored_rows(source, tensor, start, count)
    start = (start + tensor.rows // 2) % tensor.rows
    to_end = min(count, tensor.rows - start)
    spans = [span for span in ((start, to_end), (0, count - to_end)) if span[1]]
    return torch.cat([_read_stored_rows(source, tensor, *span) for span in spans])


def _read_stored_rows(source: Source, tensor: StoredTensor, start: int, count: int) -> torch.Tensor:
    first, length = (tensor.first_row + start) * tensor.columns, count * tensor.columns
    if tensor.encoding is None:
        dtype: torch.dtype = getattr(torch, tensor.dtype)
        values = _read_bytes(source, tensor, first * dtype.itemsize, length * dtype.itemsize).view(dtype)
    else:
        gguf = gguf_package(tensor.path)
        kind = gguf.GGMLQuantizationType[tensor.encoding]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        skipped, extra = divmod(first, block)
        data = _read_bytes(source, tensor, skipped * block_bytes, math.ceil((extra + length) / block) * block_bytes)
        decoded = gguf.quants.dequantize(data.numpy().reshape(-1, block_bytes), kind)
        values = torch.from_numpy(decoded).view(-1)[extra : extra + length]
    rows = values.view(count, tensor.columns)
    if tensor.scale is None:
        return rows
    span = (0, 1) if tensor.scale.rows == 1 else (tensor.first_row + start, count)
    return rows.float().mul_(read_rows(source, tensor.scale, *span).float())


def _read_bytes(source: Source, tensor: StoredTensor, start: int, count: int) -> torch.Tensor:
    # Plain reads, because the pages of a mapped file would count as resident memory until it is unmapped.
    data = _aligned_bytes(count)
    with source.reading(tensor.path), (source.folder / tensor.path).open("rb") as file:
        file.seek(tensor.offset + start)
        if file.readinto(data.numpy().data) != count:
            raise source.truncated(tensor.path, "it shrank while it was being read")
    return data


def _aligned_bytes(count: int) -> torch.Tensor:
    """torch would ask for aligned memory, for which glibc does not reuse the hole that the last slice left."""
    room = np.empty(count + _ALIGNMENT, np.uint8)
    return torch.from_numpy(room[-room.ctypes.data % _ALIGNMENT :])[:count]
