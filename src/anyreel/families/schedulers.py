"""A scheduler for one request, which shares no state with the last."""

from typing import Any


def fresh_scheduler(stored: Any, shift_option: str | None, flow_shift: float | None) -> Any:
    # That key would reset the values that a pipeline's constructor corrected, such as Stable Diffusion's offset.
    config = {name: value for name, value in stored.config.items() if name != "_use_default_values"}
    return type(stored).from_config(config | ({shift_option: flow_shift} if shift_option else {}))
