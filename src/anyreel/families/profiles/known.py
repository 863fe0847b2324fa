"""The profiles. docs/models.md says how to add one."""

from anyreel.families.profiles import grids
from anyreel.families.profiles.profile import Config, Profile, Recommended

_BLOCKS = {"transformer_blocks": "num_layers"}
_DOUBLE_THEN_SINGLE_BLOCKS = _BLOCKS | {"single_transformer_blocks": "num_single_layers"}


def _cogvideox_sides(config: Config) -> dict[str, tuple[int, int]]:
    sides = {name: config[f"sample_{name}"] for name in ("width", "height")}
    if config["use_learned_positional_embeddings"]:
        return {name: (side, side) for name, side in sides.items()}
    return {name: (1, side) for name, side in sides.items()} if config["patch_size_t"] else {}


def _sd3_sides(config: Config) -> dict[str, tuple[int, int]]:
    positions = config["pos_embed_max_size"]
    return dict.fromkeys(("width", "height"), (1, positions * config["patch_size"])) if positions else {}


PROFILES = (
    Profile(
        name="hunyuan-video",
        title="HunyuanVideo",
        transformer="HunyuanVideoTransformer3DModel",
        pipelines=("HunyuanVideoPipeline", "HunyuanVideoImageToVideoPipeline", "HunyuanSkyreelsImageToVideoPipeline"),
        blocks=_DOUBLE_THEN_SINGLE_BLOCKS,
        grid=grids.from_latents,
        text="last",
        padding_mask="encoder_attention_mask",
        recommended=(Recommended({"fps": 24}),),
    ),
    Profile(
        name="ltx-video",
        title="LTX-Video",
        transformer="LTXVideoTransformer3DModel",
        pipelines=("LTXPipeline", "LTXImageToVideoPipeline", "LTXConditionPipeline"),
        blocks=_BLOCKS,
        grid=grids.from_sides_or_coordinates,
        text="apart",
    ),
    Profile(
        name="cogvideox",
        title="CogVideoX",
        transformer="CogVideoXTransformer3DModel",
        pipelines=("CogVideoXPipeline", "CogVideoXImageToVideoPipeline"),
        blocks=_BLOCKS,
        grid=grids.from_latents_with_frames_first,
        text="first",
        recommended=(
            Recommended({"width": 720, "height": 480, "num_frames": 49, "fps": 8}),
            Recommended({"width": 1360, "height": 768, "num_frames": 81, "fps": 16}, when="patch_size_t"),  # 1.5
        ),
        latent_frames_step=2,
        side_limits=_cogvideox_sides,
    ),
    Profile(
        name="flux",
        title="FLUX.1",
        transformer="FluxTransformer2DModel",
        pipelines=("FluxPipeline", "FluxImg2ImgPipeline"),
        blocks=_DOUBLE_THEN_SINGLE_BLOCKS,
        grid=grids.from_image_ids,
        text="first",
        recommended=(
            Recommended({"width": 1024, "height": 1024, "num_inference_steps": 28, "guidance_scale": 3.5}),
            Recommended({"num_inference_steps": 4, "guidance_scale": 0}, unless="guidance_embeds"),  # schnell
        ),
    ),
    Profile(
        name="qwen-image",
        title="Qwen-Image",
        transformer="QwenImageTransformer2DModel",
        pipelines=("QwenImagePipeline", "QwenImageImg2ImgPipeline"),
        blocks=_BLOCKS,
        grid=grids.from_image_shapes,
        text="first",
        recommended=(Recommended({"width": 1328, "height": 1328}),),
        parameters={"guidance_scale": "true_cfg_scale"},
        blank_negative_prompt=" ",
    ),
    Profile(
        name="sd3",
        title="Stable Diffusion 3.5",
        transformer="SD3Transformer2DModel",
        pipelines=("StableDiffusion3Pipeline", "StableDiffusion3Img2ImgPipeline"),
        blocks=_BLOCKS,
        grid=grids.from_latents,
        text="last",
        more_text_tokens=77,  # CLIP's
        second_attention=True,
        recommended=(
            Recommended({"width": 1024, "height": 1024}),
            Recommended({"num_inference_steps": 28, "guidance_scale": 3.5}, when="qk_norm"),  # 3.5 Large
            Recommended({"num_inference_steps": 40, "guidance_scale": 4.5}, when="dual_attention_layers"),  # Medium
        ),
        side_limits=_sd3_sides,
    ),
)
