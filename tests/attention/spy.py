"""Seeing which keys a method really asked the kernel for."""

import pytest
import torch

from anyreel.attention import attend, call
from anyreel.kernels import kernel_statuses
from tests.kernels.reference import expand_table

KERNELS = [status.name for status in kernel_statuses("cpu") if status.usable and status.name in ("cpp", "portable")]


def attend_and_watch(q, k, v, method, **options):
    """`attend`'s result, and how often each query saw each key: [batch, heads, queries, keys]."""
    batch, tokens, heads, _ = q.shape
    seen = torch.zeros(batch, heads, tokens, tokens)
    run_kernel = call.run_kernel

    def watch(part, *args, table, **kwargs):
        # A method may pass a view of some queries of one head; its offset says which.
        item, rest = divmod(part.storage_offset() - q.storage_offset(), q.stride(0))
        first, rest = divmod(rest, q.stride(1))
        head = rest // q.stride(2)
        for i in range(part.shape[0]):
            for h in range(part.shape[2]):
                if table is None:
                    seen[item + i, head + h] += 1
                else:
                    rows, times = expand_table(table, i, h, part.shape[1], tokens)
                    seen[item + i, head + h].index_add_(0, first + rows, times)
        return run_kernel(part, *args, table=table, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call, "run_kernel", watch)
        return attend(q, k, v, method, **options), seen
