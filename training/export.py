"""Writes trained stages as a checkpoint folder in Diffusers' layout."""

import json
from pathlib import Path

from diffusers import UniPCMultistepScheduler, WanPipeline

from quality.prompts import COLOURS, DIRECTIONS, SHAPES
from training import clips
from training.text import OTHER_WORDS, build_text_encoder, build_tokenizer
from training.transformer import FLOW_SHIFT, TransformerStage
from training.vae import DecoderStage, EncoderStage, build_vae

MANIFEST = {
    "version": 1,
    "description": "A tiny demo and test model: it draws one coloured shape moving across a plain background.",
    "defaults": {
        "width": clips.SIZE,
        "height": clips.SIZE,
        "num_frames": clips.FRAMES,
        "fps": 16,
        "num_inference_steps": 20,
        "guidance_scale": 1.5,
    },
    "vocabulary": {
        "colours": list(COLOURS),
        "shapes": list(SHAPES),
        "directions": list(DIRECTIONS),
        "other": list(OTHER_WORDS),
    },
}


def export(
    folder: Path, *, transformer: TransformerStage, decoder: DecoderStage, encoder: EncoderStage, seed: int
) -> None:
    """`seed` must be the one that the stages were built with, since the text encoder is made from it again."""
    vae = build_vae(seed)
    vae.decoder.load_state_dict(decoder.model.state_dict())
    vae.encoder.load_state_dict(encoder.model.state_dict())
    pipeline = WanPipeline(
        tokenizer=build_tokenizer(),
        text_encoder=build_text_encoder(seed),
        transformer=transformer.model,
        vae=vae,
        scheduler=UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=FLOW_SHIFT
        ),
    )
    pipeline.save_pretrained(folder)
    (folder / "anyreel.json").write_text(json.dumps(MANIFEST, indent=2) + "\n")
