"""The speeds that anyreel is held to, and where each applies."""

from collections.abc import Collection

import torch

from benchmarks.harness import Comparison, Timing

PEAK = "peak"
# "Does not lose", less what two runs of the same code differ by.
_LEVEL = 0.95
_METHODS = {"vsa": {"dense": 3.5}, "sla": {"dense": 6.0}, "int8": {"dense": 1.5}}
_BLOCK = {
    "anyreel": {"Diffusers": 3.6, "OpenVINO": 2.1},
    "anyreel int8": {"Diffusers": 5.3},
    "anyreel int8+vsa": {"Diffusers": 10.0},
}


def targets(case: str, comparison: Comparison, timing: Timing, flags: Collection[str]) -> dict[str, float]:
    """The least ratio to each peer, or share of PEAK, for this contender of ours on a CPU with these flags."""
    if not comparison.is_full_size:
        return {}
    isa = timing.kernel.variant if timing.kernel else ""
    # With AMX, bfloat16 is left to SDPA.
    has_bf16_units = "avx512_bf16" in flags and "amx_bf16" not in flags
    on_bf16_units = comparison.dtype == torch.bfloat16 and has_bf16_units and isa in ("avx512_bf16", "avx512_vnni")
    if case == "linear":
        return {}
    if case == "text":
        return {"Diffusers": 5.0}
    if case == "small":
        return {"Diffusers": _LEVEL}
    if case == "methods":
        return _METHODS.get(timing.name, {}) if isa.startswith("avx512") else {}
    if case == "shapes":
        return {"SDPA": _LEVEL}
    if case == "decode":
        return {"Diffusers": 2.5} if comparison.dtype == torch.bfloat16 and "avx512_bf16" in flags else {}
    if case == "block":
        return _BLOCK.get(timing.name, {}) if on_bf16_units else {}
    if on_bf16_units:
        return {"SDPA": 4.0, PEAK: 0.7}
    if isa == "avx512" and comparison.dtype == torch.float32:
        return {"SDPA": 1.8}
    return {PEAK: 0.7} if isa == "avx2" else {}
