"""Match an adapter's tensors to a checkpoint's, from headers alone."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from anyreel.checkpoints import Component, WeightFile
from anyreel.checkpoints.headers import StoredTensor, read_header_and_metadata
from anyreel.checkpoints.naming import Naming, Place
from anyreel.errors import CheckpointError, UnsupportedError
from anyreel.optimize.lora.deltas import Delta
from anyreel.optimize.lora.keys import UNSUPPORTED, parse_key, spellings
from anyreel.optimize.lora.layers import Change, LayerError, changes_of, dense_delta, fitted
from anyreel.optimize.lora.merge import Changes
from anyreel.optimize.lora.scaling import Scaling

_WHOLE = "whole"
# Wan's text and image models of one size differ in this layer's inputs, and share their LoRAs all the same.
_WAN_INPUT = "patch_embedding.weight"


@dataclass
class Layer:
    """The tensors that an adapter has for one layer, and their keys, by role."""

    parts: dict[str, StoredTensor] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)


class AdapterFile:
    """An adapter's header. `layers` is by component, where None is the denoiser, and then by the file's names."""

    def __init__(self, file: WeightFile, components: Collection[str]) -> None:
        file.verify()
        tensors, metadata = read_header_and_metadata(file.source, file.path, file.size)
        self.file, self.keys, self.scaling = file, tuple(tensors), Scaling(file, metadata)
        self.layers: defaultdict[str | None, defaultdict[str, Layer]] = defaultdict(lambda: defaultdict(Layer))
        parsed = {name: parse_key(name, components) for name in tensors}
        if all(key.role is None for key in parsed.values()):
            held = f"whole weights, such as {self.keys[0]}" if tensors else "no tensors"
            raise CheckpointError(f"{file.name} is not a LoRA: it holds {held}. Give a whole model as transformer.")
        for name, key in parsed.items():
            layer, role = self.layers[key.component][key.layer], key.role or _WHOLE
            if role in layer.keys and role != UNSUPPORTED:
                raise UnsupportedError(
                    f"The LoRA {file.name} holds several adapters: it has both {layer.keys[role]} and {name}. "
                    "Save each to a file of its own."
                )
            layer.parts[role], layer.keys[role] = tensors[name], name

    def match(self, group: str | None, component: Component, model: str) -> tuple[Changes, set[str]]:
        """What the layers of one group change in `component` of `model`, and the keys that this uses."""
        naming = Naming(component.class_name, component.shapes)
        changes: defaultdict[str, list[tuple[Delta, Place]]] = defaultdict(list)
        used, problems = set[str](), list[str]()
        for name, layer in self.layers[group].items():
            for change in self._changes(group, component, name, layer):
                names = [spelling + ending for ending in change.endings for spelling in spellings(name)]
                places = next(filter(None, map(naming.places, names)), ())
                if not places:
                    if any(map(naming.is_in_absent_block, names)):
                        problems.append(f"{name} is in a block that the model lacks")
                elif (delta := fitted(change.delta, naming.shape(places))) is None:
                    if places[0].name == _WAN_INPUT and change.delta.shape[0] == naming.shape(places)[0]:
                        continue
                    shapes = (" × ".join(map(str, shape)) for shape in (change.delta.shape, naming.shape(places)))
                    problems.insert(0, "its {} is {} where the model's is {}".format(name, *shapes))
                else:
                    used.update(layer.keys[role] for role in change.roles)
                    for place in places:
                        changes[place.name].append((delta, place))
        if problems:
            more = f", and {len(problems) - 1} more of its layers do not fit" if len(problems) > 1 else ""
            raise CheckpointError(
                f"The LoRA {self.file.name} was made for another model, or another size of it, than the "
                f"{component.name} of {model}: {problems[0]}{more}. "
                "Use the LoRA's version for this model, or the model that its page names."
            )
        return {name: tuple(found) for name, found in changes.items()}, used

    def _changes(self, group: str | None, component: Component, name: str, layer: Layer) -> Iterable[Change]:
        parts: Mapping[str, StoredTensor] = {role: part for role, part in layer.parts.items() if role != _WHOLE}
        # A file that names no expert has one config, under the first one's name.
        owner = group or component.name.removesuffix("_2")
        try:
            changes = list(changes_of(parts, partial(self.scaling.factor, owner, name)))
        except LayerError as error:
            key = layer.keys.get(UNSUPPORTED, name)
            raise UnsupportedError(
                f"In the LoRA {self.file.name}, {key} {error}. Use a plain LoRA, or merge this one with the tool that "
                "trained it and give the result as transformer."
            ) from None
        if _WHOLE in layer.parts and "float" in layer.parts[_WHOLE].dtype:
            changes.append(Change(("",), dense_delta("set", layer.parts[_WHOLE]), frozenset([_WHOLE])))
        return changes
