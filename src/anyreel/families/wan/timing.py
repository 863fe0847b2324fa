"""Embeds each distinct timestep once, where every token has its own: the 5B's 27,000 tokens share two."""

from typing import Any

import torch

from anyreel.optimize.hooks import Hook, named_arguments


class DistinctTimesteps(Hook):
    """For the transformer's `condition_embedder`."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def around(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(module, args, kwargs)
        if (tokens := arguments.get("timestep_seq_len")) is None:
            return self.inner(*args, **kwargs)
        distinct, each = arguments["timestep"].view(-1, tokens).unique(return_inverse=True)
        embedded, projected, *prompts = self.inner(**arguments | {"timestep": distinct, "timestep_seq_len": None})
        return embedded[each], projected[each], *prompts
