"""Small pipelines with random weights, scaled so that a fault in attention shows in the result."""

import diffusers
import torch
import transformers

WORDS = ["a", "fox", "on", "ice", "red", "kite", "over", "the", "sea", "blurry"]
WAN_REQUEST = {"width": 96, "height": 64, "num_frames": 9, "num_inference_steps": 3}


def t5_tokenizer(**options):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS)]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, **options)


def sharpened(model):
    """Default weights give near-uniform attention, and zero gates hide whole branches."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.add_(torch.randn_like(weight), alpha=0.1)
            if name.endswith(("norm_q.weight", "norm_k.weight", "to_q.weight", "to_v.weight", "to_out.0.weight")):
                weight.mul_(2)
            if name.endswith("scale_shift_table"):
                weight.normal_(std=0.5)
    return model.eval()


def wan_transformer(**config):
    shape = {"num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 96, "num_layers": 2}
    channels = {"in_channels": 4, "out_channels": 4, "text_dim": 24, "freq_dim": 16, "rope_max_seq_len": 64}
    return sharpened(diffusers.WanTransformer3DModel(**shape | channels | config))


def wan_pipeline(**components):
    torch.manual_seed(0)
    text = transformers.UMT5Config(vocab_size=16, d_model=24, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    text_encoder = transformers.UMT5EncoderModel(text).eval()
    with torch.no_grad():  # A few real tokens must stand out among five hundred of padding.
        text_encoder.encoder.final_layer_norm.weight.mul_(4)
    vae = diffusers.AutoencoderKLWan(
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 1, 2, 2],
        num_res_blocks=1,
        latents_mean=[0.3, -0.2, 0.1, 0.5],
        latents_std=[1.5, 0.8, 2.0, 1.1],
    )
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    parts = {"tokenizer": t5_tokenizer(), "text_encoder": text_encoder, "vae": vae.eval(), "scheduler": scheduler}
    return diffusers.WanPipeline(**parts | {"transformer": wan_transformer()} | components)


def _t5_encoder(width):
    config = transformers.T5Config(vocab_size=16, d_model=width, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config).eval()


def _image_vae(**config):
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return diffusers.AutoencoderKL(block_out_channels=[8, 8, 8], norm_num_groups=4, **levels, **config).eval()


def _clip():
    letters = [chr(code) for code in range(ord("a"), ord("z") + 1)]
    pieces = ["<|startoftext|>", "<|endoftext|>", *letters, *(letter + "</w>" for letter in letters)]
    tokenizer = transformers.CLIPTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)}, merges=[], model_max_length=24
    )
    config = transformers.CLIPTextConfig(
        vocab_size=len(pieces),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    return tokenizer, transformers.CLIPTextModel(config).eval()


def stable_diffusion_pipeline():
    """A UNet, which calls SDPA directly."""
    torch.manual_seed(0)
    tokenizer, text_encoder = _clip()
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    return diffusers.StableDiffusionPipeline(
        vae=_image_vae(),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        unet=sharpened(unet),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def flux_pipeline():
    """Joint attention through Diffusers' dispatcher, with float64 rotary angles."""
    torch.manual_seed(0)
    tokenizer, text_encoder = _clip()
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=24,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 6, 6),
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=_image_vae(shift_factor=0.1),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        text_encoder_2=_t5_encoder(24),
        tokenizer_2=t5_tokenizer(),
        transformer=sharpened(transformer),
    )


def ltx_pipeline():
    """Video, with an additive mask on the text and both guidance branches in one batch."""
    torch.manual_seed(0)
    transformer = diffusers.LTXVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=12,
        cross_attention_dim=24,
        num_layers=1,
        caption_channels=24,
    )
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4,
        block_out_channels=(8, 8, 8, 8),
        decoder_block_out_channels=(8, 8, 8, 8),
        layers_per_block=(1, 1, 1, 1, 1),
        decoder_layers_per_block=(1, 1, 1, 1, 1),
        spatio_temporal_scaling=(True, True, False, False),
        decoder_spatio_temporal_scaling=(True, True, False, False),
        patch_size=2,
    )
    return diffusers.LTXPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        text_encoder=_t5_encoder(24),
        tokenizer=t5_tokenizer(),
        transformer=sharpened(transformer),
    )
