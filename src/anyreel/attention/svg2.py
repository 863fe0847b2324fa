"""Sparse VideoGen 2: k-means clusters of queries and of keys are the blocks."""

import math
from functools import lru_cache
from itertools import product

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import embedding_bag

from anyreel.attention.blocks import Blocks, nucleus, product_dtype, slices
from anyreel.attention.call import AttentionCall
from anyreel.attention.context import AttentionContext
from anyreel.attention.method import DenseLayers, DenseSteps, Method, Share
from anyreel.kernels import pool
from anyreel.kernels.protocol import AttentionOutput

_SETTLED = 1e-4  # k-means stops once no centroid moves this far
_SPARE_DRAWS = 16  # in place of rejected ones, of which there is rarely one


class SVG2(Method):
    name = "svg2"
    temporaries = 8  # It sorts copies of the queries, keys and values.
    needs_grid = False

    query_clusters: PositiveInt = 300
    key_clusters: PositiveInt = 1000
    mass: Share = 0.9  # the share of estimated attention to keep
    min_keep: Share = 0.1  # the least share of key clusters that each query cluster sees
    first_iterations: PositiveInt = 50  # of k-means, at a layer's first sparse step
    iterations: PositiveInt = 2  # at later steps, which resume from the last one's centroids
    dense_steps: DenseSteps = 0.2
    dense_layers: DenseLayers = 0.03

    def sparse(self, call: AttentionCall) -> AttentionOutput:
        pool.make_room(call.q)
        queries, query_centroids = self._cluster(call, "query_centroids", call.q, self.query_clusters, None)
        keys, key_centroids = self._cluster(call, "key_centroids", call.k, self.key_clusters, call.visible)
        sizes = keys.spans[:, :, None, : keys.video, 1]
        scores = query_centroids @ key_centroids.mT * call.scale + sizes.float().log()
        return call.run_blocks(nucleus(scores, self.mass, math.floor(self.min_keep * keys.video)), queries, keys)

    def _cluster(
        self, call: AttentionCall, name: str, x: Tensor, count: int, visible: Tensor | None
    ) -> tuple[Blocks, Tensor]:
        """Each head's clusters of video tokens, then one block of text. Masked keys are in no cluster."""
        (batch, tokens, heads, head_dim), video = x.shape, call.layout.video
        previous: Tensor | None = call.state.get(name)
        if previous is not None and previous.shape[2] != count:
            previous = None
        centroids = x.new_zeros(batch, heads, count, head_dim, dtype=torch.float32)
        labels = x.new_full((batch, heads, tokens), count, dtype=torch.int64)  # text; masked keys come after it
        groups = slices(heads, tokens * head_dim, x.device)
        for item, some in product(range(batch), groups):
            points = x.detach()[item, video, some].transpose(0, 1)
            points = points.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            hidden = None if visible is None else ~visible.expand(batch, heads, -1)[item, some, video]
            if hidden is not None:
                points.masked_fill_(hidden[..., None], 0)
            if previous is None:
                start, iterations = _seeds(points, hidden, count, call.context, some), self.first_iterations
            else:
                start, iterations = previous[item, some].to(x.device), self.iterations
            found, centroids[item, some] = _k_means(points, hidden, start, iterations, product_dtype(x))
            labels[item, some, video] = found if hidden is None else found + hidden
        call.state[name] = centroids

        sizes = labels.new_zeros(batch, heads, count + 2).scatter_add_(2, labels, torch.ones_like(labels))[..., :-1]
        order = labels.argsort(stable=True)
        source = torch.empty_like(order).scatter_(2, order, torch.arange(tokens, device=x.device).expand_as(order))
        spans = torch.stack([sizes.cumsum(2) - sizes, sizes], -1).int()
        return Blocks(spans, order.int(), source, count, longest=tokens), centroids


def _seeds(points: Tensor, hidden: Tensor | None, count: int, context: AttentionContext, heads: slice) -> Tensor:
    """Visible points, drawn by layer and head, so that neither the batch, the ranks nor torch's generator matters."""
    layer, first = context.layer or 0, context.head_offset
    numbers = (_random(layer, first + head, count + _SPARE_DRAWS) for head in range(heads.start, heads.stop))
    drawn = torch.stack([each.to(points.device, non_blocking=True) for each in numbers])
    seen = (points.new_ones(points.shape[:2], dtype=torch.bool) if hidden is None else ~hidden).cumsum(1)
    # Only the device knows how many points are visible. This is Lemire's method, as in NumPy's `integers`.
    total = seen[:, -1:].clamp_min(1)
    drawn = drawn * total
    rejected = drawn % 2**32 < 2**32 % total
    ranks = drawn.gather(1, rejected.int().argsort(stable=True)[:, :count]) // 2**32
    rows = torch.searchsorted(seen, ranks, right=True).clamp_max_(points.shape[1] - 1)
    return points.take_along_dim(rows[..., None], 1)


@lru_cache(maxsize=8192)  # which also keeps them alive while a device copies them
def _random(layer: int, head: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([layer, head]).integers(2**32, size=count))


def _k_means(
    points: Tensor, hidden: Tensor | None, centroids: Tensor, iterations: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each head's last assignment and its means. An empty cluster keeps its centroid; hidden points form a last one."""
    (heads, tokens, _), count, device = points.shape, centroids.shape[1], points.device
    # Distances from the mean lose less to a 16-bit dtype.
    origin = points.sum(1, True) / (tokens if hidden is None else (~hidden).sum(1).clamp_min(1)[:, None, None])
    centred = (points - origin).to(dtype)
    # Filled in place: small results kept between large temporaries stop the heap from reusing their room.
    labels, nearest = points.new_zeros(2, heads, tokens, dtype=torch.int64)
    clusters = torch.arange(heads * (count + 1) + 1, device=device)
    settled = points.new_zeros(heads, 1, dtype=torch.bool)
    for _ in range(iterations):
        targets = centroids - origin
        offsets, targets = (targets.square().sum(2)[:, None] / -2).to(dtype), targets.to(dtype)
        for part in slices(tokens, heads * count, device, product=True):
            nearest[:, part] = _highest(torch.baddbmm(offsets, centred[:, part], targets.mT))
        torch.where(settled, labels, nearest if hidden is None else nearest.masked_fill_(hidden, count), out=labels)
        ordered, order = (labels + clusters[: -1 : count + 1, None]).flatten().sort(stable=True)
        starts = torch.searchsorted(ordered, clusters)
        means = embedding_bag(order, points.flatten(0, 1), starts[:-1], mode="mean").unflatten(0, (heads, -1))
        filled = starts.diff().view(heads, -1, 1) > 0
        previous, centroids = centroids, torch.where(filled[:, :-1], means[:, :-1], centroids)
        settled |= torch.linalg.vector_norm(centroids - previous, dim=2).amax(1, True) < _SETTLED
        if points.is_cpu and settled.all():  # an accelerator goes on, to no effect, as asking would mean a wait
            break
    return labels, centroids


def _highest(scores: Tensor) -> Tensor:
    # NumPy's argmax uses vector instructions, and torch's does not.
    return torch.from_numpy(scores.float().numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
