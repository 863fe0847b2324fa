"""LoRAs, matched to a checkpoint from their headers and merged into its weights as those are read."""

from anyreel.optimize.lora.adapters import Adapters, resolve_adapters
from anyreel.optimize.lora.spec import Spec, parse_spec

__all__ = ["Adapters", "Spec", "parse_spec", "resolve_adapters"]
