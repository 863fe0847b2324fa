"""All that is specific to a model: defaults, size rules, token layout and stages."""

from anyreel.checkpoints import Checkpoint
from anyreel.families.base import Family
from anyreel.families.generic.family import GenericFamily
from anyreel.families.wan.family import WanFamily


def family_of(checkpoint: Checkpoint) -> Family:
    """Decided by the checkpoint's configs, never by its name."""
    return WanFamily(checkpoint) if WanFamily.recognises(checkpoint) else GenericFamily(checkpoint)
