"""The values of the `quantize` setting. Imports no torch."""

from anyreel.errors import SettingsError, suggest

# Scales included, where there is one for each group of weights. One for each row is too little to count.
BYTES_PER_WEIGHT = {"int8": 1.0, "int4": 0.625, "fp8": 1.0, "nvfp4": 0.5625}


def check_quantize(name: str | None) -> str | None:
    """The name as the rest of anyreel spells it, and None for "none"."""
    if name is None or (known := name.lower()) == "none":
        return None
    if known not in BYTES_PER_WEIGHT:
        raise SettingsError(f"Unknown quantize {name!r}. {suggest(name, ['none', *BYTES_PER_WEIGHT])}")
    return known
