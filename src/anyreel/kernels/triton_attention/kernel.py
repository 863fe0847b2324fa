"""The Triton kernel as the registry sees it."""

from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from anyreel.kernels.protocol import Needs, Unavailable
from anyreel.kernels.registry import AttentionProblem
from anyreel.kernels.requirements import Hardware, Package, unsuitable_hardware
from anyreel.kernels.self_check import CheckedKernel, Run
from anyreel.kernels.tables import BlockTable
from anyreel.kernels.triton_attention.configs import SharedMemory, Tiles, choose_tiles

# Where matrix instructions take their operands from registers. Other devices get the more cautious estimate.
_SYNCHRONOUS = (Hardware("cuda", architectures=("sm80", "sm86", "sm89", "sm120", "sm121")), Hardware("rocm"))


class TritonKernel(CheckedKernel):
    needs = Needs(
        device_types=("cuda", "xpu"),
        dtypes=("float16", "bfloat16", "float32"),
        head_dims=range(1, 257),
        precisions=("native", "int8"),
        features=("table", "key_bias", "lse"),
    )
    hardware = (Hardware("cuda", since=(8, 0)), Hardware("rocm"), Hardware("xpu"))
    package = Package(
        modules=("triton",),
        attribute="jit",
        distribution="triton",
        version="3.6",
        install="install the Triton that belongs to your torch; its Linux GPU builds bring it along",
    )

    def unavailable(self, device: str) -> Unavailable | None:
        if missing := super().unavailable(device):
            return missing
        try:
            _launcher().shared_memory(torch.device(device).index or 0)
        except Exception as error:  # Triton's first act is to compile its driver's bindings, which fails in many ways
            return Unavailable(
                f"Triton cannot start its driver, because of {type(error).__name__}: {error}",
                "install a C compiler and Python's headers",
            )
        return None

    def limit(self, problem: AttentionProblem) -> str | None:
        dtype = getattr(torch, problem.dtype)
        if _tiles(torch.device(problem.device), dtype, problem.head_dim, problem.precision) is None:
            return f"this device has too little shared memory for head size {problem.head_dim} in {problem.dtype}"
        return None

    def forms(self, problem: AttentionProblem) -> Iterator[Run]:
        """Each configuration is compiled apart, and the tuner may pick any of them."""
        tiles = _tiles(torch.device(problem.device), getattr(torch, problem.dtype), problem.head_dim, problem.precision)
        assert tiles is not None  # `limit` has refused the rest
        for config in tiles.configs:
            yield partial(self.run, tiles=tiles._replace(configs=(config,)))

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        key_bias: Tensor | None,
        table: BlockTable | None,
        precision: str,
        return_lse: bool,
        tiles: Tiles | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        tiles = tiles or _tiles(q.device, q.dtype, q.shape[3], precision)
        with torch.accelerator.device_index(q.device.index):
            out, lse = _launcher().attention(q, k, v, scale, key_bias, table, precision == "int8", tiles)
        return out, lse if return_lse else None


@cache
def _tiles(device: torch.device, dtype: torch.dtype, head_dim: int, precision: str) -> Tiles | None:
    itemsize = 1 if precision == "int8" else dtype.itemsize
    asynchronous = unsuitable_hardware(_SYNCHRONOUS, str(device)) is not None
    return choose_tiles(head_dim, itemsize, SharedMemory(_launcher().shared_memory(device.index or 0), asynchronous))


def _launcher() -> Any:
    return import_module("anyreel.kernels.triton_attention.launch")  # imports Triton


KERNEL = TritonKernel()
