"""How quantities are spelled in messages and reports, and warnings that are worth giving only once."""

import logging
from functools import lru_cache

logger = logging.getLogger(__name__)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{2 if size < 1e10 else 1}f} GB"


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning("%s", message)
