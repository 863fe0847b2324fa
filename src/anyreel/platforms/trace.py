"""A record of memory around each stage of a run."""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from anyreel import env
from anyreel.errors import OutputError
from anyreel.platforms.device import Device

logger = logging.getLogger(__name__)
_FORMAT_VERSION = 1


@contextmanager
def trace_memory(device: Device, label: str, destination: str | Path | None = None) -> Iterator[None]:
    """Record the device's memory on entry and on exit, to "log" or as JSON lines appended to a file.

    The destination defaults to `ANYREEL_MEMORY_TRACE`. With neither, nothing is measured.
    """
    destination = destination or env.read("ANYREEL_MEMORY_TRACE")
    if destination is None:
        yield
        return
    _record(device, label, "start", destination)
    event = "failed"
    try:
        yield
        event = "end"
    finally:
        try:
            _record(device, label, event, destination)
        except (OutputError, RuntimeError) as error:  # The stage's own result or error matters more.
            logger.warning("The memory trace lacks the end of %s. %s", label, error)


def _record(device: Device, label: str, event: str, destination: str | Path) -> None:
    memory = asdict(device.memory())
    if destination == "log":
        sizes = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in memory.items())
        logger.info("Memory of %s, %s %s (GiB): %s", device, label, event, sizes)
        return
    line = {"version": _FORMAT_VERSION, "time": time.time(), "pid": os.getpid(), "device": str(device)}
    try:
        with Path(destination).expanduser().open("a", encoding="utf-8") as file:
            file.write(json.dumps(line | {"label": label, "event": event} | memory) + "\n")
    except OSError as error:
        raise OutputError(
            f"Cannot write the memory trace to {destination}: {error.strerror}. Name a writable file, or 'log'."
        ) from error
