"""The global random generators."""

import random
import sys

import torch

from anyreel.errors import SettingsError
from anyreel.platforms import registry


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy (where torch has loaded it), the CPU and the devices of the current platform."""
    if not 0 <= seed < 2**64:
        raise SettingsError(f"The seed must be from 0 to 2**64 - 1, not {seed}.")
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    registry.current().seed(seed)
