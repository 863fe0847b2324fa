"""Laser attention on Ascend. Given shapes other than its own it returns wrong numbers or hangs, and raises nothing."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from anyreel.kernels.protocol import Needs
from anyreel.kernels.registry import AttentionProblem
from anyreel.kernels.requirements import Hardware, Package
from anyreel.kernels.vendors.base import HALF, VendorKernel

_CHANNELS = 128
_TOKEN_MULTIPLE = 256
_FEWEST_TOKENS = 2048
_NO_PADDING = 2**31 - 1


class Laser(VendorKernel):
    automatic = False  # it keeps scores and weights in fp16 whatever the dtype, so it is not exact
    needs = Needs(device_types=("npu",), dtypes=HALF, head_dims=range(1, _CHANNELS + 1))
    hardware = (Hardware("ascend"),)
    package = Package(
        modules=("sgl_kernel_npu.operators.attention",),
        attribute="la",
        distribution="sgl-kernel-npu",
        install="build a current sgl-project/sgl-kernel-npu",
    )
    test_tokens = _FEWEST_TOKENS + 22

    def limit(self, problem: AttentionProblem) -> str | None:
        if problem.queries != problem.keys or problem.keys < _FEWEST_TOKENS:
            return (
                f"it takes as many queries as keys, and {_FEWEST_TOKENS} or more, "
                f"not {problem.queries} and {problem.keys}"
            )
        return None

    def variant(self, problem: AttentionProblem) -> str:
        return "fp16"

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        _, tokens, heads, head_dim = q.shape
        padding = -tokens % _TOKEN_MULTIPLE

        def prepared(x: Tensor) -> Tensor:
            return pad(x.transpose(1, 2).half(), (0, _CHANNELS - head_dim, 0, padding)).contiguous()

        # It stores q·k in fp16 before scaling, so q takes the scale. Powers of two bring bf16 into fp16's range.
        k_unit, v_unit = _power_of_two(k), _power_of_two(v)
        _, out = self.package.entry(
            prepared(q * (k_unit * scale)),
            prepared(k / k_unit),
            prepared(v / v_unit),
            scale_value=1.0,
            head_num=heads,
            input_layout="BNSD",
            pre_tokens=padding or _NO_PADDING,  # the number of keys at the end to ignore
        )
        return out[:, :, :tokens, :head_dim].transpose(1, 2) * v_unit, None


def _power_of_two(x: Tensor) -> Tensor:
    """One near each head's largest magnitude, float32 [batch, 1, heads, 1]."""
    largest: Tensor = torch.linalg.vector_norm(x, math.inf, (1, 3), keepdim=True).float()
    return largest.clamp_min(1e-30).log2().floor().exp2()


LASER = Laser()
