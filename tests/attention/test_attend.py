import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from anyreel.attention import SLA, STA, VSA, AttentionContext, attend
from anyreel.errors import SettingsError, UnsupportedError
from anyreel.kernels import recording
from tests.kernels.reference import reference_attention

GENERATOR = torch.Generator().manual_seed(0)
Q, K, V = torch.randn(3, 2, 24, 3, 8, generator=GENERATOR)
MASK = torch.rand(2, 24, generator=GENERATOR) > 0.4
BIAS = torch.randn(2, 3, 24, generator=GENERATOR)


@pytest.mark.parametrize("kernel", ["auto", "sdpa", "portable"])
@pytest.mark.parametrize("mask", [MASK, MASK.long(), MASK[:, None], MASK[:, None, None], MASK[0]])
def test_masks_in_every_form_join_the_bias(mask, kernel):
    bias = BIAS.masked_fill(~(MASK[0] if mask.ndim == 1 else MASK[:, None]), -math.inf)
    expected = reference_attention(Q[:, :7], K, V, key_bias=bias, scale=0.3)
    actual = attend(Q[:, :7], K, V, key_mask=mask, key_bias=BIAS.double(), scale=0.3, return_lse=True, kernel=kernel)
    torch.testing.assert_close(actual, tuple(x.float() for x in expected))


def test_empty_inputs():
    assert attend(Q[:, :0], K, V).shape == (2, 0, 3, 8)
    assert attend(Q[:0], K[:0], V[:0], VSA(), grid=(4, 6)).shape == (0, 24, 3, 8)
    out, lse = attend(Q, K[:, :0], V[:, :0], return_lse=True)
    assert torch.equal(out, torch.zeros_like(Q))
    assert torch.equal(lse, torch.full((2, 24, 3), -math.inf))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((Q[0], K, V), {}, r"q must be a tensor \[batch, tokens, heads, head_dim\], not \[24, 3, 8\]"),
        ((Q, K.numpy(), V), {}, "k must be a tensor"),
        ((Q, K[:, :, :1], V[:, :, :1]), {}, "grouped heads"),
        ((Q, K, V[:, :5]), {}, "do not fit together"),
        ((Q, K, V.half()), {}, "one floating-point dtype"),
        ((Q.int(), K.int(), V.int()), {}, "one floating-point dtype"),
        ((Q, K, V.to("meta")), {}, "one device"),
        ((Q, K, V), {"scale": math.nan}, "finite"),
        ((Q, K, V), {"key_mask": MASK.float()}, "as key_bias"),
        ((Q, K, V), {"key_bias": MASK}, "as key_mask"),
        ((Q, K, V), {"key_mask": MASK.tolist()}, "must be a tensor"),
        ((Q, K, V), {"key_mask": MASK[:, :5]}, r"must be \[24\]"),
        ((Q, K, V), {"key_mask": torch.ones(2, 3, 24, 24).bool()}, "vary by query"),
        ((Q, K, V), {"kernel": "portible"}, "Did you mean 'portable'"),
        ((Q, K, V), {"precision": "int4"}, "Unknown attention precision"),
        ((Q, K, V), {"tensors": {"gate": Q}}, "takes no tensors"),
        ((Q, K, V, "vsa"), {}, "build_method"),
        ((Q, K, V, VSA), {}, "an instance"),
        ((Q, K, V, VSA()), {}, "pass grid="),
        ((Q[:, :6], K, V, VSA()), {"grid": (2, 3)}, "for self-attention"),
        ((Q, K, V, VSA()), {"grid": (2, 3, 3)}, "holds 18 tokens, but the sequence has 24"),
        ((Q, K, V, VSA()), {"grid": (2, 3.0, 4)}, "grid must be"),
        ((Q, K, V, VSA()), {"grid": (-4, -6)}, "grid must be"),
        ((Q, K, V, VSA()), {"grid": 24}, "grid must be"),
        ((Q, K, V, SLA()), {"context": AttentionContext(text=(3, 9))}, "first or last"),
        ((Q, K, V, SLA()), {"context": AttentionContext(text=(20, 30))}, "within 24 tokens"),
        ((Q, K, V, SLA()), {"context": AttentionContext(text=(0, 24))}, "no video"),
        ((Q, K, V, VSA()), {"grid": (4, 6), "tensors": {"gates": Q}}, "Did you mean 'gate'"),
        ((Q, K, V, STA()), {"grid": (4, 6), "tensors": {"gate": Q}}, "takes none"),
        ((Q, K, V, VSA()), {"grid": (4, 6), "tensors": {"gate": Q.flatten(2)}}, r"must be \[2, 24, 3, 8\]"),
    ],
)
def test_mistakes_name_their_fix(arguments, options, message):
    with pytest.raises(SettingsError, match=message):
        attend(*arguments, **options)


def test_a_dense_kernel_never_stands_in_for_a_sparse_method():
    with pytest.raises(UnsupportedError, match=r"does not support block tables.*portable"):
        attend(Q, K, V, VSA(), grid=(4, 6), kernel="sdpa")


@pytest.mark.parametrize("kernel", ["auto", "sdpa", "portable"])
def test_from_inside_an_interception_of_sdpa(kernel):
    class Intercept(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is scaled_dot_product_attention:
                return attend(*(x.transpose(1, 2) for x in args), kernel=kernel).transpose(1, 2)
            return function(*args, **kwargs or {})

    with Intercept(), recording() as usage:
        out = scaled_dot_product_attention(Q, K, V)
        attend(Q, K, V, kernel=kernel)
    torch.testing.assert_close(out, scaled_dot_product_attention(Q, K, V))
    assert sum(entry["calls"] for entry in usage.summary()) == 2


def test_dense_attention_compiles_into_one_graph_for_all_lengths():
    def layer(q, k, v, mask):
        out, lse = attend(q * 2, k, v, key_mask=mask, return_lse=True)
        return out.flatten(2) + attend(q, k, v).flatten(2), lse

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (24, 17, 11):
        arguments = [x[:, :tokens].clone() for x in (Q, K, V, MASK)]
        stance = "default" if tokens == 24 else "fail_on_recompile"
        with torch.compiler.set_stance(stance), recording() as usage:
            result = compiled(*arguments)
        torch.testing.assert_close(result, layer(*arguments))
        assert sum(entry["calls"] for entry in usage.summary()) == 2


@pytest.mark.parametrize("method", [None, VSA(sparsity=0.5, tile=(1, 2, 2))])
def test_methods_and_gradients_run_between_compiled_graphs(method):
    def loss(q):
        return attend(q * 2, K, V, method, grid=(4, 6)).square().sum()

    q = Q.clone().requires_grad_()
    compiled = torch.compile(loss, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(q), q), torch.autograd.grad(loss(q), q))
