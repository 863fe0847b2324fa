"""The word-level tokenizer, the text encoder, and captions for training."""

import random

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from quality.prompts import COLOURS, DIRECTIONS, SHAPES, Scene

OTHER_WORDS = ("a", "an", "the", "moving", "moves", "going", "to")
TEXT_DIM = 64
_TOKENS = ("<pad>", "</s>", "<unk>", *OTHER_WORDS, *COLOURS, *SHAPES, *DIRECTIONS)


def build_tokenizer() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({token: index for index, token in enumerate(_TOKENS)}, unk_token="<unk>"))
    words.normalizer = normalizers.Lowercase()
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", model_max_length=512
    )


def build_text_encoder(seed: int) -> UMT5EncoderModel:
    """A seeded encoder that is never trained: random vectors already tell two dozen words apart."""
    torch.manual_seed(seed)
    config = UMT5Config(
        vocab_size=len(_TOKENS), d_model=TEXT_DIM, d_kv=32, num_heads=2, d_ff=128, num_layers=2, dropout_rate=0.0
    )
    encoder = UMT5EncoderModel(config).eval().requires_grad_(False)
    for name, weight in encoder.named_parameters():
        # Damp the layers, so that a word's own embedding outweighs its context.
        if name.endswith((".o.weight", ".wo.weight")):
            weight.mul_(0.3)
    return encoder


def random_caption(rng: random.Random, scene: Scene) -> str:
    """Mostly the plain prompt; sometimes empty, for guidance; sometimes reworded, incomplete or with a stray word."""
    kind = rng.random()
    if kind < 0.1:
        return ""
    if kind < 0.7:
        return scene.prompt
    verb = rng.choice(["moving", "moves", "going", "moving to the", ""])
    words = [rng.choice(["a", "an", "the", ""]), scene.colour, scene.shape, verb, scene.direction]
    words = [word for word in words if rng.random() > 0.1]
    if rng.random() < 0.4:
        words.insert(rng.randint(0, len(words)), "<unk>")
    return " ".join(words)
