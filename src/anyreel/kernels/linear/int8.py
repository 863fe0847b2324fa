"""int8 weights with a scale for each output channel, and int8 activations with a scale for each token."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Self

import torch
from torch import Tensor

from anyreel.kernels.linear import onednn
from anyreel.kernels.linear.frozen import padded
from anyreel.kernels.linear.rotated import RotatedLinear, as_bits
from anyreel.platforms import Device

logger = logging.getLogger(__name__)

ONEDNN, ONEDNN_NARROW, INT_MM, DEQUANTIZE = "onednn int8", "onednn int8 without VNNI", "int_mm", RotatedLinear.kernel
_LEAST_SCALE = 1e-30
# Longer inputs are taken in parts, which bounds the float32 copies made on the way.
_CPU_ROWS, _GPU_ROWS = 2048, 16384


def choose_kernel(device: Device) -> str:
    if device.platform.name == "cuda" and device.capability is not None and device.capability >= (7, 5):
        return INT_MM
    return {"wide": ONEDNN, "narrow": ONEDNN_NARROW, None: DEQUANTIZE}[onednn.int8_sums(device)]


class Int8Linear(RotatedLinear):
    """`kernel` is one that `choose_kernel` gives. With DEQUANTIZE, activations are not quantized."""

    quantize = "int8"
    values: Tensor
    scale_bits: Tensor

    def __init__(
        self, weight: Tensor, bias: Tensor | None, kernel: str, *, native_bf16: bool = False, pack: bool = True
    ) -> None:
        super().__init__(weight, bias)
        self.kernel, self.native_bf16 = kernel, native_bf16
        values = weight.new_empty((self.out_features, self.width), dtype=torch.int8)
        scale = weight.new_empty((self.out_features, 1), dtype=torch.float32)
        for rows, rotated in self.rotated_slices(weight):
            peak = _peak(rotated)
            if kernel == ONEDNN_NARROW:
                # Two neighbours then round to 128 at most between them, and 255 × 128 fits in 16 bits. That costs
                # half a bit of precision, where 7-bit weights would cost a whole one.
                peak = torch.maximum(peak, _peak(rotated[:, ::2] + rotated[:, 1::2]))
            scale[rows] = (peak / 127).clamp_min(_LEAST_SCALE)
            values[rows] = rotated.div_(scale[rows]).round_()
        self.register_buffer("values", values)
        self.register_buffer("scale_bits", as_bits(scale))
        self.packed: onednn.PackedWeight | None = None
        if pack:
            self.pack()

    @property
    def packs_values(self) -> bool:
        return self.kernel in (ONEDNN, ONEDNN_NARROW)

    def pack(self) -> None:
        if self.packs_values:
            self.packed = onednn.PackedWeight(self.values, self.scale_bits.view(torch.float32).view(-1))
            self.register_buffer("values", None)

    def drop_packed(self) -> None:
        self.packed = None

    @property
    def nbytes(self) -> int:
        return super().nbytes + (0 if self.packed is None else self.packed.nbytes)

    def dequantize(self, rows: slice) -> Tensor:
        return self.values[rows].float().mul_(self.scale_bits[rows].view(torch.float32))

    def multiply(self, x: Tensor) -> Tensor:
        if self.kernel == DEQUANTIZE:
            return super().multiply(x)
        limit = _CPU_ROWS if x.is_cpu else _GPU_ROWS
        if torch.compiler.is_compiling() or len(x) <= limit:
            return self._in_integers(x)
        output = x.new_empty((len(x), self.out_features))
        for part, place in zip(x.split(limit), output.split(limit), strict=True):
            place.copy_(self._in_integers(part))
        return output

    def _in_integers(self, x: Tensor) -> Tensor:
        on_onednn = self.packed is not None
        dtype = torch.bfloat16 if on_onednn and self.native_bf16 and x.dtype == torch.bfloat16 else torch.float32
        rotated = self.rotate(x.to(dtype) if on_onednn else x)
        # Rounded to the output's dtype before its first use, so that both uses agree. 127 can grow to 127.496.
        scale = (_peak(rotated).float() / 127).clamp_min(_LEAST_SCALE).to(dtype)
        integers = rotated.float().mul_(scale.float().reciprocal()).round_().to(torch.int8)
        if self.packed is not None:
            output = self.packed.multiply(integers.view(torch.uint8).bitwise_xor_(128), None, dtype)
        else:
            # cuBLAS wants more than 16 rows and every other side a multiple of 8.
            sums = torch._int_mm(padded(integers, 8, 32), padded(self.values, 8, 8).T)
            output = sums[: x.shape[0], : self.out_features] * self.scale_bits.view(torch.float32).T
        if self.bias is None:
            return output.mul_(scale)
        return torch.addcmul(self.bias.to(dtype), output, scale, out=output)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.packed is not None and not fn(self.weight).is_cpu:
            _warn_once_moved()
            self.values, self.packed, self.kernel = self.packed.unpack(), None, DEQUANTIZE
        super()._apply(fn, recurse)
        return self


@cache
def _warn_once_moved() -> None:
    logger.warning(
        "int8 layers made for the CPU were moved, and now save memory but not time. Move first, then quantize."
    )


def _peak(x: Tensor) -> Tensor:
    # Quicker than `abs().amax()`, which makes a copy, and than `aminmax`, which is not vectorised.
    return torch.maximum(x.amax(dim=1, keepdim=True), -x.amin(dim=1, keepdim=True))
