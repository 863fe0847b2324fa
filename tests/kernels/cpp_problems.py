"""Inputs, tables and thread counts for the tests of the C++ kernel."""

from contextlib import contextmanager

import torch

from anyreel.kernels.tables import BlockTable


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def inputs(queries, keys, head_dim, dtype=torch.float32, heads=1, batch=1):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(batch, n, heads, head_dim, generator=generator).to(dtype) for n in (queries, keys, keys)]


def even_blocks(tokens, size):
    starts = torch.arange(0, tokens, size)
    return torch.stack([starts, (tokens - starts).clamp_max(size)], -1).int()[None, None]


def random_table(queries, keys, query_block, key_block, heads=1):
    query_blocks, key_blocks = even_blocks(queries, query_block), even_blocks(keys, key_block)
    shape = (1, heads, query_blocks.shape[2], key_blocks.shape[2])
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.4
    return BlockTable.from_mask(mask, query_blocks, key_blocks)
