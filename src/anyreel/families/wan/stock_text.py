"""Makes a stock Wan pipeline encode its prompts at their real length."""

import sys
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

_METHOD = "_get_t5_prompt_embeds"


def install(pipeline: Any) -> bool:
    """Whether the pipeline encodes as Wan's do, and so has been changed. Calling it again changes nothing."""
    if not getattr(getattr(type(pipeline), _METHOD, None), "__module__", "").startswith("diffusers.pipelines.wan."):
        return False
    # Unlike a closure, a partial follows a copy of the pipeline.
    return getattr(vars(pipeline).setdefault(_METHOD, partial(_encode, pipeline)), "func", None) is _encode


def _encode(
    pipeline: Any,
    prompt: str | list[str],
    num_videos_per_prompt: int = 1,
    max_sequence_length: int = 226,  # as stock's
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Stock masks the padding and zeroes it afterwards, so less of it gives the same."""
    stock = getattr(type(pipeline), _METHOD)
    prompts = map(sys.modules[stock.__module__].prompt_clean, [prompt] if isinstance(prompt, str) else prompt)
    tokens = pipeline.tokenizer(list(prompts), truncation=True, max_length=max_sequence_length).input_ids
    length = max(map(len, tokens))
    return F.pad(
        stock(pipeline, prompt, num_videos_per_prompt, length, *args, **kwargs), (0, 0, 0, max_sequence_length - length)
    )
