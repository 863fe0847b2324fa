"""Quantized linear layers: our own int8, fp8 and int4, torchao's nvfp4, and a file's block formats.

Buffers named `*_bits` hold float32 as int32, which `Module.to(dtype)` leaves alone.
"""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from anyreel.errors import UnsupportedError, dtype_name
from anyreel.kernels.linear import choice, cpp, formats
from anyreel.kernels.linear.backends import DEQUANTIZE, Backend
from anyreel.kernels.linear.cpp import BLOCK
from anyreel.kernels.linear.formats import FORMATS, INT8, LEAST_SCALE, Weights, padded, row_slices, whole_blocks
from anyreel.kernels.linear.layers import Activation, FrozenLinear, activate, linear_of

# Scales included, where there is one for each group of weights. One for each row is too little to count.
BYTES_PER_WEIGHT = {"int8": 1.0, "int4": 0.625, "fp8": 1.0, "nvfp4": 0.5625}

# ComfyUI's choice, which comfy-kitchen's fused kernels take. Layers that it does not divide rotate each block.
_GROUP = 256
_INT4_TOP = 15
# Scaled products need sides that are multiples of 16 bytes.
_NVFP4_COLUMNS, _NVFP4_ROWS = 32, 16


class QuantizedLinear(FrozenLinear):
    """Its buffers hold the weights quantized, and are stored and streamed so. A LoRA's factors may lie beside them."""

    values: Tensor
    input_scale: Tensor | None  # for each input, before the quantized product alone
    down: Tensor | None  # [all ranks, inputs]
    up: Tensor | None  # [outputs, the highest rank]

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        for name in ("input_scale", "down", "up"):
            self.register_buffer(name, None)

    def make_room_for_lora(self, parts: Sequence[tuple[int, int]]) -> None:
        """`parts` has the outputs and the rank of each layer that this one joins."""
        self._outputs, self._ranks = zip(*parts, strict=True)
        if any(self._ranks):
            self.down = self.weight.new_empty((sum(self._ranks), self.in_features))
            self.up = self.weight.new_empty((self.out_features, max(self._ranks)))

    def forward(self, input: Tensor, activation: Activation = None) -> Tensor:
        scaled = input if self.input_scale is None else input * self.input_scale.to(input.dtype)
        if self.down is None or self.up is None:
            return super().forward(scaled, activation)
        output, start = super().forward(scaled), 0
        inner = F.linear(input, self.down.to(input.dtype)).split(self._ranks, dim=-1)
        for x, up in zip(inner, self.up.to(input.dtype).split(self._outputs), strict=True):
            if rank := x.shape[-1]:
                output[..., start : start + len(up)] += F.linear(x, up[:, :rank])
            start += len(up)
        return activate(output, activation)


class EightBitLinear(QuantizedLinear):
    """W·H as `formats` describes it, and 8-bit activations with a scale for each token, unless it dequantizes."""

    scale_bits: Tensor
    row_sums: Tensor | None

    def __init__(self, like: Tensor, bias: Tensor | None, encoding: torch.dtype, group: int, backend: Backend) -> None:
        """The buffers are left to be filled."""
        super().__init__(like, bias)
        self.quantize, self.encoding, self.group = FORMATS[encoding], encoding, group
        self.backend = backend
        outputs = self.out_features
        self.register_buffer("values", like.new_empty((outputs, whole_blocks(self.in_features)), dtype=INT8))
        self.register_buffer("scale_bits", like.new_empty(outputs, dtype=torch.int32))
        # For the C++ product, but always there, so that ranks with different kernels still agree on a block's size.
        self.register_buffer("row_sums", like.new_empty(outputs, dtype=torch.int32) if encoding == INT8 else None)

    @classmethod
    def from_floats(
        cls, weight: Tensor, bias: Tensor | None, encoding: torch.dtype, backend: Backend, group: int = 0
    ) -> Self:
        # fp8 has the range for outliers, and its relative error does not depend on them.
        group = group or (1 if encoding != INT8 else BLOCK if weight.shape[1] % _GROUP else _GROUP)
        in_cpp = encoding == INT8 and weight.is_cpu and not backend.narrow and cpp.int8_core() is not None

        def rounded(rows: slice) -> tuple[Tensor, Tensor]:
            if not in_cpp:
                return formats.round_rows(weight[rows].float(), encoding, group, narrow=backend.narrow)
            integers, scale = cpp.rounded(cpp.readable(weight[rows]), group)
            return integers.bitwise_xor_(128).view(INT8), scale

        return cls(weight, bias, encoding, group, backend)._filled(rounded)

    @classmethod
    def from_values(
        cls, values: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype, group: int, backend: Backend
    ) -> Self:
        """`scale` is float32, with one for each row."""

        def taken(rows: slice) -> tuple[Tensor, Tensor]:
            if backend.narrow:
                return formats.round_rows(formats.widen(values[rows], INT8, scale[rows]), INT8, narrow=True)
            return values[rows], scale[rows]

        like = values.new_empty((), dtype=dtype).expand(values.shape)
        return cls(like, bias, values.dtype, group, backend)._filled(taken)

    def _filled(self, source: Callable[[slice], tuple[Tensor, Tensor]]) -> Self:
        for rows in () if self.values.is_meta else row_slices(self.values, self.out_features):
            values, scale = source(rows)
            self.values[rows], self.scale_bits[rows] = padded(formats.as_bytes(values), BLOCK), scale.view(torch.int32)
            if self.row_sums is not None:
                self.row_sums[rows] = values.sum(1, dtype=torch.int32)
        return self

    @property
    def kernel(self) -> str:  # type: ignore[override]
        return self.backend.describe(self.weight.device, self.in_features, self.out_features, self.encoding)

    @property
    def packs_values(self) -> bool:  # type: ignore[override]
        return self.backend.packs

    @property
    def stored(self) -> Weights:
        scale, dtype = self.scale_bits.view(torch.float32), self.weight.dtype
        return Weights(self.values, self.encoding, scale, self.bias, self.group, dtype, self.row_sums, self.packed)

    def pack(self) -> None:
        if packed := self.backend.pack(self.stored):
            self.packed = packed
            self.register_buffer("values", None)

    def multiply(self, x: Tensor, activation: Activation) -> Tensor:
        if x.device != self.weight.device:
            raise ValueError(f"This layer is on {self.weight.device}, and its input on {x.device}.")
        return self.backend.multiply(x, self.stored, activation)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.backend.cpu_only and self.weight.is_cpu and not fn(self.weight).is_cpu:
            self.values = self.values if self.packed is None else self.packed.unpack()
            self.backend, self.packed = choice.Measured(choice.MEASURED), None
        super()._apply(fn, recurse)
        return self


class Int4Linear(QuantizedLinear):
    """A step and an offset for each group of 64 of W·H. Activations stay in floating point."""

    quantize = "int4"
    kernel = DEQUANTIZE.name
    # [outputs, groups, 32]: a group's first half in the low four bits, its second half in the high ones.
    values: Tensor
    step_bits: Tensor
    offset_bits: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        shape = self.out_features, whole_blocks(self.in_features) // BLOCK
        values = weight.new_empty((*shape, BLOCK // 2), dtype=torch.uint8)
        steps, offsets = (weight.new_empty((*shape, 1), dtype=torch.float32) for _ in range(2))
        for rows in () if weight.is_meta else row_slices(weight, self.out_features):
            groups = formats.rotate(weight[rows].float(), BLOCK).mul_(BLOCK).unflatten(1, (-1, BLOCK))
            offsets[rows] = groups.amin(dim=2, keepdim=True)
            steps[rows] = ((groups.amax(dim=2, keepdim=True) - offsets[rows]) / _INT4_TOP).clamp_min(LEAST_SCALE)
            low, high = groups.sub_(offsets[rows]).div_(steps[rows]).round_().to(torch.uint8).chunk(2, dim=2)
            values[rows] = low | high << 4
        self.register_buffer("values", values)
        self.register_buffer("step_bits", steps.view(torch.int32))
        self.register_buffer("offset_bits", offsets.view(torch.int32))

    def multiply(self, x: Tensor, activation: Activation) -> Tensor:
        output = formats.widened_product(x, self.out_features, self._widened, self.bias, BLOCK, self.weight.dtype)
        return activate(output.to(x.dtype), activation)

    def _widened(self, rows: slice) -> Tensor:
        values = self.values[rows]
        step, offset = self.step_bits[rows].view(torch.float32), self.offset_bits[rows].view(torch.float32)
        return torch.cat([values & _INT4_TOP, values >> 4], dim=2).float().mul_(step).add_(offset).flatten(1)


class BlockLinear(QuantizedLinear):
    """Holds a file's own bytes, and decodes a slice of them at a time for each call. Activations are not rounded."""

    kernel = DEQUANTIZE.name
    scale_bits: Tensor

    def __init__(
        self, like: Tensor, bias: Tensor | None, values: Tensor, scale: Tensor, name: str, decode: Callable[..., Tensor]
    ) -> None:
        """`decode` takes rows of `values` and of `scale`, and gives float32."""
        super().__init__(like, bias)
        self.quantize, self._decode = name, decode
        self.register_buffer("values", values)
        self.register_buffer("scale_bits", scale.view(torch.int32))

    def multiply(self, x: Tensor, activation: Activation) -> Tensor:
        output = formats.widened_product(x, self.out_features, self._widened, self.bias, 1, self.weight.dtype)
        return activate(output.to(x.dtype), activation)

    def _widened(self, rows: slice) -> Tensor:
        return padded(self._decode(self.values[rows], self.scale_bits[rows].view(torch.float32)), BLOCK)


class Nvfp4Linear(FrozenLinear):
    """Weights and activations in nvfp4."""

    quantize = "nvfp4"
    kernel = "torchao"
    packs_values = True  # torchao's tensors are not plain bytes, so weights travel whole and are quantized on arrival.
    values: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self.register_buffer("values", weight)

    def pack(self) -> None:
        assert self.values is not None
        config = _nvfp4_config()
        from torchao.quantization import quantize_

        weight, self.values = padded(self.values.to(torch.bfloat16), _NVFP4_COLUMNS, _NVFP4_ROWS), None
        bias = None if self.bias is None else padded(self.bias.to(torch.bfloat16)[None], _NVFP4_ROWS)[0]
        self.inner = linear_of(weight, bias)
        quantize_(self.inner, config)
        if type(self.inner.weight) is nn.Parameter:
            raise UnsupportedError(f"torchao left a layer of {list(weight.shape)} unquantized. Use quantize 'int8'.")

    def drop_packed(self) -> None:
        self._modules.pop("inner", None)

    @property
    def nbytes(self) -> int:
        return int(self.inner.weight.numel() * BYTES_PER_WEIGHT["nvfp4"]) if "inner" in self._modules else 0

    def multiply(self, x: Tensor, activation: Activation) -> Tensor:
        if self.values is not None and self.values.is_meta:  # The copy stands for the quantized input and its making.
            output = F.linear(x.to(self.values.dtype, copy=True), self.values, self.bias)
        else:
            output = self.inner(padded(x.to(torch.bfloat16), _NVFP4_COLUMNS).contiguous())[:, : self.out_features]
        return activate(output.contiguous().to(x.dtype), activation)


def _nvfp4_config() -> Any:
    try:
        from torchao.prototype.mx_formats import NVFP4DynamicActivationNVFP4WeightConfig
    except ImportError as error:
        raise UnsupportedError(
            f"quantize 'nvfp4' needs torchao 0.18 or later ({error}). Run `pip install -U torchao`, or use int8."
        ) from error
    return NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=find_spec("mslk") is not None)


def check_nvfp4(dtype: torch.dtype) -> None:
    if dtype != torch.bfloat16:
        name = dtype_name(dtype)
        raise UnsupportedError(f"quantize 'nvfp4' computes in bfloat16, not {name}. Choose that dtype, or int8.")
    _nvfp4_config()
