"""Take a LoRA file's key apart: the component, the layer, and the tensor's role in changing that layer."""

import re
from collections.abc import Collection
from dataclasses import dataclass

_NAMED = r"(\.\w+)?"  # PEFT can leave the adapter's name in a key


def _factor(peft: str, kohya: str) -> str:
    return rf"\.lora_{peft}({_NAMED}\.weight)?|(\.lora_|[._]lora\.|\.lora_linear_layer\.|\.){kohya}\.weight"


UNSUPPORTED = "unsupported"
# By how a key ends; the first that fits.
_ROLES = {
    "down": _factor("A", "down"),
    "up": _factor("B", "up"),
    "up_bias": rf"\.lora_(B{_NAMED}|up)\.bias",
    "alpha": r"\.alpha",
    "diff": r"\.(diff|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
    "diff_m": r"\.diff_m",
    "dora_scale": r"\.dora_scale",
    "magnitude": rf"\.lora_magnitude_vector{_NAMED}(\.weight)?",
    **{role: rf"\.{role}{_NAMED}" for role in ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")},
    **{f"lokr_w{n}{part}": rf"\.lokr_w{n}{part}{_NAMED}" for n in "12" for part in ("", "_a", "_b")},
    UNSUPPORTED: r"\.((lora|hada|lokr|b?oft|ia3|vera)_\w+|on_input|[ab][12](?=\.weight)|reshape_weight)(\.\w+)*",
}
_ENDINGS = {role: re.compile(rf"(?:{ending})$") for role, ending in _ROLES.items()}

_WRAPPERS = re.compile(r"(base_model\.model\.|_orig_mod\.)*")
_DENOISER = re.compile(r"(model\.)?diffusion_model\.|(transformer|unet|pipe\.dit)\.|lora_(unet|transformer)_+|lycoris_")
_KOHYA_ENCODER = re.compile(r"lora_te(\d?)_")


@dataclass(frozen=True)
class Key:
    #: None for the denoiser, whichever that is.
    component: str | None
    layer: str
    #: None if it is an ordinary tensor's name, which `layer` then holds whole.
    role: str | None


def parse_key(key: str, components: Collection[str]) -> Key:
    """`components` are those that a key may name to tell them from the denoiser."""
    role = None
    for candidate, ending in _ENDINGS.items():
        if match := ending.search(key):
            key, role = key[: match.start()], candidate
            break
    key = _unwrapped(key)
    first, _, rest = key.partition(".")
    if first in components or re.fullmatch(r"text_encoder(_\d)?|transformer_2", first):
        return Key(first, _unwrapped(rest), role)
    if match := _KOHYA_ENCODER.match(key):
        name = "text_encoder" if match[1] in ("", "1") else f"text_encoder_{match[1]}"
        if name == "text_encoder_3" and name not in components:
            name = "text_encoder_2"  # kohya calls T5 the third encoder, even in FLUX, which has two
        return Key(name, key[match.end() :], role)
    if match := _DENOISER.match(key):
        key = _unwrapped(key[match.end() :])
    return Key(None, key, role)


def spellings(layer: str) -> list[str]:
    """The names that a layer may have in a checkpoint, likeliest first."""
    # Diffusers once kept LoRAs in the attention processor, and called CLIP's projections as it calls its own.
    direct = layer.replace(".processor.", ".")
    clip = re.sub(r"(?<=self_attn\.)to_(q|k|v|out)$", r"\1_proj", direct)
    # transformers has saved CLIP both with and without this prefix.
    bare = re.sub(r"^text_model[._]", "", clip)
    return list(
        dict.fromkeys([layer, direct, f"{direct}.0" if direct.endswith("to_out") else clip, bare, f"text_model.{bare}"])
    )


def _unwrapped(key: str) -> str:
    return _WRAPPERS.sub("", key, count=1)
