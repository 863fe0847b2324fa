"""The alpha that PEFT and Diffusers keep in a config, where other tools keep it in a tensor."""

import json
import math
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from anyreel.checkpoints import WeightFile
from anyreel.errors import UnsupportedError

_METADATA_KEY = "lora_adapter_metadata"
_PEFT_WEIGHTS, _PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# These change the base weights before training, so the saved factors alone are not what was learnt.
_RESIDUAL_STARTS = ("pissa", "olora", "corda", "loftq")


class Scaling:
    def __init__(self, file: WeightFile, metadata: Mapping[str, Any]) -> None:
        self._file = file
        folder, name = posixpath.split(file.path)
        self.config: dict[str, Any] = {}
        if _METADATA_KEY in metadata:
            try:
                self.config = dict(json.loads(metadata[_METADATA_KEY]))
            except (ValueError, TypeError) as error:
                raise file.source.damaged(file.path, f"its {_METADATA_KEY} is not a JSON object") from error
        elif name == _PEFT_WEIGHTS and _PEFT_CONFIG in file.source.files(folder):
            self.config = file.source.read_config(posixpath.join(folder, _PEFT_CONFIG))

    def factor(self, component: str, layer: str, rank: int | None) -> float:
        """What a layer's product is multiplied by. `component` is as the file names it."""
        prefix = f"{component}."
        config = self.config | {key.removeprefix(prefix): x for key, x in self.config.items() if key.startswith(prefix)}
        if config.get("fan_in_fan_out") or str(config.get("init_lora_weights")).startswith(_RESIDUAL_STARTS):
            raise UnsupportedError(
                f"The LoRA {self._file.name} was trained against transposed or altered base weights. "
                "Convert it to a plain LoRA with PEFT."
            )
        try:
            alpha = _for_layer(config.get("alpha_pattern"), layer, config.get("lora_alpha", config.get("alpha")))
            rank = rank or _for_layer(config.get("rank_pattern"), layer, config.get("r"))
            if alpha is None or rank is None:
                return 1.0
            return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else float(rank))
        except (ValueError, TypeError, AttributeError, ZeroDivisionError, re.error) as error:
            raise self._file.source.damaged(self._file.path, f"its alpha or rank is not valid ({error})") from error


def _for_layer(patterns: Mapping[str, Any] | None, layer: str, default: Any) -> Any:
    """As in PEFT, a pattern is a regular expression for the end of a layer's name."""
    return next((x for key, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", layer)), default)
