"""Holds a run to `memory_limit`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from anyreel.engine.memory.budget import CONTEXT
from anyreel.platforms import Device


@contextmanager
def holding_to(device: Device, limit: int | None) -> Iterator[Callable[[], None]]:
    """Yields a check to call often, which raises MemoryError once the run holds more than `limit`.

    An accelerator's allocator is given the limit itself. Nothing can stop a CPU's, so the plan keeps to the limit, and
    the check notices a plan that was wrong.
    """
    if limit is None:
        yield lambda: None
        return
    process = psutil.Process()

    def held() -> int:
        return process.memory_info().rss if device.torch_device.type == "cpu" else device.memory().reserved

    def check() -> None:
        if held() > limit:
            device.release_memory(collect_garbage=True)
            if (size := held()) > limit:
                raise MemoryError(f"{size / 1e9:.2f} GB are in use, and memory_limit is {limit / 1e9:.2f} GB.")

    with device.limited_to(limit if device.properties.unified_memory else max(0, limit - CONTEXT)) as enforced:
        yield (lambda: None) if enforced else check
