"""Preparing the programs' arguments and launching them. Without a table, nothing here waits for the device."""

import math
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from anyreel.kernels.tables import BlockTable
from anyreel.kernels.triton_attention import programs
from anyreel.kernels.triton_attention.configs import Config, Tiles
from anyreel.kernels.triton_attention.tiling import QUERY_SPAN, tile_table

_LOG2E = math.log2(math.e)
_WORTH_TUNING = 1 << 26  # query-key pairs over all heads; below this a call takes well under a millisecond


@cache
def shared_memory(index: int) -> int:
    """The bytes that one program may use on this device."""
    return int(triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    key_bias: Tensor | None,
    table: BlockTable | None,
    int8: bool,
    tiles: Tiles,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, as `Kernel.run` defines them. q's device must be the current one."""
    (batch, queries, heads, head_dim), keys = q.shape, k.shape[1]
    rows = queries if table is None else table.output_rows(queries)
    tiled = None if table is None else tile_table(table, batch, heads, queries, keys, tiles.keys)
    query_tiles = tiled.query_tiles.shape[2] if tiled else triton.cdiv(rows, QUERY_SPAN)
    key_tiles = tiled.key_tiles.shape[2] if tiled else triton.cdiv(keys, tiles.keys)

    packed = (batch * heads * key_tiles, tiles.keys, tiles.channels)
    centre, value_range = _key_statistics(k, v, key_bias) if int8 else (None, None)
    shared = {
        "packed_k": q.new_empty(packed, dtype=torch.int8 if int8 else q.dtype),
        "packed_v": q.new_empty(packed, dtype=torch.int8 if int8 else q.dtype),
        "packed_bias": q.new_empty(packed[:2], dtype=torch.float32),
        "steps": q.new_empty((packed[0], 2), dtype=torch.float32) if int8 else None,
        "centre": centre,
        "value_range": value_range,
        "heads": heads,
        "key_tiles": key_tiles,
        "HEAD_DIM": head_dim,
        "CHANNELS": tiles.channels,
        "KEYS": tiles.keys,
        "enable_fp_fusion": True,  # Triton's default is about to change
    }
    programs.pack_keys[(packed[0],)](
        k=k,
        k_strides=k.stride(),
        v=v,
        v_strides=v.stride(),
        bias=_base_two_bias(key_bias, batch, heads, keys, q.device),
        tiles=tiled and tiled.key_tiles,
        key_rows=tiled and tiled.key_rows,
        keys=keys,
        positions=tiled.key_rows.shape[2] if tiled else keys,
        **shared,
    )

    out = q.new_empty(batch, rows, heads, head_dim)
    lse = q.new_empty((batch, rows, heads), dtype=torch.float32)
    if tiled:  # rows that lie in no query block are never written
        out.zero_()
        lse.fill_(-math.inf)
    query_blocks, width = tiled.selected.shape[2:] if tiled else (1, 0)
    configs = tiles.configs if batch * heads * rows * keys >= _WORTH_TUNING else tiles.configs[:1]
    # Problems share a tuning if their lengths lie in the same power of four and their query blocks are alike.
    tall_blocks = 2 * rows > QUERY_SPAN * query_blocks
    kind = (q.device, tiles.channels, rows.bit_length() // 2, keys.bit_length() // 2, tall_blocks)
    _tuned(configs, kind)[lambda meta: (batch * heads * query_tiles * (QUERY_SPAN // meta["QUERIES"]),)](
        q=q,
        q_strides=q.stride(),
        tiles=tiled and tiled.query_tiles,
        query_rows=tiled and tiled.query_rows,
        selected=tiled and tiled.selected,
        counts=tiled and tiled.counts,
        out=out,
        lse=lse,
        scale=scale * _LOG2E,
        rows=rows,
        query_tiles=query_tiles,
        query_blocks=query_blocks,
        width=width,
        SPAN=QUERY_SPAN,
        **shared,
    )
    return out, lse


@cache
def _tuned(configs: tuple[Config, ...], kind: object) -> Any:
    """One tuner for each kind of problem. Triton itself tells dtypes apart, and so int8 and tables too."""
    candidates = [triton.Config({"QUERIES": c.queries}, num_warps=c.warps, num_stages=c.stages) for c in configs]
    return triton.autotune(candidates, key=[])(programs.attend)


def _base_two_bias(key_bias: Tensor | None, batch: int, heads: int, keys: int, device: torch.device) -> Tensor:
    if key_bias is None:
        return torch.zeros(batch, heads, keys, dtype=torch.float32, device=device)
    limit = torch.finfo(torch.float32).max / 2  # or a finite bias such as finfo.min would overflow into a mask
    scaled = torch.where(key_bias.isinf(), key_bias, key_bias.clamp(-limit, limit) * _LOG2E)
    return scaled.expand(batch, heads, keys).contiguous()


def _key_statistics(k: Tensor, v: Tensor, key_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean key and each channel's largest value, [batch, heads, head_dim], over the keys that are not masked.

    Any finite centre and any positive range give a correct result; good ones give a precise one.
    """
    count: Tensor | int = k.shape[1]
    if key_bias is not None:
        masked = (key_bias == -math.inf).mT[..., None]
        k, v, count = k.masked_fill(masked, 0), v.masked_fill(masked, 0), (~masked).sum(1)
    centre = (k.sum(1, dtype=torch.float32) / count).nan_to_num(0, 0, 0)
    largest = torch.linalg.vector_norm(v, math.inf, 1).float().nan_to_num(1, 1).clamp_min(1e-30)
    return centre.contiguous(), largest.contiguous()
