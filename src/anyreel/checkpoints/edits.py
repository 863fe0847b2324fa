"""Changes that are made to a component's tensors as they are read, such as a LoRA's."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Edit(Protocol):
    @property
    def fingerprint(self) -> str:
        """Equal for edits that do the same."""

    @property
    def names(self) -> Collection[str]:
        """The tensors that it changes."""

    def fetch(self) -> None:
        """Bring what it needs to this machine."""

    def editor(self, name: str) -> "Callable[[Tensor, int], None]":
        """A function that changes, in place, float32 rows [count, columns] of a tensor, given the first's index."""
