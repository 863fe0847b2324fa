"""What is stored about one job."""

import re
import secrets
import threading
import time
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["video", "image"]
Status = Literal["queued", "in_progress", "completed", "failed"]

ID_PATTERN = re.compile(r"(video|image)_[0-9a-f]{32}")


@dataclass(frozen=True)
class Job:
    id: str
    kind: Kind
    model: str  # as clients know it
    model_identity: str  # a digest that tells checkpoints of one name apart
    settings: dict[str, Any]  # complete, so that every attempt makes the same result; LoRAs go by their public names
    has_image: bool
    created_at: float
    warnings: list[str] = field(default_factory=list)
    idempotency_key: str | None = None
    request_digest: str = ""
    awaited: bool = False  # The client has no id, and waits on its connection for the result.
    status: Status = "queued"
    attempts: int = 0
    finished_at: float | None = None
    error_code: str | None = None
    error_message: str | None = None
    stored_bytes: int = 0
    # The result's width, height and num_frames. Some models say what they make only by making it.
    shape: dict[str, int] = field(default_factory=dict)


class Ids:
    """Ids sort by age, so a page of a list can start after a job that has been deleted since."""

    def __init__(self) -> None:
        self._last = 0
        self._lock = threading.Lock()

    def new(self, kind: Kind) -> str:
        with self._lock:
            self._last = max(self._last + 1, time.time_ns() // 1000)
            return f"{kind}_{self._last:014x}{secrets.token_hex(9)}"
