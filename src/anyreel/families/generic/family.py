"""What any Diffusers pipeline takes, read from its signature and configs."""

import inspect
import re
from functools import cached_property
from typing import Any

from anyreel import checkpoints
from anyreel.checkpoints import Checkpoint
from anyreel.errors import SettingsError, UnsupportedError, suggest
from anyreel.families.base import Execution, Family, Monitor, Stages
from anyreel.families.generic.sizes import size_rules
from anyreel.settings import DEFAULT_FPS, Request

# Our settings, and the parameter names that pipelines have for each.
_PARAMETERS = {
    "prompt": ("prompt",),
    "negative_prompt": ("negative_prompt",),
    "width": ("width",),
    "height": ("height",),
    "num_frames": ("num_frames", "video_length"),
    "fps": ("fps", "frame_rate", "target_fps"),
    "num_inference_steps": ("num_inference_steps",),
    "guidance_scale": ("guidance_scale",),
}
_DRIVEN_BY_US = {
    "generator": "Use seed.",
    "batch_size": "Use num_outputs.",
    "num_images_per_prompt": "Use num_outputs.",
    "num_videos_per_prompt": "Use num_outputs.",
    "output_type": "The result always holds both frames and latents.",
    "return_dict": "The result always holds both frames and latents.",
}
# These default `image` to None and then fail without one.
_NEEDS_IMAGE = re.compile(r"Img2Img|ImageToImage|ImageToVideo|I2V|Inpaint|Upscale|Pix2Pix")


class GenericFamily(Family):
    name = "generic"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        _, *parameters = inspect.signature(checkpoints.pipeline_class(checkpoint).__call__).parameters.values()
        self.parameters = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if not {"generator", "output_type"} <= self.parameters.keys() or "num_waveforms_per_prompt" in self.parameters:
            raise UnsupportedError(
                f"{checkpoint.pipeline_class} does not make pictures from a seed. anyreel runs image and video models."
            )
        if not any(component.is_autoencoder for component in checkpoint.components.values()):
            self.float32_reason = "this pipeline samples pixels in the model's own dtype, so rounding would add up"
        self.names = {
            setting: name for setting, names in _PARAMETERS.items() for name in names if name in self.parameters
        }

    @cached_property
    def shift_option(self) -> str | None:
        """The scheduler's name for `flow_shift`, if it has a fixed one."""
        config = self._config("scheduler")
        if config.get("use_dynamic_shifting"):
            return None
        return "flow_shift" if config.get("use_flow_sigmas") else "shift" if "shift" in config else None

    def defaults(self) -> dict[str, Any]:
        defaults = {
            setting: None if (default := self.parameters[name].default) is inspect.Parameter.empty else default
            for setting, name in self.names.items()
        }
        if "num_frames" in defaults:
            defaults.setdefault("fps", None)
        if self.shift_option:
            defaults["flow_shift"] = self._config("scheduler").get(self.shift_option)
        return defaults

    def check(self, request: Request) -> list[str]:
        pipeline = self.checkpoint.pipeline_class
        reserved = _DRIVEN_BY_US | {name: f"Use the setting {setting}." for setting, name in self.names.items()}
        for name in request.pipeline_options:
            if name in reserved:
                raise SettingsError(f"pipeline_options cannot set {name}. {reserved[name]}")
            if name not in self.parameters:
                free = self.parameters.keys() - reserved.keys()
                hint = suggest(name, free) if free else "It has none."
                raise SettingsError(f"{pipeline} has no pipeline option {name!r}. {hint}")
        for name, parameter in self.parameters.items():
            required = parameter.default is parameter.empty or (name == "image" and _NEEDS_IMAGE.search(pipeline))
            if required and name not in reserved and name not in request.pipeline_options:
                raise SettingsError(f"{pipeline} needs {name}. Pass it in pipeline_options.")
        defaults = self.defaults()
        if isinstance(request.pipeline_options.get("image"), str):
            raise SettingsError("pipeline_options.image takes a picture, not a path. Pass a PIL image from Python.")
        # A pipeline that bins sizes makes the nearest one that it can, and resizes the result.
        for name, rule in (
            {} if self._option(request, "use_resolution_binning") else size_rules(self.checkpoint)
        ).items():
            # The rule is inferred, so it is trusted only if the pipeline's own default obeys it.
            if name in defaults and (defaults[name] is None or rule.allows(defaults[name])):
                rule.check(name, getattr(request, name))
        self._check_steps(request)
        return self._without_effect(request, defaults)

    def _check_steps(self, request: Request) -> None:
        config = self._config("scheduler")
        limit = config.get("num_train_timesteps", 0) - config.get("steps_offset", 0)
        # Continuous-time schedulers set it to 1.
        if 1 < limit < (request.num_inference_steps or 0):
            raise SettingsError(
                f"This model's scheduler cannot take {request.num_inference_steps} steps. "
                f"Use num_inference_steps {limit} or fewer."
            )

    def _without_effect(self, request: Request, defaults: dict[str, Any]) -> list[str]:
        notes = []
        # In these pipelines `guidance_scale` is an input of the model, and `true_cfg_scale` is the usual guidance.
        embedded = "true_cfg_scale" in self.parameters
        guidance = self._option(request, "true_cfg_scale") if embedded else request.guidance_scale
        if request.negative_prompt and isinstance(guidance, int | float) and guidance <= 1:
            setting = "pipeline_options.true_cfg_scale" if embedded else "guidance_scale"
            notes.append(f"negative_prompt has no effect, because {setting} is 1 or less.")
        ignored = embedded and self._config("transformer").get("guidance_embeds") is False
        if ignored and request.guidance_scale != defaults.get("guidance_scale"):
            notes.append("guidance_scale has no effect on this model. Use pipeline_options.true_cfg_scale.")
        if "num_frames" in defaults and request.fps is None:
            notes.append(f"This pipeline does not state its frame rate, so files are saved at {DEFAULT_FPS}. Set fps.")
        return notes

    def _option(self, request: Request, name: str) -> Any:
        return request.pipeline_options.get(name, self.parameters[name].default) if name in self.parameters else None

    def _config(self, component: str) -> dict[str, Any]:
        return self.checkpoint.components[component].config if component in self.checkpoint.components else {}

    def arguments(self, request: Request) -> dict[str, Any]:
        """The request in the pipeline's own words."""
        values = {name: getattr(request, setting) for setting, name in self.names.items()}
        if (name := self.names.get("fps")) and request.fps and request.fps.is_integer():
            values[name] = int(request.fps)
        return {name: value for name, value in values.items() if value is not None} | request.pipeline_options

    def load(self, execution: Execution, monitor: Monitor) -> Stages:
        from anyreel.families.generic.stages import PipelineStages

        return PipelineStages(self, execution, monitor)
