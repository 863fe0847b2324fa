"""Each method once more, the obvious way: one head at a time, blocks as Python lists, a full mask, float64."""

import math
from dataclasses import dataclass
from itertools import pairwise, product

import torch

from tests.kernels.reference import masked_softmax


@dataclass
class Head:
    q: torch.Tensor  # [tokens, head_dim]
    k: torch.Tensor
    v: torch.Tensor
    visible: torch.Tensor
    grid: tuple
    text: tuple
    index: int  # among the heads
    layer: int
    tensors: dict

    @property
    def scale(self):
        return self.q.shape[1] ** -0.5

    @property
    def video(self):
        return [row for row in range(len(self.q)) if not (self.text and self.text[0] <= row < self.text[-1])]

    def tiles(self, tile):
        """{tile coordinates: rows}"""
        tiles = {}
        for row, position in zip(self.video, product(*map(range, self.grid)), strict=True):
            tiles.setdefault(tuple(p // size for p, size in zip(position, tile, strict=True)), []).append(row)
        return dict(sorted(tiles.items()))

    def text_blocks(self, size):
        return [block for start, stop in pairwise(self.text) for block in cut(list(range(start, stop)), size)]

    def seen(self, block):
        return [row for row in block if self.visible[row]]

    def means(self, x, blocks):
        return torch.stack([x[self.seen(block)].sum(0) / max(1, len(self.seen(block))) for block in blocks])

    def scores(self, query_blocks, key_blocks):
        scores = torch.stack([self.q[block].mean(0) for block in query_blocks]) @ self.means(self.k, key_blocks).T
        scores[:, [not self.seen(block) for block in key_blocks]] = -math.inf
        return scores * self.scale

    def attend(self, query_blocks, key_blocks, choices, see_text=True):
        mask = torch.ones(len(self.q), len(self.q), dtype=torch.bool)
        for rows, chosen in zip(query_blocks, choices, strict=True):
            sees = torch.full_like(self.visible, see_text)
            sees[self.video] = False
            sees[[row for block in chosen for row in key_blocks[block]]] = True
            if (sees & self.visible).any():
                mask[rows] = sees
        return masked_softmax(self.q, self.k, self.v, mask & self.visible, self.scale)[0]


def cut(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def ranking(scores):
    scores = scores.tolist()
    return sorted(range(len(scores)), key=lambda index: -scores[index])


def with_ties(scores, count):
    return [index for index, score in enumerate(scores) if count and score >= scores[ranking(scores)[count - 1]]]


def until_mass(scores, mass, at_least):
    chosen, shares = [], scores.softmax(0)
    for index in ranking(scores):
        if len(chosen) < at_least or shares[chosen].sum() < mass:
            chosen.append(index)
    return chosen


def vsa(head, method):
    video = list(head.tiles(method.tile).values())
    blocks = video + head.text_blocks(math.prod(method.tile))
    scores = head.scores(blocks, blocks)
    count = max(1, math.ceil((1 - method.sparsity) * len(video)))
    if getattr(method, "text_competes", False):
        choices = [ranking(row)[: count + len(blocks) - len(video)] for row in scores[: len(video)]]
        out = head.attend(video, blocks, choices, see_text=False)
    else:
        out = head.attend(video, video, [ranking(row[: len(video)])[:count] for row in scores[: len(video)]])
    for block, coarse in zip(blocks, scores.softmax(1) @ head.means(head.v, blocks), strict=True):
        out[block] += head.tensors["gate"][block] * coarse
    return out


def sta(head, method):
    tiles = head.tiles(method.tile)

    def sees(a, b, window, last):
        reach = window // 2
        return 2 * reach >= last or abs(min(max(a, reach), last - reach) - b) <= reach

    window = method.window[head.index]
    choices = [[j for j, b in enumerate(tiles) if all(map(sees, a, b, window, max(tiles)))] for a in tiles]
    return head.attend(tiles.values(), list(tiles.values()), choices)


def nabla(head, method):
    tiles = head.tiles(method.tile)
    blocks = list(tiles.values())
    choices = []
    for a, row in zip(tiles, head.scores(blocks, blocks), strict=True):
        shares, order = row.softmax(0).sort()
        near = [j for j, b in enumerate(tiles) if all(abs(a[i] - b[i]) <= method.window[i] // 2 for i in range(3))]
        choices.append(order[shares.cumsum(0) >= 1 - method.mass].tolist() + near)
    return head.attend(blocks, blocks, choices)


def sla(head, method):
    queries, keys = cut(head.video, method.query_block), cut(head.video, method.key_block)
    count = max(1, math.floor(method.keep * len(keys)))
    out = head.attend(queries, keys, [ranking(row)[:count] for row in head.scores(queries, keys)])
    maps = {"softmax": lambda x: x.softmax(1), "elu": lambda x: torch.nn.functional.elu(x) + 1, "relu": torch.relu}
    weights = maps[method.feature_map](head.q) @ maps[method.feature_map](head.k).T * head.visible
    linear = weights @ head.v / (1e-5 + weights.sum(1, keepdim=True))
    return out + linear @ head.tensors["proj_weight"].T + head.tensors["proj_bias"]


def bsa(head, method):
    tiles = list(head.tiles(method.tile).values())
    kept, source = [], list(range(len(head.q)))
    for rows in tiles:
        cosines = torch.cosine_similarity(head.q[rows], head.q[rows[len(rows) // 2]], dim=-1)
        slots = sorted(ranking(-cosines)[: max(1, math.floor(len(rows) * method.keep_queries))])
        kept.append([rows[slot] for slot in slots])
        for slot, row in enumerate(rows):
            source[row] = rows[min((abs(other - slot), other) for other in slots)[1]]
    choices = [until_mass(row, method.mass, method.min_tiles) for row in head.scores(kept, tiles)]
    return head.attend(kept, tiles, choices)[source]


def with_first_frame(head, blocks, size, choices):
    dense = math.ceil(head.grid[1] * head.grid[2] / size)
    choices = [range(len(blocks)) if i < dense else [*range(dense), *chosen] for i, chosen in enumerate(choices)]
    return head.attend(blocks, blocks, choices)


def rainfusion(head, method):
    (frames, height, width), (tile_height, tile_width) = head.grid, method.tile
    tall, wide = height - height % tile_height, width - width % tile_width
    corners = product(range(0, tall, tile_height), range(0, wide, tile_width))
    cells = [(y + dy, x + dx) for y, x in corners for dy in range(tile_height) for dx in range(tile_width)]
    cells += [*product(range(tall, height), range(width)), *product(range(tall), range(wide, width))]
    first = cells if (tall, wide) == (height, width) else sorted(cells)
    video = head.video
    order = [video[(t * height + y) * width + x] for t in range(frames) for y, x in (cells if t else first)]
    blocks = cut(order, method.block)
    count = math.ceil(len(blocks) * (1 - method.sparsity))
    return with_first_frame(head, blocks, method.block, [with_ties(row, count) for row in head.scores(blocks, blocks)])


def block_sparse(head, method):
    blocks, stride = cut(head.video, method.block), method.stride
    groups, per_block = cut(head.video, stride), method.block // stride
    logits = (head.q @ head.k.T * head.visible * head.scale).tolist()

    def anti_diagonal(queries, keys):
        pairs = [(queries[stride - 1 - r], key) for r, key in enumerate(keys) if stride - 1 - r < len(queries)]
        return sum(logits[query][key] for query, key in pairs) / stride if head.seen(keys) else -math.inf

    shares = torch.tensor([[anti_diagonal(u, v) for v in groups] for u in groups], dtype=torch.float64).softmax(1)
    scores = torch.tensor([[patch.sum() for patch in rows.split(per_block, 1)] for rows in shares.split(per_block)])
    count = math.floor(len(blocks) * (1 - method.sparsity))
    choices = [[0, len(blocks) - 1, *(1 + j for j in with_ties(row[1:-1], count))] for row in scores]
    return with_first_frame(head, blocks, method.block, choices)


def vmoba(head, method):
    turn = head.layer % len(method.chunks)
    chunks = list(head.tiles([n or size for n, size in zip(method.chunks[turn], head.grid, strict=True)]).values())
    live = torch.tensor([bool(head.seen(chunk)) for chunk in chunks])
    gates = head.q @ head.means(head.k, chunks).T
    queries, choices = [], []
    for own, chunk in enumerate(chunks):
        for row in chunk:
            g = gates[row]
            others = [j for j in ranking(g) if j != own and live[j]]
            if method.top_k:
                count = method.top_k[turn] - 1
            else:
                u = (g - g[live].min()) / (g[live].max() - g[live].min()) * live
                reached = (u[others].cumsum(0) + u[own]) / (u.sum() + 1e-6) >= method.threshold
                count = [*reached.tolist(), True].index(True) + 1
            queries.append([row])
            choices.append([own, *others[:count]])
    return head.attend(queries, chunks, choices)


def k_means(x, rows, centroids, iterations):
    centroids = centroids.clone()
    for _ in range(iterations):
        labels = torch.cdist(x[rows], centroids).argmin(1).tolist()
        clusters = [[row for row, label in zip(rows, labels, strict=True) if label == c] for c in range(len(centroids))]
        for c, cluster in enumerate(clusters):
            if cluster:
                centroids[c] = x[cluster].mean(0)
    return clusters, centroids


def svg2(head, method):
    """A later step, which resumes from the centroids in `head.tensors`."""
    queries, query_centroids = k_means(head.q, head.video, head.tensors["query_centroids"], method.iterations)
    keys, key_centroids = k_means(head.k, head.seen(head.video), head.tensors["key_centroids"], method.iterations)
    scores = query_centroids @ key_centroids.T * head.scale + torch.tensor([float(len(c)) for c in keys]).log()
    at_least = math.floor(method.min_keep * len(keys))
    return head.attend(queries, keys, [until_mass(row, method.mass, at_least) for row in scores])


vsa_h3 = vsa
