"""What anyreel knows about models that run through their own Diffusers pipeline. Nothing here imports torch."""

from anyreel.families.profiles.known import PROFILES
from anyreel.families.profiles.profile import Profile

__all__ = ["PROFILES", "Profile", "profile_of"]


def profile_of(transformer_class: str) -> Profile | None:
    return next((profile for profile in PROFILES if profile.transformer == transformer_class), None)
