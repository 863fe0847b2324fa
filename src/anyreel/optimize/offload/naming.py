"""Finds a model's blocks from the names of its tensors, so that a plan and a loader agree on them."""

import re
from collections import defaultdict
from collections.abc import Iterable

_LISTED = re.compile(r"(.+?\.\d+)\.")
_SINGLE_LAYER = 2  # tensors: a weight and a bias


def find_blocks(names: Iterable[str]) -> dict[str, list[str]]:
    """The outermost items of the model's lists that are more than one layer, each with its tensors' names."""
    blocks: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        if match := _LISTED.match(name):
            blocks[match[1]].append(name)
    return {path: tensors for path, tensors in blocks.items() if len(tensors) > _SINGLE_LAYER}
