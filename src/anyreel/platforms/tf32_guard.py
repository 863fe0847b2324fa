"""A guard for TF32, which torch controls through an old and a new API.

The two share some state and keep some apart. Once they disagree, the old getters raise. A setting of the new API
may also be "none", in which case its getter shows the parent's value. So neither can simply be read and written back.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import product
from typing import Any, NamedTuple

import torch

from anyreel.platforms.switches import Switch

_Setting = tuple[str, str]  # A backend and an operation.

_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_MATMUL = (("cuda", "matmul"), ("mkldnn", "matmul"))
_CUDNN = (("cuda", "conv"), ("cuda", "rnn"))


class _State(NamedTuple):
    own: dict[_Setting, str]
    old_matmul: str
    old_cudnn: bool


def tf32(enabled: bool) -> AbstractContextManager[None]:
    """Allow or forbid TF32 in fp32 matrix products and convolutions on GPUs. It nests, and is process-wide."""
    return _TF32.scope(enabled)


def _save() -> _State:
    own = _own_values()
    old_matmul = _read_old(torch.get_float32_matmul_precision, _MATMUL)
    return _State(own, old_matmul, _read_old(lambda: torch.backends.cudnn.allow_tf32, _CUDNN))


def _restore(state: _State) -> None:
    torch.set_float32_matmul_precision(state.old_matmul)
    torch.backends.cudnn.allow_tf32 = state.old_cudnn
    _write(state.own)


def _turn(enabled: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = enabled  # The old setters keep the old getters working.
    torch.backends.cudnn.allow_tf32 = enabled
    _write(dict.fromkeys((_MATMUL[0], *_CUDNN), "tf32" if enabled else "ieee") | {_MATMUL[1]: "ieee"})


_TF32 = Switch(_save, _restore, _turn)


def _own_values() -> dict[_Setting, str]:
    """Each setting's own value, with "none" where it follows its parent."""
    shown = {setting: _read(setting) for setting in (*_PARENTS, *_MATMUL, *_CUDNN)}
    own = {}
    for setting in shown:
        value = _read(setting)
        # cuDNN starts in a state that no setter accepts: TF32 unless a parent says otherwise.
        own[setting] = "none" if value != shown[setting] else value
        if setting in _PARENTS:
            _write({setting: "none"})
    _write(own)
    return own


def _read_old(getter: Callable[[], Any], settings: tuple[_Setting, ...]) -> Any:
    """The old API's hidden value, found by changing the new settings until they agree with it."""
    for values in product(("ieee", "tf32"), repeat=len(settings)):
        with suppress(RuntimeError):
            return getter()
        _write(dict(zip(settings, values, strict=True)))
    return getter()


def _read(setting: _Setting) -> str:
    return torch._C._get_fp32_precision_getter(*setting)


def _write(values: dict[_Setting, str]) -> None:
    # `torch.backends.mkldnn.fp32_precision` writes the generic setting, so the attributes cannot reach them all.
    for setting, value in values.items():
        torch._C._set_fp32_precision_setter(*setting, value)
