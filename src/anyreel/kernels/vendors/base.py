"""What all the adapters share."""

from abc import abstractmethod

import torch
from torch import Tensor

from anyreel.kernels.numerics import without_autocast
from anyreel.kernels.self_check import CheckedKernel
from anyreel.kernels.tables import BlockTable

HALF = ("bfloat16", "float16")
_ALIGNMENT = 16  # bytes; the kernels load vectors of this size and do not check


class VendorKernel(CheckedKernel):
    @abstractmethod
    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Call `package.entry`. The inputs are aligned, with adjacent channels, and the scale is positive.

        Returns the output [batch, queries, heads, head_dim] in any dtype and, if asked for, the log-sum-exp in the
        vendors' order, [batch, heads, queries].
        """

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        key_bias: Tensor | None,
        table: BlockTable | None,
        precision: str,
        return_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        if scale <= 0:  # the kernels scale after taking each row's maximum
            q, scale = q * (-1 if scale else 0), -scale or 1.0
        # Some launch on the current device, and SageAttention changes it. Autocast would alter their own PyTorch code.
        with torch.accelerator.device_index(q.device.index), without_autocast(q.device):
            out, lse = self.call(_aligned(q), _aligned(k), _aligned(v), scale, precision, return_lse)
        return out.to(q.dtype), lse.mT.float() if return_lse and lse is not None else None


def output_and_lse(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, Tensor | None]:
    """Whether the output comes alone or first in a tuple depends on the arguments and on the vendor's version."""
    return (result, None) if isinstance(result, Tensor) else (result[0], result[1])


def heads_first(x: Tensor) -> Tensor:
    """A contiguous copy as [batch, heads, tokens, head_dim], which the vendor may overwrite."""
    return x.transpose(1, 2).clone(memory_format=torch.contiguous_format)


def _aligned(x: Tensor) -> Tensor:
    steps = [stride * x.itemsize for stride in x.stride()[:3]]
    fits = x.stride(3) == 1 and all(steps) and not any(offset % _ALIGNMENT for offset in (x.data_ptr(), *steps))
    return x if fits else x.clone(memory_format=torch.contiguous_format)
