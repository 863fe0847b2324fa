"""The steps that transformer blocks are made of, for the short forwards in `models/`.

All but attention treat each token alone, so a forward runs them inside `chunked`. Tensors are [batch, tokens, width],
or [batch, tokens, heads, head_dim] around attention. Scales, shifts and gates have one token or all of them.
With an `index` [batch, tokens] they are tables [rows, width] instead, and the index names each token's row.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyreel import attention, parallel
from anyreel.attention import AttentionContext
from anyreel.kernels import pool, rowwise
from anyreel.kernels.linear.layers import activated
from anyreel.kernels.rowwise_steps import Activation, FusedOps, Rotary
from anyreel.optimize.compiling import CustomOpCall
from anyreel.optimize.linears import JoinedPart
from anyreel.optimize.options import AttentionOptions
from anyreel.optimize.rows import chunked
from anyreel.parallel.points import among_segments, held_tokens
from anyreel.parallel.state import current

Grid = tuple[int, int, int]  # frames, height, width
VIDEO = "video"  # The segment that holds the grid. A picture is a video of one frame.
REFERENCE = "reference"  # The tokens of pictures that guide the result. Sparse attention skips none of them.
ALL_VISIBLE = "all visible"  # A key of `ForwardContext.memo`: true if the mask of this pass is known to hide nothing.
LAST_STEP = "last step"  # Another: true if no step follows this one.
UNTOUCHED = "untouched"  # Another: the tensors that `is_repeated` last saw, while nothing can write to them.
#: A scale, shift or gate. A pair is a timestep's part and a block's own [width], which are added up as they are read.
Modulation = Tensor | tuple[Tensor, Tensor] | None


class RmsNorm(NamedTuple):
    """Stands for a norm of a model's own class, such as one that stores its weight less 1."""

    weight: Tensor
    eps: float


def normalize(x: Tensor, norm: Any) -> Tensor:
    return modulate(x, norm, None)


def modulate(
    x: Tensor, norm: Any, scale: Modulation, shift: Modulation = None, *, index: Tensor | None = None
) -> Tensor:
    """norm(x) × (1 + scale) + shift, in one pass."""
    x, ops = _normalizing(x, norm)
    (ops.scale, ops.scale_offset), (ops.shift, ops.shift_offset), ops.index = _pair(scale), _pair(shift), index
    return rowwise.apply(x, ops) if ops.norm or ops.tensors() else x


def residual(x: Tensor, added: Tensor, gate: Modulation = None, *, index: Tensor | None = None) -> Tensor:
    """x + gate × added."""
    gate, offset = _pair(gate)
    return rowwise.apply(x, FusedOps(added=added, gate=gate, index=index, gate_offset=offset))


def residual_modulate(
    x: Tensor,
    added: Tensor,
    gate: Modulation,
    norm: Any,
    scale: Modulation = None,
    shift: Modulation = None,
    *,
    index: Tensor | None = None,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`residual`, and `modulate` of that: one pass on a GPU. With `inplace`, the first may overwrite `x`."""
    if (ops := _known(norm)) is None:
        x = residual(x, added, gate, index=index)
        return x, modulate(x, norm, scale, shift, index=index)
    ops.added, (ops.gate, ops.gate_offset), ops.index = added, _pair(gate), index
    (ops.scale, ops.scale_offset), (ops.shift, ops.shift_offset) = _pair(scale), _pair(shift)
    return rowwise.apply_keeping_sum(x, ops, inplace=inplace)


def gated(gate: Tensor, x: Tensor, activation: Activation = "silu") -> Tensor:
    """activation(gate) × x. It may overwrite `gate`."""
    return rowwise.apply(gate, FusedOps(activation=activation, factor=x), inplace=True)


def project(x: Tensor, *linears: Any) -> tuple[Tensor, ...]:
    """Each layer's output, from one product if they were joined as they were loaded."""
    if all(isinstance(layer, JoinedPart) for layer in linears):
        outputs: tuple[Tensor, ...] = linears[0].whole(x).split([layer.out_features for layer in linears], -1)
        return outputs
    return tuple(layer(x) for layer in linears)


def heads(x: Tensor, count: int, norm: Any = None, *rotary: Tensor, halves: bool = False) -> Tensor:
    """A projection, normalized over each head or over all of them as `norm` has it, turned, and cut into heads.

    It may overwrite `x`. `rotary` is cos and sin: [batch, tokens, angles] for every head, or [batch, tokens, heads,
    angles]. They turn neighbouring channels, and list each angle twice. With `halves` they turn channel i with channel
    i + angles, and list each angle once. A head's further channels stay as they are.
    """
    size = getattr(norm, "normalized_shape", None) or getattr(norm, "dim", None)
    size = size or getattr(getattr(norm, "weight", None), "shape", x.shape)
    per_head = (size if isinstance(size, int) else size[-1]) != x.shape[-1]
    normed, ops = _normalizing(torch.unflatten(x, 2, (count, -1)) if per_head else x, norm)
    if rotary and rotary[0].ndim == 3:  # A table as wide as all the heads has a part for each.
        rotary = tuple(torch.unflatten(t, 2, (count if t.shape[2] == x.shape[2] else 1, -1)) for t in rotary)
    turn = Rotary(rotary[0], rotary[1], halves) if rotary else None
    return rowwise.apply_to_heads(normed if per_head else torch.unflatten(normed, 2, (count, -1)), ops, per_head, turn)


def qkv(attn: Any, x: Tensor, *rotary: Tensor, added: bool = False, halves: bool = False) -> tuple[Tensor, ...]:
    """Queries, keys and values of a Diffusers attention module. `added` picks the text's own weights."""
    if added:
        linears, norms = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj), (attn.norm_added_q, attn.norm_added_k)
    else:
        linears, norms = (attn.to_q, attn.to_k, attn.to_v), (attn.norm_q, attn.norm_k)
    q, k, v = project(x, *linears)
    q = heads(q, attn.heads, norms[0], *rotary, halves=halves)
    return q, heads(k, attn.heads, norms[1], *rotary, halves=halves), heads(v, attn.heads)


def mlp(feed_forward: Any, x: Tensor) -> Tensor:
    """Diffusers' `FeedForward`, with the usual activations done in the product or in one pass after it."""
    if hasattr(feed_forward, "linear_in"):  # SwiGLU with the gate first, as in FLUX.2 and 3
        gate, x = feed_forward.linear_in(x).chunk(2, -1)
        fed: Tensor = feed_forward.linear_out(gated(gate, x))
        return fed
    first, *rest = feed_forward.net
    if type(first).__name__ == "GELU" and first.approximate == "tanh":
        x = activated(first.proj, x, "gelu")
    elif type(first).__name__ == "SwiGLU":
        x, gate = first.proj(x).chunk(2, -1)
        x = gated(gate, x)
        del gate  # which keeps both halves alive
    else:
        x = first(x)
    for layer in rest:
        x = layer(x)
    return x


def swiglu(gate: Any, up: Any, down: Any, x: Tensor) -> Tensor:
    """down(silu(gate(x)) × up(x))."""
    first, second = project(x, gate, up)
    fed: Tensor = down(gated(first, second))
    return fed


def modulation(norm: Any, temb: Tensor, count: int) -> tuple[Tensor, ...]:
    """The shifts, scales and gates that one of Diffusers' adaptive norms makes of the timestep's embedding."""
    values: Tensor = norm.linear(norm.silu(temb))
    return values[:, None].chunk(count, 2)


def cos_and_sin(turns: Tensor) -> tuple[Tensor, Tensor]:
    """A complex rotary table as `heads` takes it."""
    cos, sin = torch.view_as_real(turns).unbind(-1)
    return torch.stack((cos, cos), -1).flatten(-2), torch.stack((sin, sin), -1).flatten(-2)


def within_float16(x: Tensor) -> Tensor:
    """Some of Diffusers' blocks end so, to turn an overflow back into a number."""
    limit = torch.finfo(torch.float16).max
    return x.clip(-limit, limit) if x.dtype == torch.float16 else x


def _pair(given: Modulation) -> tuple[Tensor | None, Tensor | None]:
    return given if isinstance(given, tuple) else (given, None)


def _known(norm: Any) -> FusedOps | None:
    """A norm as the kernels' steps, if it is one that they know."""
    if isinstance(norm, nn.LayerNorm):
        return FusedOps(norm="layer", eps=norm.eps, weight=norm.weight, bias=norm.bias)
    if type(norm).__name__ in ("RMSNorm", "RmsNorm") and norm.eps is not None:  # torch's, Diffusers' or ours
        return FusedOps(norm="rms", eps=norm.eps, weight=norm.weight, bias=getattr(norm, "bias", None))
    return None


def _normalizing(x: Tensor, norm: Any) -> tuple[Tensor, FusedOps]:
    """What the kernels need to normalize `x`. A norm that they do not know is run here."""
    ops = _known(norm)
    return (x if norm is None else norm(x), FusedOps()) if ops is None else (x, ops)


@dataclass(frozen=True)
class TokenLayout:
    """The sequence that a denoiser attends over: the one source for sparse attention, splitting and memory."""

    segments: Mapping[str, int]  # in order, as in {"text": 512, "video": 32760}
    grid: Grid | None  # None if the video's tokens form none

    @property
    def total(self) -> int:
        return sum(self.segments.values())

    @property
    def after_grid(self) -> list[str]:
        """The segments that follow the video, where others lead it too."""
        names = list(self.segments)
        return names[names.index(VIDEO) + 1 :] if names[0] != VIDEO else []

    def with_grid_at_an_end(self) -> "TokenLayout":
        """As sparse methods want it. To attention, the order of the tokens is nothing."""
        return TokenLayout({**{name: self.segments[name] for name in self.after_grid}, **self.segments}, self.grid)

    @property
    def outside_grid(self) -> tuple[int, ...]:
        """The bounds of the other segments, as `AttentionContext.text` takes them. The video comes first or last."""
        lengths = [length for name, length in self.segments.items() if name != VIDEO]
        start = math.prod(self.grid or (0,)) if next(iter(self.segments)) == VIDEO else 0
        return tuple(start + sum(lengths[:count]) for count in range(len(lengths) + 1)) if sum(lengths) else ()


@dataclass(eq=False)
class ForwardContext:
    """What the blocks of one denoiser share about the pass in progress."""

    options: AttentionOptions = field(default_factory=AttentionOptions)
    dtype: torch.dtype | None = None  # attention's own, where it is narrower than the activations around it
    tokens: TokenLayout | None = None
    position: AttentionContext = field(default_factory=AttentionContext)
    #: For a model's own use. It lasts through the steps of one guidance branch, and is not saved with a run's state.
    memo: dict[Any, Any] = field(default_factory=dict)


def is_repeated(memo: dict[Any, Any], *tensors: Tensor) -> bool:
    """Whether this branch's last pass had the same values. If not, `memo` is emptied."""
    if [*map(id, memo.get(UNTOUCHED, ()))] == [*map(id, tensors)]:  # Comparing would wait for the device.
        return True
    last = memo.get("last", ())
    is_same = len(last) == len(tensors) and all(
        (x.device, x.dtype) == (y.device, y.dtype) and x.equal(y) for x, y in zip(last, tensors, strict=True)
    )
    if not is_same:
        memo.clear()
        memo["last"] = [x.clone() for x in tensors]
    memo[UNTOUCHED] = tensors
    return is_same


class Attend(CustomOpCall):
    """One block's attention, by its role. Results are [batch, tokens, width].

    A mask is boolean or additive, with a value for each key of the whole sequence, even while tokens are split.
    """

    def __init__(self, block: Any, context: ForwardContext, layer: int | None) -> None:
        """`layer` is None for a block that does not see the token layout, such as one that refines the text."""
        super().__init__()
        self.block, self.context, self.layer = block, context, layer

    def joint(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Self-attention over the whole token layout: sparse if the user asks, and across ranks."""
        return self.run(joint_attention, q, k, v, mask).flatten(2)

    def video(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The same among the video's tokens alone."""
        return self.run(video_attention, q, k, v).flatten(2)

    def cross(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Dense and exact, to keys that every rank has whole."""
        return self.run(cross_attention, q, k, v, mask).flatten(2)

    def into_layout(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Dense and exact, from queries that every rank has whole to the token layout's keys."""
        return self.run(attention_into_layout, q, k, v).flatten(2)


def joint_attention(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **trained: Tensor
) -> Tensor:
    """`trained` are the tensors that a sparse method was trained with."""
    if attend.layer is None:
        return cross_attention(attend, q, k, v, mask)
    tokens, mask = attend.context.tokens, None if attend.context.memo.get(ALL_VISIBLE) else mask
    if tokens is None or not tokens.after_grid:
        return _over_layout(attend, q, k, v, mask, tokens.outside_grid if tokens else (), trained)
    if attend.context.options.method is None:
        return _over_layout(attend, q, k, v, mask, (), trained)
    moved, turned = {name: tokens.segments[name] for name in tokens.after_grid}, tokens.with_grid_at_an_end()
    held = sum(held_tokens(*segment) for segment in moved.items())
    mask = None if mask is None else mask.roll(sum(moved.values()), -1)
    trained = {name: x.roll(held, 1) if x.shape == q.shape else x for name, x in trained.items()}
    pool.make_room(q)
    with among_segments(*turned.segments):
        q, k, v = (x.roll(held, 1) for x in (q, k, v))
        return _over_layout(attend, q, k, v, mask, turned.outside_grid, trained).roll(-held, 1)


def attention_after_prefix(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
) -> Tensor:
    """Over the layout, and densely over cached `keys` and `values` that every rank has whole. `mask` is theirs."""
    dtype = attend.context.dtype or v.dtype
    return _over_layout(attend, q, k, v, None, (), {}, parallel.Prefix(keys.to(dtype), values.to(dtype), mask))


def video_attention(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with among_segments(VIDEO):
        return _over_layout(attend, q, k, v, None, (), {})


def cross_attention(attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    context = attend.context
    dtype = context.dtype or q.dtype
    attended: Tensor = attention.attend(
        q.to(dtype), k.to(dtype), v.to(dtype), kernel=context.options.cross_kernel, **per_key(mask)
    )
    return attended.to(q.dtype)


def attention_into_layout(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if current.split is None:
        return cross_attention(attend, q, k, v)
    return parallel.attend_to_shares(*(x.to(attend.context.dtype or q.dtype) for x in (q, k, v))).to(q.dtype)


def _over_layout(
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    text: tuple[int, ...],
    trained: Mapping[str, Tensor],
    prefix: parallel.Prefix | None = None,
) -> Tensor:
    context, options, dtype = attend.context, attend.context.options, attend.context.dtype or v.dtype
    attended = parallel.attend(
        q.to(dtype),
        k.to(dtype),
        v.to(dtype),
        options.method,
        prefix=prefix,
        grid=context.tokens.grid if context.tokens else None,
        kernel=options.kernel,
        precision=options.precision,
        context=replace(context.position, layer=attend.layer, text=text),
        tensors={name: x.to(dtype) if x.shape == q.shape else x for name, x in trained.items()},
        **per_key(mask),
    )
    return attended.to(q.dtype)


def per_key(mask: Tensor | None) -> dict[str, Any]:
    """A mask under the name by which `attend` takes its kind."""
    return {} if mask is None else {"key_bias" if mask.is_floating_point() else "key_mask": mask}


class Stream(NamedTuple):
    """A run of tokens with weights or a modulation of its own, stopped at the attention where it meets the others."""

    qkv: list[Tensor]
    finish: Callable[[Tensor], Any]  # the rest of the block, given these tokens' part of the attention


def run_streams(attend: Attend, *streams: Stream, mask: Tensor | None = None) -> list[Any]:
    """Each stream's output. They are given in the order of the token layout."""
    lengths = [stream.qkv[0].shape[1] for stream in streams]
    # Taken out one by one, so that each is freed as it is joined.
    q, k, v = (concatenate([stream.qkv.pop(0) for stream in streams]) for _ in range(3))
    attended = attend.joint(q, k, v, mask).split(lengths, 1)
    del q, k, v
    return [stream.finish(part) for stream, part in zip(streams, attended, strict=True)]


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    first, *rest = parts
    if not rest:
        return first
    shape = first.shape[0], sum(part.shape[1] for part in parts), *first.shape[2:]
    out = pool.borrow(first, shape) if all(part.dtype == first.dtype for part in rest) else None
    return torch.cat(tuple(parts), 1, out=out)


def modulated_qkv(
    attn: Any, x: Tensor, norm: Any, scale: Modulation, shift: Modulation, *rotary: Tensor, added: bool = False
) -> list[Tensor]:
    """The usual first half of a block, for all the tokens."""

    def before(x: Tensor, *rotary: Tensor) -> tuple[Tensor, ...]:
        return qkv(attn, modulate(x, norm, scale, shift), *rotary, added=added)

    return list(chunked(before, x, *rotary))


def double_stream(
    attn: Any,
    layers: tuple[Any, Any, Any],
    x: Tensor,
    timing: Sequence[Tensor],
    *rotary: Tensor,
    added: bool = False,
    skip: Tensor | None = None,
    index: Tensor | None = None,
) -> Stream:
    """One side of a double-stream block (MMDiT): attention and then a feed-forward, each modulated and gated.

    `layers` are the two norms and the feed-forward, and `timing` a shift, a scale and a gate for each half.
    The results are added to `skip`, which is `x` by default.
    """
    first_norm, second_norm, feed_forward = layers
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = timing

    def before(x: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
        normed = modulate(x, first_norm, scale, shift, index=None if index is None else tables[-1])
        return qkv(attn, normed, *tables[: len(rotary)], added=added)

    def after(attended: Tensor, x: Tensor, index: Tensor | None = None) -> tuple[Tensor]:
        to_out = attn.to_add_out if added else attn.to_out[0]
        x, normed = residual_modulate(x, to_out(attended), gate, second_norm, mlp_scale, mlp_shift, index=index)
        return (residual(x, mlp(feed_forward, normed), mlp_gate, index=index),)

    rows = () if index is None else (index,)
    return Stream(
        list(chunked(before, x, *rotary, *rows)),
        lambda attended: chunked(after, attended, x if skip is None else skip, *rows, inplace=True)[0],
    )


def video_stream(block: Any, x: Tensor, temb: Tensor, *rotary: Tensor) -> Stream:
    """`double_stream` for a block whose layers have the names that Diffusers gives to most."""
    layers = block.norm1.norm, block.norm2, block.ff
    return double_stream(block.attn, layers, x, modulation(block.norm1, temb, 6), *rotary)


def text_stream(block: Any, x: Tensor, temb: Tensor, *rotary: Tensor) -> Stream:
    layers = block.norm1_context.norm, block.norm2_context, block.ff_context
    return double_stream(block.attn, layers, x, modulation(block.norm1_context, temb, 6), *rotary, added=True)


def single_stream(block: Any, x: Tensor, temb: Tensor, *rotary: Tensor) -> Stream:
    """A single-stream block: attention and the feed-forward read the same input, and share their last layer."""
    shift, scale, gate = modulation(block.norm, temb, 3)

    def after(attended: Tensor, x: Tensor) -> tuple[Tensor]:
        # Modulating again is cheaper than keeping the result for all the tokens.
        fed = activated(block.proj_mlp, modulate(x, block.norm.norm, scale, shift), "gelu")
        return (residual(x, block.proj_out(torch.cat((attended, fed), 2)), gate),)

    return Stream(
        modulated_qkv(block.attn, x, block.norm.norm, scale, shift, *rotary),
        lambda attended: chunked(after, attended, x, inplace=True)[0],
    )
