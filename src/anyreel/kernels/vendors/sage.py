"""SageAttention 2 and 3, and FastVideo's variant of 3 for weights that were trained with NVFP4 attention."""

import math

from torch import Tensor

from anyreel.kernels.protocol import Needs
from anyreel.kernels.requirements import Hardware, Package
from anyreel.kernels.vendors.base import HALF, VendorKernel, heads_first, output_and_lse


class Sage2(VendorKernel):
    needs = Needs(device_types=("cuda",), dtypes=HALF, head_dims=range(1, 129), precisions=("int8",), features=("lse",))
    hardware = (Hardware("cuda", architectures=("sm80", "sm86", "sm89", "sm90", "sm120", "sm121")),)
    package = Package(
        modules=("sageattention",),
        attribute="sageattn",
        distribution="sageattention",
        version="2.1.1",
        install="build it from thu-ml/SageAttention",
    )

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        return output_and_lse(self.package.entry(q, k, v, tensor_layout="NHD", sm_scale=scale, return_lse=return_lse))


class Sage3(VendorKernel):
    needs = Needs(device_types=("cuda",), dtypes=HALF, head_dims=(64, 128), precisions=("fp4",))
    hardware = (Hardware("cuda", architectures=("sm100", "sm120", "sm121")),)
    package = Package(
        modules=("sageattn3",),
        attribute="sageattn3_blackwell",
        distribution="sageattn3",
        version="1.0.0",
        install="build the sageattention3_blackwell folder of thu-ml/SageAttention with CUDA 12.8 or later",
    )

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        # It swallows any scale and uses head_dim^-½, so the difference goes into q. It also centres k in place.
        q = heads_first(q).mul_(scale * math.sqrt(q.shape[3]))
        return self.package.entry(q, heads_first(k), heads_first(v)).transpose(1, 2), None


class QatInfer(VendorKernel):
    automatic = False  # it drops the centring and rescaling that ordinary weights need
    needs = Needs(device_types=("cuda",), dtypes=HALF, head_dims=(64, 128), precisions=("fp4",))
    hardware = (Hardware("cuda", architectures=("sm120", "sm121")),)
    package = Package(
        modules=("attn_qat_infer",),
        attribute="sageattn_blackwell",
        distribution="fastvideo-kernel",
        install="build the fastvideo-kernel folder of hao-ai-lab/FastVideo on this GPU",
    )

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        out = self.package.entry(heads_first(q), heads_first(k), heads_first(v), sm_scale=scale)
        return out.transpose(1, 2), None


SAGE2 = Sage2()
SAGE3 = Sage3()
QAT_INFER = QatInfer()
