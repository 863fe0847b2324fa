"""Seeded random weights that keep a network's activations near unit size."""

import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch

_DRAWS = 1 << 16
# Layers whose scale is not the usual 1/sqrt(inputs), by the end of their name.
_GAINS = {
    # T5 leaves out attention's division by sqrt(64), and makes up for it in the queries' weights.
    "SelfAttention.q.weight": 1 / 8,
    # Modulation stays near the identity and the gates stay well away from zero.
    "time_proj.weight": 1 / 2,
    # Most pixels fall inside the decoder's clamp to [-1, 1].
    "decoder.conv_out.weight": 1 / 2,
}
_UNIT_TABLES = ("shared.weight", "relative_attention_bias.weight")


def random_weight(name: str, shape: Sequence[int], dtype: torch.dtype, seed: int) -> torch.Tensor:
    """The values depend on the name, shape and seed alone, so a shallow model is the start of a deep one."""
    mean, deviation = _distribution(name, shape)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    # Picking among normal draws is several times cheaper than drawing billions of them.
    draws = torch.from_numpy(mean + deviation * _standard_normals(generator)).to(dtype)
    # NumPy has no bfloat16, so the picking is done on the bits.
    bits = draws.view({2: torch.int16, 4: torch.int32}[dtype.itemsize]).numpy()
    values = np.empty(math.prod(shape), bits.dtype)
    for start in range(0, values.size, _DRAWS):
        part = values[start : start + _DRAWS]
        picks = generator.bit_generator.random_raw(-(-part.size // 4)).view(np.uint16)[: part.size]
        bits.take(picks, out=part, mode="wrap")
    return torch.from_numpy(values).view(dtype).reshape(tuple(shape))


def _standard_normals(generator: np.random.Generator) -> np.ndarray:
    # Mirrored, since any mean left in the draws would add up over a layer's thousands of inputs.
    half = generator.standard_normal(_DRAWS // 2)
    return np.concatenate([half, -half])


def _distribution(name: str, shape: Sequence[int]) -> tuple[float, float]:
    if name.endswith(".bias"):
        return 0, 0.02
    if name.endswith("gamma") or len(shape) == 1:  # A norm's gain.
        return 1, 0.1
    if name.endswith("scale_shift_table"):
        return 0, 0.2
    if name.endswith(_UNIT_TABLES):
        return 0, 1
    gain = next((gain for ending, gain in _GAINS.items() if name.endswith(ending)), 1)
    return 0, gain / math.sqrt(math.prod(shape[1:]))
