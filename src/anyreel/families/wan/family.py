"""Wan2.1 text-to-video: its defaults and the sizes that it can make."""

from typing import Any

from anyreel.checkpoints import Checkpoint
from anyreel.errors import CheckpointError, SettingsError, suggest
from anyreel.families.base import AttentionShape, Execution, Family, Monitor, Stages
from anyreel.families.sizes import SizeRule
from anyreel.settings import Request

_CLASSES = {
    "transformer": "WanTransformer3DModel",
    "vae": "AutoencoderKLWan",
    "text_encoder": "UMT5EncoderModel",
}
_DEFAULTS = {"width": 832, "height": 480, "num_frames": 81, "fps": 16, "num_inference_steps": 50, "guidance_scale": 5}
_DEFAULTS_14B = {"width": 1280, "height": 720}
_CONVERTERS_SHIFT = 3  # Diffusers writes this into every Wan2.1 checkpoint, though the 14B was tuned for 5.
_OPTIONS = ("max_sequence_length",)


class WanFamily(Family):
    name = "wan"
    streams_text_encoder = True

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        components = checkpoint.components
        return (
            checkpoint.pipeline_class == "WanPipeline"
            and all(name in components and components[name].class_name == kind for name, kind in _CLASSES.items())
            and "transformer_2" not in components
            and not checkpoint.index.get("expand_timesteps")
            and not components["vae"].config.get("patch_size")
        )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if missing := {"tokenizer", "scheduler"} - checkpoint.components.keys():
            raise CheckpointError(f"{checkpoint.name} has no {min(missing)}. Use a complete Wan checkpoint.")
        self.transformer = checkpoint.components["transformer"].config
        self.scheduler = checkpoint.components["scheduler"].config
        vae = checkpoint.components["vae"].config
        self.time_factor: int = vae.get("scale_factor_temporal") or 4
        self.space_factor: int = vae.get("scale_factor_spatial") or 8
        self.shift_option = next((name for name in ("flow_shift", "shift") if name in self.scheduler), None)

    def defaults(self) -> dict[str, Any]:
        is_14b = (self.transformer["num_layers"], self.transformer["num_attention_heads"]) == (40, 40)
        shift = {"flow_shift": self.scheduler[self.shift_option]} if self.shift_option else {}
        if is_14b and shift.get("flow_shift") == _CONVERTERS_SHIFT:
            shift = {"flow_shift": 5}
        return {"prompt": None, "negative_prompt": ""} | _DEFAULTS | shift | (_DEFAULTS_14B if is_14b else {})

    def check(self, request: Request) -> list[str]:
        if request.prompt is not None and request.negative_prompt and not uses_guidance(request):
            notes = ["negative_prompt has no effect, because guidance_scale is 1 or less."]
        else:
            notes = []
        _, patch_height, patch_width = self.transformer["patch_size"]
        positions = self.transformer.get("rope_max_seq_len", 1024)
        for name, patch in (("width", patch_width), ("height", patch_height)):
            step = self.space_factor * patch
            SizeRule(step, step, step * positions).check(name, getattr(request, name))
        SizeRule(self.time_factor, 1, 1 + self.time_factor * (positions - 1)).check("num_frames", request.num_frames)
        for name, value in request.pipeline_options.items():
            if name not in _OPTIONS:
                raise SettingsError(f"Wan has no pipeline option {name!r}. {suggest(name, _OPTIONS)}")
            if type(value) is not int or not 1 <= value <= 4096:
                raise SettingsError(f"Invalid {name} {value!r}: it should be a whole number from 1 to 4096.")
        return notes

    def latent_shape(self, request: Request) -> tuple[int, int, int, int]:
        """Channels, frames, height and width."""
        assert request.num_frames and request.height and request.width
        frames = (request.num_frames - 1) // self.time_factor + 1
        return (
            self.transformer["in_channels"],
            frames,
            request.height // self.space_factor,
            request.width // self.space_factor,
        )

    def attention_shape(self, request: Request) -> AttentionShape:
        config = self.transformer
        tokens = 1
        for size, patch in zip(self.latent_shape(request)[1:], config["patch_size"], strict=True):
            tokens *= size // patch
        return AttentionShape(tokens, config["num_attention_heads"], config["attention_head_dim"], config["num_layers"])

    def load(self, execution: Execution, monitor: Monitor) -> Stages:
        # Planning, and refusing, should not wait for Diffusers to import.
        from anyreel.families.wan.stages import WanStages

        return WanStages(self, execution, monitor)


def uses_guidance(request: Request) -> bool:
    return (request.guidance_scale or 0) > 1
