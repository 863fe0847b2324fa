"""One block of Wan2.1: anyreel, stock Diffusers, Diffusers under torch.compile, and OpenVINO."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed

from anyreel import platforms
from anyreel.attention import VSA
from anyreel.errors import UnsupportedError
from anyreel.kernels import select_kernel
from anyreel.kernels.linear.build import plan_linears
from anyreel.kernels.pool import Pool
from anyreel.optimize.compiling import compile_failure
from anyreel.optimize.linears import describe_linears, linear_groups, replace_group
from anyreel.optimize.options import AttentionOptions, SpeedOptions
from anyreel.runtime.denoiser import install, joined_linears
from anyreel.runtime.loop import LoopState
from benchmarks.attention import WAN_TOKENS, Sizes
from benchmarks.checkpoint import WAN_14B, Shape, empty_transformer
from benchmarks.harness import Comparison, Contender, available, on_device, race
from benchmarks.openvino_peer import compile_openvino
from benchmarks.weights import random_weight

TEXT_TOKENS = 512
_HEAD_DIM = 128
_WARM_UP_GRID = (2, 6, 10)
# With flatter logits, attention over thousands of keys is a plain average, and a wrong one would pass the check.
_LOGIT_GAIN = 3

# The weights' format, the attention, and the error allowed. Random weights give vsa no structure to keep.
VARIANTS = {
    "exact": (None, AttentionOptions(), None),
    "compiled": (None, AttentionOptions(), None),
    "int8": ("int8", AttentionOptions(precision="int8"), 0.1),
    "int8+vsa": ("int8", AttentionOptions(VSA(sparsity=0.8), "int8"), math.inf),
    "int8+vsa0.9": ("int8", AttentionOptions(VSA(sparsity=0.9), "int8"), math.inf),
    "vsa0.9": (None, AttentionOptions(VSA(sparsity=0.9)), math.inf),
    "int8-linears": ("int8", AttentionOptions(), 0.1),
    "fp8-linears": ("fp8", AttentionOptions(), 0.2),
}

Inputs = Sequence[torch.Tensor]


class _Block(torch.nn.Module):
    """A model's first block, with tensors alone for arguments, as tracers want."""

    def __init__(self, model: WanTransformer3DModel) -> None:
        super().__init__()
        self.block = model.blocks[0]

    def forward(
        self, hidden: torch.Tensor, text: torch.Tensor, modulation: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> torch.Tensor:
        return self.block(hidden, text, modulation, (cos, sin))


def _diffusers(model: WanTransformer3DModel, inputs: Inputs, few: Inputs) -> Contender:
    block = _Block(model)
    return Contender("Diffusers", partial(block, *inputs), partial(block, *few))


def _compiled(model: WanTransformer3DModel, inputs: Inputs, few: Inputs) -> Contender:
    block = _Block(model)
    # Ahead of time, so that it is specialised to the full shape without the cost of running it.
    function = torch.compile(lambda *tensors: block(*tensors), fullgraph=True, dynamic=False)
    if not inputs[0].is_cpu:
        function(*inputs)
        return Contender("torch.compile", partial(function, *inputs), warm_up=lambda: None)
    compiled = function.aot_compile((tuple(inputs), {}))
    return Contender("torch.compile", partial(compiled, *inputs), warm_up=lambda: None)


def _openvino(model: WanTransformer3DModel, inputs: Inputs, few: Inputs) -> Contender:
    run = compile_openvino(copy.deepcopy(_Block(model)).float(), few, inputs, inputs[0].dtype)
    return Contender("OpenVINO", run, run)


def _openvino_int8(model: WanTransformer3DModel, inputs: Inputs, few: Inputs) -> Contender:
    run = compile_openvino(copy.deepcopy(_Block(model)).float(), few, inputs, inputs[0].dtype, int8=True)
    return Contender("OpenVINO int8", run, run, tolerance=VARIANTS["int8"][2])


PEERS: dict[str, Callable[[WanTransformer3DModel, Inputs, Inputs], Contender]] = {
    "diffusers": _diffusers,
    "compile": _compiled,
    "openvino": _openvino,
    "openvino-int8": _openvino_int8,
}


def _ours(name: str, model: WanTransformer3DModel, grid: Sequence[int], inputs: Inputs, few: Inputs) -> Contender:
    """The block as the engine prepares it."""
    quantize, attention, tolerance = VARIANTS[name]
    model, device = copy.deepcopy(model), platforms.resolve_device(inputs[0].device)
    linears = plan_linears(device, model.dtype, quantize)
    for layer, sources in linear_groups(model, joined_linears(model)).items():
        replace_group(model, layer, sources, linears)
    speed = SpeedOptions(attention, quantize, compile=name == "compiled")
    hook = install(model, "transformer", speed, device, LoopState())
    assert hook.is_fused
    hook.layers += 1  # As in any block but the last, the memory of its activations is kept for the next.
    pool = Pool()

    def run(grid: Sequence[int], inputs: Inputs) -> torch.Tensor:
        hook.context.tokens = hook.model.layout(tuple(grid), math.prod(grid), TEXT_TOKENS)
        with nullcontext() if speed.compile else pool.lending():
            output = _Block(model)(*inputs)
        if failure := compile_failure(model):
            raise UnsupportedError(f"The block did not compile: {failure}")
        return output

    problem = attention.problem(
        device.torch_device, inputs[0].dtype, math.prod(grid), model.blocks[0].attn1.heads, _HEAD_DIM
    )
    return Contender(
        f"anyreel {name}".removesuffix(" exact"),
        partial(run, grid, inputs),
        partial(run, grid, inputs) if name == "compiled" else partial(run, _WARM_UP_GRID, few),
        select_kernel(problem),
        tolerance=tolerance,
        linears=lambda: list(dict.fromkeys(row["kernel"] for row in describe_linears(model.blocks))),
    )


def block(
    grid: Sequence[int],
    heads: int,
    dtype: torch.dtype,
    rounds: int,
    peers: Sequence[str],
    variants: Sequence[str],
    device: str = "cpu",
) -> Comparison:
    """With 40 heads it is the 14B's. With any other number, the 1.3B's is narrowed or widened in proportion."""
    ffn_dim = WAN_14B.ffn_dim if heads == WAN_14B.heads else Shape.ffn_dim * heads // Shape.heads
    stock = _model(Shape(layers=1, heads=heads, ffn_dim=ffn_dim, text_dim=64), dtype).to(device)
    inputs, few = _inputs(stock, grid, dtype), _inputs(stock, _WARM_UP_GRID, dtype)
    tokens, dim = math.prod(grid), heads * _HEAD_DIM
    own, cross = (Sizes(1, heads, tokens, keys, _HEAD_DIM) for keys in (tokens, TEXT_TOKENS))

    contenders = [_ours(name, stock, grid, inputs, few) for name in dict.fromkeys(["exact", *variants])]
    others, absent = available({name: partial(PEERS[name], stock, inputs, few) for name in peers})

    # The block's input is left out of the check, since it is most of the output.
    contenders = [on_device(contender, platforms.resolve_device(device)) for contender in contenders + others]
    timings = race(contenders, rounds, dtype, baseline=inputs[0])
    for timing, contender in zip(timings, contenders, strict=True):
        timing.note = "approximate" if contender.tolerance else ""
        timing.linears = contender.linears()
    linears = 2 * dim * (tokens * (6 * dim + 2 * ffn_dim) + TEXT_TOKENS * 2 * dim)
    problem = f"{'×'.join(map(str, grid))}, {heads} heads"
    is_full_size = (tokens, heads) == (WAN_TOKENS, Shape.heads)
    return Comparison(problem, dtype, own.flops + cross.flops + linears, is_full_size, timings, absent)


def _model(shape: Shape, dtype: torch.dtype) -> WanTransformer3DModel:
    """As `from_pretrained(dtype=dtype)` would give it: some modules stay in float32."""
    model = empty_transformer(shape)
    weights = {}
    for name, weight in model.named_parameters():
        stays = not set(name.split(".")).isdisjoint(model._keep_in_fp32_modules)
        weights[name] = random_weight(name, weight.shape, torch.float32 if stays else dtype, seed=0)
    weights["blocks.0.attn1.norm_q.weight"] *= _LOGIT_GAIN
    model.load_state_dict(weights, assign=True)
    model.rope = WanRotaryPosEmbed(_HEAD_DIM, model.config.patch_size, model.config.rope_max_seq_len)
    return model.eval().requires_grad_(False)


def _inputs(model: WanTransformer3DModel, grid: Sequence[int], dtype: torch.dtype) -> Inputs:
    generator = torch.Generator(model.device).manual_seed(0)
    dim = model.config.num_attention_heads * _HEAD_DIM
    hidden, text, modulation = (
        torch.randn(1, rows, dim, generator=generator, device=model.device).to(dtype)
        for rows in (math.prod(grid), TEXT_TOKENS, 6)
    )
    latent_sides = [side * patch for side, patch in zip(grid, model.config.patch_size, strict=True)]
    return (hidden, text, modulation / 2, *model.rope(torch.empty(1, 0, *latent_sides)))
