"""The LoRAs that the operator named. Clients choose among their names, and never give or see a path."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from anyreel.errors import SettingsError
from anyreel.optimize.lora import Spec, parse_spec
from anyreel.server.replies import Lora

_NAME = re.compile(r"[\w.-]+")
_CHOICE = re.compile(rf"({_NAME.pattern})(?::(-?[0-9]{{0,3}}\.?[0-9]+))?")
_NONE = "It offers none; its operator can with --offer-lora."


class Loras:
    def __init__(self, defaults: Sequence[str], offered: Sequence[str]) -> None:
        """`defaults` are those of `lora`, named after their files; `offered` are each NAME=PATH_OR_ID[:STRENGTH]."""
        self._specs: dict[str, Spec] = {}
        self._spellings: dict[str, str] = {}
        for text in defaults:
            spec = parse_spec(text)
            name = "-".join(_NAME.findall(PurePath(spec.location).name.removesuffix(".safetensors"))) or "lora"
            # The two experts' files often differ in their folders alone.
            name = f"{name}-{len(self._specs) + 1}" if name in self._specs else name
            self._specs[name], self._spellings[name] = spec, text
        self.defaults = list(self._specs)
        for entry in offered:
            name, _, text = entry.partition("=")
            if not (text and _NAME.fullmatch(name)):
                raise SettingsError(
                    f"Invalid --offer-lora {entry!r}: it should be NAME=PATH_OR_ID[:STRENGTH], "
                    "with a name of letters, digits, dots and dashes."
                )
            if name in self._specs:
                raise SettingsError(f"Two LoRAs are named {name}. Give --offer-lora another name.")
            self._specs[name], self._spellings[name] = parse_spec(text), text

    @property
    def names_by_location(self) -> dict[str, str]:
        return {spec.location: name for name, spec in self._specs.items()}

    def describe(self) -> list[Lora]:
        specs = self._specs.items()
        return [Lora(name=name, strength=spec.strength, default=name in self.defaults) for name, spec in specs]

    def resolve(self, choices: Sequence[str]) -> list[str]:
        """Each NAME[:STRENGTH] as the `lora` setting spells it."""
        resolved = []
        for choice in choices:
            if (match := _CHOICE.fullmatch(choice)) is None or (spec := self._specs.get(match[1])) is None:
                offers = f"It offers {', '.join(self._specs)}, each as NAME[:STRENGTH]."
                raise SettingsError(f"This server has no LoRA {choice[:100]!r}. {offers if self._specs else _NONE}")
            strength, expert = float(match[2] or spec.strength), f":{spec.expert}" if spec.expert else ""
            # A tuned config knows its LoRAs by the operator's spelling.
            same = strength == spec.strength
            resolved.append(self._spellings[match[1]] if same else f"{spec.location}:{strength}{expert}")
        return resolved
