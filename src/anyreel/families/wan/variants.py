"""Tells Wan's variants apart by their configs and tensors, and knows what their makers recommend."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, Self

from anyreel.checkpoints import Checkpoint

# How a picture becomes the first frame: as further input channels, or as a latent frame that is never noised.
Conditioning = Literal["channels", "first_frame"]

SAMPLER_OF_PIPELINE = {
    "WanPipeline": "scheduler",
    "WanImageToVideoPipeline": "scheduler",
    "WanDMDPipeline": "dmd",
    "WanImageToVideoDmdPipeline": "dmd",
    "TurboDiffusionPipeline": "rcm",
    "TurboDiffusionI2VPipeline": "rcm",
}
# The layer of each block that training with an attention method adds.
TRAINED_LAYERS = {"vsa": "to_gate_compress", "sla": "attn1.attn_impl.proj_l"}

_CONVERTERS_SHIFT = 3  # Diffusers' converter writes this whatever the model was tuned for.
_HEADS_OF_14B = 40
_480P, _720P = {"width": 832, "height": 480}, {"width": 1280, "height": 720}


@dataclass(frozen=True)
class Variant:
    conditioning: Conditioning | None
    experts: tuple[str, ...]  # the transformers' components, from high noise to low
    boundary: float | None  # the timestep under which the second expert runs
    is_14b: bool
    sampler: str
    trained_attention: str | None

    @classmethod
    def of(cls, checkpoint: Checkpoint, tensors: Collection[str]) -> Self:
        config = checkpoint.components["transformer"].config
        conditioning: Conditioning | None = None
        if checkpoint.index.get("expand_timesteps"):
            conditioning = "first_frame"
        elif config["in_channels"] > (config.get("out_channels") or config["in_channels"]):
            conditioning = "channels"
        ratio = checkpoint.index.get("boundary_ratio") if "transformer_2" in checkpoint.components else None
        levels = checkpoint.components["scheduler"].config.get("num_train_timesteps", 1000)
        trained = next((name for name, layer in TRAINED_LAYERS.items() if f"blocks.0.{layer}.weight" in tensors), None)
        return cls(
            conditioning,
            ("transformer",) if ratio is None else ("transformer", "transformer_2"),
            None if ratio is None else ratio * levels,
            config["num_attention_heads"] == _HEADS_OF_14B,
            # TurboWan may call itself a plain Wan pipeline. VSA's gates say less: they come without distilling too.
            "rcm" if trained == "sla" else SAMPLER_OF_PIPELINE[checkpoint.pipeline_class],
            trained,
        )

    def recommended(self, stored_shift: float | None) -> dict[str, Any]:
        """The request settings for the checkpoint's own scheduler, whose shift is `stored_shift`."""
        from_image = self.conditioning == "channels"
        values: dict[str, Any] = {"num_frames": 81, "fps": 16, "num_inference_steps": 50, "guidance_scale": 5} | _480P
        shift = stored_shift
        if self.conditioning == "first_frame":
            values |= {"width": 1280, "height": 704, "num_frames": 121, "fps": 24}
            shift = 5
        elif self.boundary is not None:
            high, low, shift = (3.5, 3.5, 5) if from_image else (4, 3, 12)
            values |= _720P | {"num_inference_steps": 40, "guidance_scale": high, "guidance_scale_2": low}
        elif from_image:
            # The 480p and 720p models differ in nothing but their weights and, at best, this shift.
            values |= {"num_inference_steps": 40} | (_720P if (stored_shift or 0) >= 5 else {})
        elif self.is_14b and self.sampler != "dmd":
            values |= _720P
            shift = 5
        if stored_shift is not None:
            values["flow_shift"] = shift if stored_shift == _CONVERTERS_SHIFT else stored_shift
        return values

    def attention_options(self) -> dict[str, Any]:
        """Those that `trained_attention` was trained with."""
        return {"sparsity": 0.9 if self.is_14b else 0.8} if self.trained_attention == "vsa" else {"keep": 0.1}
