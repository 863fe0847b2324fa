"""Runs token-wise work a few tokens at a time, so that its temporaries stay small and, on a CPU, in cache."""

from collections.abc import Callable

import torch
from torch import Tensor

# Enough rows for a matrix product to reach full speed.
_CPU_ROWS = 1024
# An accelerator pays for each launch and a compiler for each repeat, and both fuse or stream the small operations.
_OTHER_ROWS = 16384


def by_rows(function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
    """`function(*inputs)` for a function that treats each token alone. Tokens are on axis 1, where 1 broadcasts."""
    tokens = inputs[0].shape[1]
    limit = _CPU_ROWS if inputs[0].is_cpu and not torch.compiler.is_compiling() else _OTHER_ROWS
    if tokens <= limit:
        return function(*inputs)
    size = -(-tokens // -(-tokens // limit))  # Equal chunks leave no sliver at the end.
    outputs: tuple[Tensor, ...] = ()
    for start in range(0, tokens, size):
        rows = slice(start, start + size)
        parts = function(*(x if x.shape[1] == 1 else x[:, rows] for x in inputs))
        outputs = outputs or tuple(part.new_empty(part.shape[0], tokens, *part.shape[2:]) for part in parts)
        for output, part in zip(outputs, parts, strict=True):
            output[:, rows] = part
    return outputs
