"""Outputs of the methods' own implementations. They are not in this repository: set ATTENTION_CASES to their folder."""

import json
import os
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from anyreel.attention import BSA, NABLA, SLA, STA, SVG2, VSA, VSAH3, AttentionContext, RainFusion, VMoBA, attend
from anyreel.attention.sta import window_mask
from tests.attention.spy import KERNELS, attend_and_watch

FOLDER = os.environ.get("ATTENTION_CASES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="ATTENTION_CASES is not set")
on_each_kernel = pytest.mark.parametrize("kernel", KERNELS)


def load(name):
    with safe_open(Path(FOLDER) / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return {k: x.float() if x.is_floating_point() else x for k, x in tensors.items()}, json.loads(
            file.metadata()["params"]
        )


def blocks_of(perm, sizes):
    """The block of each token, from the reordering and one block size or all of them."""
    labels = torch.arange(len(perm)) // sizes if isinstance(sizes, int) else torch.repeat_interleave(sizes.long())
    return labels[perm.argsort()]


def by_token(mask, query_blocks, key_blocks):
    return mask[:, :, query_blocks][..., key_blocks]


def check(case, params, method, kernel, mask, out="out", **options):
    actual, seen = attend_and_watch(*(case[x] for x in "qkv"), method, grid=params["grid"], kernel=kernel, **options)
    assert torch.equal(seen, mask.float())
    torch.testing.assert_close(actual, case[out], atol=1e-4, rtol=0)


def square_mask(case, sizes):
    blocks = blocks_of(case["perm"], sizes)
    return by_token(case["block_mask"], blocks, blocks)


def test_every_case_has_a_test():
    assert {f"test_{path.stem}" for path in Path(FOLDER).glob("*.safetensors")} <= set(globals())


@on_each_kernel
def test_vsa(kernel):
    case, params = load("vsa")
    method = VSA(sparsity=params["sparsity"], tile=params["tile"])
    check(case, params, method, kernel, square_mask(case, case["block_sizes"]), tensors={"gate": case["gate"]})


@on_each_kernel
def test_vsa_h3(kernel):
    case, params = load("vsa_h3")
    method = VSAH3(sparsity=params["sparsity"], tile=params["tile"], text_competes=params["mode"] == "compete")
    context = AttentionContext(text=(0, *accumulate(params["prefix_segments"])))
    mask = square_mask(case, case["block_sizes"])
    check(case, params, method, kernel, mask, tensors={"gate": case["gate"]}, context=context)


@on_each_kernel
def test_sta(kernel):
    case, params = load("sta")
    check(case, params, STA(tile=params["tile"], window=params["windows"]), kernel, square_mask(case, 16))


def test_sta_masks():
    case, params = load("sta_masks")
    counts = [size // tile for size, tile in zip(params["grid"], params["tile"], strict=True)]
    assert torch.equal(window_mask(counts, torch.tensor(params["windows"])), case["block_mask"][0])


@on_each_kernel
def test_nabla(kernel):
    case, params = load("nabla")
    check(case, params, NABLA(mass=params["P"], window=params["window"]), kernel, square_mask(case, 64))


@on_each_kernel
def test_sla(kernel):
    case, params = load("sla")
    rows = torch.arange(case["q"].shape[1])
    mask = by_token(case["block_mask"], rows // params["block_q"], rows // params["block_k"])
    tensors = {"proj_weight": case["proj_l.weight"], "proj_bias": case["proj_l.bias"]}
    check(case, params, SLA(keep=params["topk_ratio"]), kernel, mask, tensors=tensors)


@on_each_kernel
def test_bsa(kernel):
    case, params = load("bsa")
    kept = torch.zeros(1, 2, 8, 64, dtype=torch.bool).scatter_(3, case["kept_queries"].long(), True)
    check(case, params, BSA(), kernel, square_mask(case, 64) & kept.flatten(2)[:, :, case["perm"].argsort(), None])


@on_each_kernel
def test_rainfusion(kernel):
    case, params = load("rainfusion")
    check(case, params, RainFusion(sparsity=params["sparsity"]), kernel, square_mask(case, params["block"]))


@on_each_kernel
@pytest.mark.parametrize(("layer", "size"), [(0, 2 * 6 * 8), (1, 5 * 3 * 2), (2, 1 * 3 * 4)])
def test_vmoba(kernel, layer, size):
    case, params = load("vmoba")
    config, perm = params["config"], case[f"perm.{layer}"]
    chunks = [
        (config["temporal_chunk_size"], None, None),
        (None, *config["spatial_chunk_size"]),
        config["st_chunk_size"],
    ]
    mask = by_token(case[f"chunk_mask.{layer}"], perm.argsort(), blocks_of(perm, size))
    method = VMoBA(chunks=chunks, threshold=config["moba_threshold"])
    check(case, params, method, kernel, mask, f"out.{layer}", context=AttentionContext(layer=layer))


@on_each_kernel
def test_svg2(kernel):
    case, params = load("svg2")
    method = SVG2(query_clusters=params["num_q_centroids"], key_clusters=params["num_k_centroids"])
    context = AttentionContext()
    attend(case["q"], case["k"], case["v"], method, context=context, kernel=kernel)
    (state,) = context.state.values()
    state.update(query_centroids=case["q_centroids_init"], key_centroids=case["k_centroids_init"])

    labels = zip(case["block_mask"][0], case["q_labels"][0], case["k_labels"][0], strict=True)
    mask = torch.stack([mask[queries][:, keys] for mask, queries, keys in labels])[None]
    check(case, params, method, kernel, mask, context=context)
    torch.testing.assert_close(state["query_centroids"], case["q_centroids"])
    torch.testing.assert_close(state["key_centroids"], case["k_centroids"])
