"""Cutting a table's blocks, which have any length, into the tiles that the programs work on."""

from typing import NamedTuple

import torch
from torch import Tensor

from anyreel.kernels.tables import BlockTable

QUERY_SPAN = 128  # the most queries in a tile; every configuration's height divides it


class TiledTable(NamedTuple):
    """Contiguous int32 tensors, each [batch, heads, ...] in full."""

    query_tiles: Tensor  # [.., tiles, 3]: start, length, query block
    key_tiles: Tensor  # [.., tiles, 2]: start, length
    selected: Tensor  # [.., query blocks, width], key tiles
    counts: Tensor  # [.., query blocks]
    query_rows: Tensor
    key_rows: Tensor


def tile_table(table: BlockTable, batch: int, heads: int, queries: int, keys: int, key_span: int) -> TiledTable:
    """The same selection, with no key tile longer than `key_span`. It waits for the device to learn the sizes."""

    def full(x: Tensor) -> Tensor:
        return x.int().expand(batch, heads, *x.shape[2:]).contiguous()

    def rows(given: Tensor | None, count: int) -> Tensor:
        return torch.arange(count, device=table.counts.device)[None, None] if given is None else given

    query_tiles = _cut(table.query_blocks, _pieces(table.query_blocks, QUERY_SPAN), QUERY_SPAN)
    key_tiles, selected, counts = table.key_blocks, table.selected, table.counts
    pieces = _pieces(table.key_blocks, key_span)
    if int(pieces.max()) > 1:
        key_tiles = _cut(table.key_blocks, pieces, key_span)[..., :2]
        used = table.used()
        blocks = torch.where(used, table.selected, 0).long()
        sizes = pieces[:, :, None].take_along_dim(blocks, -1) * used
        firsts = (pieces.cumsum(-1, dtype=torch.int32) - pieces)[:, :, None].take_along_dim(blocks, -1)
        entry, piece = _enumerate(sizes)
        selected, counts = firsts.gather(-1, entry) + piece, sizes.sum(-1)
    query_rows, key_rows = rows(table.query_rows, queries), rows(table.key_rows, keys)
    return TiledTable(*map(full, (query_tiles, key_tiles, selected, counts, query_rows, key_rows)))


def _pieces(blocks: Tensor, span: int) -> Tensor:
    return (blocks[..., 1] + span - 1) // span


def _cut(blocks: Tensor, pieces: Tensor, span: int) -> Tensor:
    """(start, length, block) of each piece. Heads with fewer pieces than others end in empty ones."""
    block, piece = _enumerate(pieces)
    start, length = (part.gather(-1, block) for part in blocks.unbind(-1))
    return torch.stack([start + piece * span, (length - piece * span).clamp(0, span), block.int()], -1)


def _enumerate(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these sizes laid end to end, each slot's run and its place in it. Spare slots extend the last run."""
    ends = sizes.cumsum(-1, dtype=torch.int32)
    count = max(1, int(ends[..., -1].max()))
    slots = torch.arange(count, dtype=torch.int32, device=sizes.device).expand(*sizes.shape[:-1], count).contiguous()
    run = torch.searchsorted(ends, slots, right=True).clamp_max_(sizes.shape[-1] - 1)
    return run, slots - (ends - sizes).gather(-1, run)
