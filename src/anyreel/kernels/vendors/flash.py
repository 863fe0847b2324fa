"""FlashAttention 2, 3 and 4."""

import torch
from torch import Tensor

from anyreel.kernels.protocol import Kernel, Needs, Unavailable
from anyreel.kernels.registry import AttentionProblem
from anyreel.kernels.requirements import Hardware, Package
from anyreel.kernels.selection import load_kernel, unavailability
from anyreel.kernels.tables import BlockTable
from anyreel.kernels.vendors.base import HALF, VendorKernel, output_and_lse
from anyreel.messages import dtype_name

_FP8 = torch.float8_e4m3fn


class Flash2(VendorKernel):
    needs = Needs(device_types=("cuda",), dtypes=HALF, head_dims=range(1, 257), features=("lse",))
    hardware = (Hardware("cuda", since=(8, 0)), Hardware("rocm"))
    package = Package(
        modules=("flash_attn",),
        attribute="flash_attn_func",
        distribution="flash-attn",
        version="2.6.3",
        install="pip install flash-attn --no-build-isolation",
    )

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        # Without dropout, `return_attn_probs` yields the log-sum-exp and no probabilities.
        return output_and_lse(self.package.entry(q, k, v, softmax_scale=scale, return_attn_probs=return_lse))


class Flash3(VendorKernel):
    needs = Needs(
        device_types=("cuda",), dtypes=HALF, head_dims=range(8, 257, 8), precisions=("native", "fp8"), features=("lse",)
    )
    hardware = (Hardware("cuda", architectures=("sm90",)),)
    package = Package(
        modules=("flash_attn_3.flash_attn_interface", "flash_attn_interface"),
        attribute="flash_attn_func",
        distribution="flash-attn-3",
        version="3.0.0b1",
        install="build the hopper folder of Dao-AILab/flash-attention",
    )

    def limit(self, problem: AttentionProblem) -> str | None:
        if problem.precision == "fp8" and problem.head_dim % 16:
            return f"in fp8 it takes head sizes in steps of 16, not {problem.head_dim}"
        return None

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        # Early builds carry the same version number, lack this argument and always return the log-sum-exp.
        options = {"softmax_scale": scale} | ({"return_attn_probs": True} if return_lse else {})
        if precision == "native":
            return output_and_lse(self.package.entry(q, k, v, **options))
        centre = k.mean(1, keepdim=True, dtype=torch.float32)
        (q8, q_step), (k8, k_step), (v8, v_step) = _to_fp8(q), _to_fp8(k - centre), _to_fp8(v)
        result = self.package.entry(q8, k8, v8, q_descale=q_step, k_descale=k_step, v_descale=v_step, **options)
        out, lse = output_and_lse(result)
        return out, lse + (q * centre).sum(-1).mT * scale if return_lse and lse is not None else None


def _to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and the float32 scale of each batch item and head, which is the finest that the kernel takes."""
    step = x.abs().amax((1, 3)).float().clamp_min(1e-30) / torch.finfo(_FP8).max
    return (x / step[:, None, :, None]).to(_FP8, memory_format=torch.contiguous_format), step


class Flash4(VendorKernel):
    automatic = False  # a beta that compiles on first use
    needs = Needs(device_types=("cuda",), dtypes=HALF, head_dims=range(8, 257, 8), features=("lse",))
    hardware = (Hardware("cuda", since=(8, 0)),)
    package = Package(
        modules=("flash_attn.cute",),
        attribute="flash_attn_func",
        distribution="flash-attn-4",
        version="4.0.0b4",
        install="pip install --pre flash-attn-4",
    )

    def call(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str, return_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        return output_and_lse(self.package.entry(q, k, v, softmax_scale=scale, return_lse=return_lse))


class BestFlash(Kernel):
    """The first FlashAttention that can run the problem. Its variant says which."""

    automatic = False  # `auto` tries the members itself
    members = ("flash3", "flash2")
    needs = Needs(
        device_types=("cuda",), dtypes=HALF, head_dims=range(1, 257), precisions=("native", "fp8"), features=("lse",)
    )

    def unavailable(self, device: str) -> Unavailable | None:
        missing = {name: why for name in self.members if (why := unavailability(name, device))}
        if len(missing) < len(self.members):
            return None
        reasons = "; ".join(f"{name}: {why.reason}" for name, why in missing.items())
        return Unavailable(reasons, missing[self.members[-1]].fix)

    def refusal(self, problem: AttentionProblem) -> str | None:
        if reason := self.needs.mismatch(problem):
            return reason
        if self.variant(problem):
            return None
        return "; ".join(f"{name}: {self._obstacle(name, problem)}" for name in self.members)

    def variant(self, problem: AttentionProblem) -> str:
        return next((name for name in self.members if self._obstacle(name, problem) is None), "")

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
        (batch, queries, heads, head_dim), dtype = q.shape, dtype_name(q.dtype)
        problem = AttentionProblem(
            str(q.device), dtype, batch, heads, queries, k.shape[1], head_dim, precision, lse=return_lse
        )
        return load_kernel(self.variant(problem)).run(
            q, k, v, scale=scale, key_bias=key_bias, table=table, precision=precision, return_lse=return_lse
        )

    @staticmethod
    def _obstacle(name: str, problem: AttentionProblem) -> str | None:
        missing = unavailability(name, problem.device)
        return missing.reason if missing else load_kernel(name).refusal(problem)


FLASH = BestFlash()
FLASH2 = Flash2()
FLASH3 = Flash3()
FLASH4 = Flash4()
