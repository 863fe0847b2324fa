"""AMD's AITER: its FlashAttention and its SageAttention. Both compile on first use, so they run only when named."""

from dataclasses import replace

from torch import Tensor

from anyreel.kernels.protocol import Needs
from anyreel.kernels.requirements import Hardware, Package
from anyreel.kernels.vendors.base import HALF, VendorKernel, output_and_lse


class Aiter(VendorKernel):
    automatic = False
    needs = Needs(device_types=("cuda",), dtypes=HALF, head_dims=range(1, 257), features=("lse",))
    hardware = (Hardware("rocm"),)
    package = Package(
        modules=("aiter",),
        attribute="flash_attn_func",
        distribution="amd-aiter",
        version="0.1.5",
        install="build a current ROCm/aiter",
    )

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        return output_and_lse(self.package.entry(q, k, v, softmax_scale=scale, return_lse=return_lse))


class AiterSage(VendorKernel):
    automatic = False
    needs = Needs(device_types=("cuda",), dtypes=HALF, head_dims=(64, 128), precisions=("int8",))
    hardware = (Hardware("rocm"),)
    package = replace(
        Aiter.package, modules=("aiter.ops.triton.attention.fav3_sage",), attribute="fav3_sage_wrapper_func"
    )

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        return self.package.entry(q.contiguous(), k.contiguous(), v.contiguous(), softmax_scale=scale), None


AITER = Aiter()
AITER_SAGE = AiterSage()
