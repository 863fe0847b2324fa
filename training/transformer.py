"""The denoiser: its initial weights, a cheaper forward for training, and the flow-matching loss."""

import random

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from training import clips
from training.loop import Stage
from training.text import TEXT_DIM, build_text_encoder, build_tokenizer, random_caption

# A plain shape shows through heavy noise, so its place and kind are settled at σ > 0.9. The shift puts steps there.
FLOW_SHIFT = 8.0
TEXT_LENGTH = 512
_HEADS, _HEAD_DIM = 2, 64
_LATENT_FRAMES_PER_BATCH = 32


@torch.no_grad()
def build_transformer(seed: int) -> WanTransformer3DModel:
    """A model that starts out passing its input through, with attention that favours neighbours."""
    torch.manual_seed(seed)
    model = WanTransformer3DModel(
        num_attention_heads=_HEADS, attention_head_dim=_HEAD_DIM, text_dim=TEXT_DIM, freq_dim=64, ffn_dim=256,
        num_layers=5,
    )  # fmt: skip
    # Under heavy noise the velocity is nearly the input itself.
    embedding = nn.init.orthogonal_(model.patch_embedding.weight, gain=2**0.5)
    model.proj_out.weight.copy_(embedding.permute(2, 3, 4, 1, 0).flatten(0, 3) / 2)
    model.condition_embedder.time_proj.weight.zero_()
    model.condition_embedder.text_embedder.linear_2.weight.mul_(4)
    # Equal biases of queries and keys on the fast rotary pairs make near tokens score high.
    nearby = torch.zeros(_HEADS, _HEAD_DIM)
    for axis_start in (0, model.rope.t_dim, model.rope.t_dim + model.rope.h_dim):
        for head in range(_HEADS):
            nearby[head, [axis_start + 2 * head, axis_start + 2 * head + 2]] = 3.0
    for block in model.blocks:
        block.scale_shift_table.zero_()[:, [2, 5]] = 1.0  # the two gates
        block.attn1.to_q.bias.copy_(nearby.flatten())
        block.attn1.to_k.bias.copy_(nearby.flatten())
        for attention in (block.attn1, block.attn2):
            attention.norm_q.weight.fill_(1.4)
            attention.norm_k.weight.fill_(1.4)
        for output in (block.attn1.to_out[0], block.attn2.to_out[0], block.ffn.net[2]):
            output.weight.zero_()
            output.bias.zero_()
    return model


def _attend(layer: nn.Module, x: Tensor, context: Tensor, turn: Tensor | None, bias: Tensor | None) -> Tensor:
    q, k, v = layer.norm_q(layer.to_q(x)), layer.norm_k(layer.to_k(context)), layer.to_v(context)
    q, k, v = (part.unflatten(2, (_HEADS, -1)) for part in (q, k, v))
    if turn is not None:
        q, k = (torch.view_as_real(torch.view_as_complex(p.unflatten(3, (-1, 2))) * turn).flatten(3) for p in (q, k))
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias)
    return layer.to_out[0](out.transpose(1, 2).flatten(2))


def forward(
    model: WanTransformer3DModel, latents: Tensor, timestep: Tensor, text: Tensor, mask: Tensor, padding: float = 1.0
) -> tuple[Tensor, list[Tensor]]:
    """The stock model's velocity for `text` zero-padded to 512 tokens, and the output of each block.

    The n padding tokens are all alike, so one key with a bias of log(n) stands for them. `padding` scales that bias.
    """
    text = F.pad(text * mask[..., None], (0, 0, 0, 1))
    padding_bias = padding * (TEXT_LENGTH - mask.sum(1, keepdim=True)).log()
    bias = torch.cat([mask.float().log(), padding_bias], dim=1)[:, None, None]
    cos, sin = model.rope(latents)
    turn = torch.complex(cos[..., ::2].float(), sin[..., ::2].float())
    time, modulation, text, _ = model.condition_embedder(timestep, text)

    patches = model.patch_embedding(latents)
    x = patches.flatten(2).transpose(1, 2).contiguous()
    outputs = []
    for block in model.blocks:
        table = block.scale_shift_table + modulation.unflatten(1, (6, -1))
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = table.chunk(6, dim=1)
        normed = torch.addcmul(shift, block.norm1(x), 1 + scale)
        x = torch.addcmul(x, _attend(block.attn1, normed, normed, turn, None), gate)
        x = x + _attend(block.attn2, block.norm2(x), text, None, bias)
        x = torch.addcmul(x, block.ffn(torch.addcmul(ffn_shift, block.norm3(x), 1 + ffn_scale)), ffn_gate)
        outputs.append(x)
    shift, scale = (model.scale_shift_table + time[:, None]).chunk(2, dim=1)
    x = model.proj_out(model.norm_out(x) * (1 + scale) + shift)
    x = x.view(len(x), *patches.shape[2:], 2, 2, -1)  # batch, frame, row, column, patch row, patch column, channel
    return x.permute(0, 6, 1, 2, 4, 3, 5).reshape(latents.shape), outputs


class TransformerStage(Stage):
    muon_rate = 0.012
    adam_rate = 0.003

    def __init__(self, seed: int) -> None:
        super().__init__()
        tokenizer, text_encoder = build_tokenizer(), build_text_encoder(seed)

        def encode(captions: list[str]) -> tuple[Tensor, Tensor]:
            tokens = tokenizer(captions, padding=True, return_tensors="pt")
            return text_encoder(tokens.input_ids, tokens.attention_mask).last_hidden_state, tokens.attention_mask

        self.encode = encode
        self.model = build_transformer(seed)
        # Rotary positions are relative. Asking each token where it is teaches the model to find the picture's edges.
        self.position_probe = nn.Linear(_HEADS * _HEAD_DIM, 3)

    def takes_muon(self, name: str) -> bool:
        layers = ("attn1.to_", "attn2.to_q", "attn2.to_out", "ffn.")
        return name.endswith("weight") and any(layer in name for layer in layers)

    def loss(self, rng: random.Random, progress: float) -> Tensor:
        # Short clips come first: they give more examples for the same work.
        frames = rng.choice([2, 3, 4] if progress < 0.25 else [3, 4, 5, 8] if progress < 0.55 else [5, 8, 8, 8, 8])
        batch = [clips.random_clip(rng, 4 * frames - 3) for _ in range(_LATENT_FRAMES_PER_BATCH // frames)]
        clean = clips.normalise(torch.stack([clips.to_latents(clips.coverage(c), c.scene.colour) for c in batch]))
        text, mask = self.encode([random_caption(rng, clip.scene) for clip in batch])

        level = (torch.arange(len(batch)) + torch.rand(len(batch))) / len(batch)
        sigma = FLOW_SHIFT * level / (1 + (FLOW_SHIFT - 1) * level)
        noise = torch.randn_like(clean)
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1, 1))
        # At full weight from the start, the padding would drown the words before they are learned.
        velocity, outputs = forward(self.model, noisy, 1000 * sigma, text, mask, padding=min(1.0, progress / 0.2))
        # The error in the clean latents, counted less under the heaviest noise, where most of it is chance.
        weight = sigma**2 * ((1 - sigma) / 0.03).clamp(1, 4)
        flow = (weight * (velocity - (noise - clean)).square().flatten(1).mean(1)).mean()

        axes = [(torch.arange(n) - (n - 1) / 2) / 2.3 for n in (frames, clips.SIZE // 16, clips.SIZE // 16)]
        position = (self.position_probe(outputs[1]) - torch.cartesian_prod(*axes)).square().mean()
        return flow + 0.2 * max(0.0, 1 - progress / 0.6) * position
