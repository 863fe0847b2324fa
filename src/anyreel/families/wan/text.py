"""Wan's first stage: prompts to UMT5 embeddings."""

import html
import re
from collections.abc import Sequence

import ftfy
import torch
from torch.nn import functional as F

from anyreel.checkpoints import Checkpoint, load_component, load_model
from anyreel.families.base import Execution, Monitor
from anyreel.families.loading import LoadProgress
from anyreel.families.prompts import cut_short
from anyreel.optimize.streaming import stream_weights


class TextEncoder:
    def __init__(self, checkpoint: Checkpoint, execution: Execution, progress: LoadProgress) -> None:
        self.device = execution.device.torch_device
        # UMT5's activations overflow float16.
        self.dtype = torch.float32 if execution.dtype == torch.float16 else execution.dtype
        self.tokenizer = load_component(checkpoint.components["tokenizer"])
        component = checkpoint.components["text_encoder"]
        if execution.stream_text_encoder:
            self.model = load_model(
                component, dtype=None, device=torch.device("cpu"), on_progress=progress.of(component)
            )
            stack = self.model.get_submodule("encoder")
            for layer in (*stack.get_submodule("block").children(), stack.get_submodule("final_layer_norm")):
                stream_weights(layer, self.device, self.dtype)
        else:
            self.model = load_model(component, dtype=self.dtype, device=self.device, on_progress=progress.of(component))

    def __call__(self, prompts: Sequence[str], length: int, monitor: Monitor) -> torch.Tensor:
        """Embeddings [prompts, length, width], zero past the end of each prompt."""
        cleaned = [_clean(prompt) for prompt in prompts]
        for prompt, ids in zip(cleaned, self.tokenizer(cleaned, verbose=False).input_ids, strict=True):
            if len(ids) > length:
                monitor.warn(cut_short(prompt, len(ids), length))
        # Padding is masked in the encoder and zeroed after it, so encoding only the real tokens is exact.
        tokens = self.tokenizer(cleaned, padding="longest", truncation=True, max_length=length, return_tensors="pt")
        table = self.model.get_parameter("encoder.embed_tokens.weight")
        embedded = table[tokens.input_ids.to(table.device)].to(self.device, self.dtype)
        mask = tokens.attention_mask.to(self.device)
        states = self.model(inputs_embeds=embedded, attention_mask=mask).last_hidden_state
        return F.pad(states.masked_fill(mask.unsqueeze(-1) == 0, 0), (0, 0, 0, length - states.shape[1]))


def _clean(prompt: str) -> str:
    """The text as Wan saw it in training: mojibake repaired, entities decoded, white space collapsed."""
    return re.sub(r"\s+", " ", html.unescape(html.unescape(ftfy.fix_text(prompt)))).strip()
