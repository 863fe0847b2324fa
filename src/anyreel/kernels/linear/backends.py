"""The ways to multiply by 8-bit weights. All take the same `Weights`, and differ in speed and rounding alone."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from anyreel.errors import UnsupportedError
from anyreel.kernels import rowwise
from anyreel.kernels.linear import cpp, formats, onednn, triton_kernels
from anyreel.kernels.linear.formats import FNUZ, FP8, INT8, Weights, padded
from anyreel.kernels.linear.layers import Activation, activate
from anyreel.kernels.linear.triton_kernels import operand_dtype
from anyreel.kernels.protocol import Unavailable
from anyreel.kernels.self_check import PackageRequirement
from anyreel.kernels.triton_ops import DEVICE_TYPES
from anyreel.platforms import resolve_device

COMFY_KITCHEN = PackageRequirement("comfy-kitchen", "comfy_kitchen:int8_linear", "pip install comfy-kitchen")
# Long inputs are taken in parts, which bounds the unscaled sums: so many rows on a CPU, so many sums on a GPU.
_CPU_ROWS, _GPU_SUMS = 2048, 1 << 25
_SIDE = 32  # On some cards, cuBLAS has no 8-bit product for sides that are not multiples of this.


@dataclass(frozen=True)
class Backend:
    name: str
    #: Whether it adds neighbouring products in 16 bits, and so needs weights that were rounded as `narrow`.
    narrow: bool = False
    cpu_only: ClassVar[bool] = False
    #: Whether `pack` makes a copy that takes the place of the values.
    packs: ClassVar[bool] = False

    def takes(self, x: Tensor, weights: Weights) -> bool:
        """Whether it is worth trying. Only an accelerator's back ends are asked."""
        return True

    def pack(self, weights: Weights) -> onednn.PackedWeight | None:
        """A copy of the values in a layout of its own, if it needs one."""
        return None

    def multiply(self, x: Tensor, weights: Weights, activation: Activation) -> Tensor:
        """[rows, inputs] to [rows, outputs] in the same dtype, with the bias and the activation."""
        raise NotImplementedError

    def describe(self, device: torch.device, inputs: int, outputs: int, encoding: torch.dtype) -> str:
        """The kernel that a report names for such a layer."""
        return self.name


class Dequantize(Backend):
    """Leaves the input in floating point. That saves memory, not time."""

    def multiply(self, x: Tensor, weights: Weights, activation: Activation) -> Tensor:
        def widened(rows: slice) -> Tensor:
            return formats.widen(weights.bytes[rows], weights.encoding, weights.scale[rows] * weights.group**0.5)

        output = formats.widened_product(x, len(weights.bytes), widened, weights.bias, weights.group, weights.dtype)
        return activate(output.to(x.dtype), activation)


class Cpp(Backend):
    cpu_only = True

    def multiply(self, x: Tensor, weights: Weights, activation: Activation) -> Tensor:
        stored = weights.bytes, weights.scale, weights.row_sums, weights.bias
        return activate(cpp.int8_linear(cpp.readable(x), weights.group, *stored).to(x.dtype), activation)


@dataclass(frozen=True)
class Onednn(Backend):
    native_bf16: bool = False
    rounds_in_cpp: bool = False
    cpu_only = packs = True

    def pack(self, weights: Weights) -> onednn.PackedWeight:
        # A worker is given the back end that suits the machine which planned the run.
        if not self.narrow and onednn.int8_sums(resolve_device("cpu")) != "wide":
            raise UnsupportedError(
                "int8 was planned for a CPU with VNNI, and its sums would overflow on this one. "
                "Run anyreel on the cluster's oldest CPU, or leave quantize out."
            )
        return onednn.PackedWeight(weights.bytes, weights.scale)

    def multiply(self, x: Tensor, weights: Weights, activation: Activation) -> Tensor:
        if not torch.compiler.is_compiling() and len(x) > _CPU_ROWS:
            output = x.new_empty((len(x), len(weights.scale)))
            for part, place in zip(x.split(_CPU_ROWS), output.split(_CPU_ROWS), strict=True):
                place.copy_(self.multiply(part, weights, activation))
            return output
        if x.is_meta:  # Meta weights cannot be packed, and the C++ product takes the same temporaries.
            return Cpp(self.name).multiply(x, weights, activation)
        assert weights.packed is not None
        dtype = torch.bfloat16 if self.native_bf16 and x.dtype == torch.bfloat16 else torch.float32
        if self.rounds_in_cpp:
            integers, scale = cpp.rounded(cpp.readable(x), weights.group)
        else:
            integers, scale = formats.round_rows(x.to(dtype), INT8, weights.group)
            integers = integers.view(torch.uint8).bitwise_xor_(128)
        steps = rowwise.FusedOps(row_scale=scale[:, None], bias=weights.bias, activation=activation)
        return rowwise.apply(weights.packed.multiply(integers, None, dtype), steps, x.dtype, inplace=True)


@dataclass(frozen=True)
class Triton(Backend):
    """Two launches: the rounding, and the product with the scales, the bias and the activation in its epilogue."""

    columns: int = 128  # of a tile

    def takes(self, x: Tensor, weights: Weights) -> bool:
        if weights.encoding == INT8:
            return triton_kernels.INT8_PRODUCT.serves(x)
        return _has_fp8(x) and triton_kernels.FP8_PRODUCT.serves(x)

    def multiply(self, x: Tensor, weights: Weights, activation: Activation) -> Tensor:
        rounded, row_scales, values, scale = _operands(x, weights)
        output = x.new_empty((len(x), len(values)))
        tile = triton_kernels.tile_on(x.device, self.columns, values.shape[1])
        product = triton_kernels.INT8_PRODUCT if weights.encoding == INT8 else triton_kernels.FP8_PRODUCT
        product(rounded, values, row_scales, scale, weights.bias, activation, output, [*tile])
        return output


class IntMm(Backend):
    """The vendor's int8 product, whose int32 sums go through memory."""

    def takes(self, x: Tensor, weights: Weights) -> bool:
        return weights.encoding == INT8 and (x.is_meta or x.device.type in DEVICE_TYPES)

    def multiply(self, x: Tensor, weights: Weights, activation: Activation) -> Tensor:
        rounded, row_scales, values, scale = _operands(x, weights)
        output, values = x.new_empty((len(x), len(values))), padded(values, 1, _SIDE)
        step = max(1024, _GPU_SUMS // len(values) // 1024 * 1024)
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            place = output[rows]
            sums = self.sums(padded(rounded[rows], 1, _SIDE), values)[: len(place), : len(scale)]
            triton_kernels.rescale(sums, row_scales[rows], scale, weights.bias, activation, place)
        return output

    def sums(self, rounded: Tensor, values: Tensor) -> Tensor:
        return torch._int_mm(rounded, values.T)


class ScaledMm(IntMm):
    """The vendor's fp8 product with scales of one, and ours afterwards. On Ada that is the only fast one."""

    def takes(self, x: Tensor, weights: Weights) -> bool:
        return weights.encoding != INT8 and _has_fp8(x)

    def sums(self, rounded: Tensor, values: Tensor) -> Tensor:
        one = rounded.new_ones((), dtype=torch.float32)
        return torch._scaled_mm(rounded, values.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


class ScaledMmByRow(Backend):
    """The vendor's fp8 product with the scales and the bias in its epilogue, which writes bfloat16 alone."""

    def takes(self, x: Tensor, weights: Weights) -> bool:
        fits = x.dtype == weights.dtype == torch.bfloat16 and len(weights.scale) % 16 == 0
        return fits and weights.encoding != INT8 and _has_fp8(x)

    def multiply(self, x: Tensor, weights: Weights, activation: Activation) -> Tensor:
        rounded, row_scales, values, scale = _operands(x, weights)
        operands = rounded, values.T, row_scales[:, None], scale[None], weights.bias
        return activate(torch._scaled_mm(*operands, out_dtype=x.dtype, use_fast_accum=True), activation)


class ComfyKitchen(Backend):
    def takes(self, x: Tensor, weights: Weights) -> bool:
        fits = weights.encoding == INT8 and x.shape[1] == weights.bytes.shape[1] and x.device.type in DEVICE_TYPES
        return fits and not isinstance(COMFY_KITCHEN.entry, Unavailable)

    def multiply(self, x: Tensor, weights: Weights, activation: Activation) -> Tensor:
        rotation = {"convrot": True, "convrot_groupsize": weights.group} if weights.group > 1 else {}
        output = COMFY_KITCHEN.entry(x, weights.bytes, weights.scale, weights.bias, out_dtype=x.dtype, **rotation)
        return activate(output, activation)


def _has_fp8(x: Tensor) -> bool:
    return x.is_meta or (x.device.type in DEVICE_TYPES and resolve_device(x.device).supports.fp8)


def _operands(x: Tensor, weights: Weights) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rounded input and the weights as the device's matrix units take them, each with its scales."""
    own = operand_dtype(weights.encoding, x.device)
    inputs = INT8 if own == INT8 else operand_dtype(FP8, x.device)
    scale = 2 * weights.scale if own in FNUZ.values() else weights.scale
    return *triton_kernels.round_rows(x, inputs, weights.group), weights.bytes.view(own), scale


DEQUANTIZE = Dequantize("dequantize")
#: In the order of preference, where times are too close to tell.
FOR_ACCELERATORS = (
    Triton("triton 128×128"),
    Triton("triton 128×256", columns=256),
    ComfyKitchen("comfy_kitchen"),
    ScaledMmByRow("scaled_mm by row"),
    ScaledMm("scaled_mm"),
    IntMm("int_mm"),
    DEQUANTIZE,
)
