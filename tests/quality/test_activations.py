import pytest
import torch
import torch.nn.functional as F
from torch import nn

from quality.activations import PHOTOGRAPHS, capture, ddpm, dinov2, photograph


def attend(call):
    weights = (torch.einsum("bqhd,bkhd->bhqk", call.q, call.k) * call.scale).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, call.v).flatten(2)


def test_capture_records_inside_the_block_only():
    model = nn.Sequential(nn.Linear(4, 4))
    q, k, v = torch.randn(3, 1, 2, 5, 4, generator=torch.Generator().manual_seed(0))
    with capture(model) as seen:
        model(q)
        outputs = [F.scaled_dot_product_attention(q, k, v), F.scaled_dot_product_attention(q, key=k, value=v, scale=2)]
    model(F.scaled_dot_product_attention(q, k, v))

    [linear] = seen.linear
    assert (linear.name, linear.layer) == ("0", model[0])
    assert torch.equal(linear.x, q)
    for call, output in zip(seen.attention, outputs, strict=True):
        torch.testing.assert_close(attend(call), output.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("name", PHOTOGRAPHS)
def test_photographs(name):
    pixels = photograph(name, 518)
    assert pixels.shape == (1, 3, 518, 518)
    assert 0 <= pixels.min() < 0.2 < 0.8 < pixels.max() <= 1


def test_an_unknown_photograph_lists_the_others():
    with pytest.raises(ValueError, match="astronaut"):
        photograph("fox", 32)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("source", "calls", "shape", "projections"),
    [(dinov2, 12, (1, 1370, 6, 64), ("output.dense", "o_proj")), (ddpm, 6, (1, 256, 1, 256), ("to_out.0",))],
)
def test_captured_attention_gives_the_input_of_the_next_layer(source, calls, shape, projections):
    seen = source()
    outputs = [each.x for each in seen.linear if each.name.endswith(projections)]
    assert len(seen.attention) == len(outputs) == calls
    assert seen.attention[0].q.shape == shape
    for index in (0, -1):
        torch.testing.assert_close(attend(seen.attention[index]), outputs[index], rtol=1e-4, atol=1e-4)
