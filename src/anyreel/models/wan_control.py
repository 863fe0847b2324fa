"""Wan's denoisers that follow a clip: VACE and Animate. Their references lead the sequence as whole frames."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from anyreel.errors import SettingsError
from anyreel.layers import REFERENCE, VIDEO, Attend, Grid, TokenLayout
from anyreel.media.clips import Clip
from anyreel.models.base import Config
from anyreel.models.signature import meta
from anyreel.models.sizes import SizeRule
from anyreel.models.tasks import Kind
from anyreel.models.wan import NAMES, Wan, block
from anyreel.parallel.points import Arguments
from anyreel.settings import Request


def vace_block(
    b: Any,
    attend: Attend,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
) -> tuple[Tensor, Tensor]:
    control = control_hidden_states if b.proj_in is None else b.proj_in(control_hidden_states) + hidden_states
    control = block(b, attend, control, encoder_hidden_states, temb, rotary_emb)
    return b.proj_out(control), control


def _after_references(grid: Grid, references: int) -> TokenLayout:
    frames, height, width = grid
    leading = {REFERENCE: references * height * width} if references else {}
    return TokenLayout(leading | {VIDEO: frames * height * width}, grid)


class _FollowsAClip(Wan):
    def reference_frames(self, request: Request) -> int:
        raise NotImplementedError

    @classmethod
    def reference_frames_in(cls, config: Config, call: Arguments) -> int:
        raise NotImplementedError

    def planned_tokens(self, request: Request) -> TokenLayout | None:
        return _after_references(self.planned_grid(request), self.reference_frames(request)) if self.is_known else None

    @classmethod
    def tokens(cls, config: Config, call: Arguments) -> TokenLayout:
        (frames, height, width), references = cls.grid(config, call) or (0, 0, 0), cls.reference_frames_in(config, call)
        return _after_references((frames - references, height, width), references)

    def unpack(self, latents: Tensor, request: Request) -> Tensor:
        return latents[0, :, self.reference_frames(request) :]

    def encoded_frames(self, request: Request) -> int:
        return request.num_frames or 1

    def denoiser_inputs(self, request: Request, dtype: torch.dtype) -> Arguments:
        frames, sides = self.planned_grid(request)[0] + self.reference_frames(request), self.latent_shape(request)[2:]
        return {
            "hidden_states": meta(1, self.config["in_channels"], frames, *sides, dtype=dtype),
            "timestep": meta(1),
            "encoder_hidden_states": meta(1, self.text_tokens(request), self.config["text_dim"], dtype=dtype),
        }


class WanVace(_FollowsAClip):
    name, title, denoiser = "wan-vace", "Wan VACE", "WanVACETransformer3DModel"
    pipelines = ("WanVACEPipeline",)
    tensor_names: ClassVar = {denoiser: NAMES}
    layers = ("vace_blocks", "blocks")
    forwards: ClassVar = {"WanTransformerBlock": block, "WanVACETransformerBlock": vace_block}
    changing = ("encoder_hidden_states",)  # `prepare` cuts its padding off anew at each pass.
    split = replace(
        Wan.split,
        first_block="vace_blocks.0",
        streams={"hidden_states": None, "control_hidden_states": None},
        inputs={"blocks.0": lambda split, call: {"hidden_states": split.cut(call["hidden_states"])}},
    )

    def renaming(self) -> Mapping[str, str]:
        second = {"guidance_scale_2": "guidance_scale_2"} if "transformer_2" in self.checkpoint.components else {}
        return {"control": "video", "extend": "video"} | second

    def recommended(self, asked: Request) -> dict[str, Any]:
        size = {"width": 1280, "height": 720} if self.config["num_attention_heads"] == 40 else {}
        return size | {"fps": 16}

    def check(self, request: Request) -> list[str]:
        if request.video is not None and request.control is not None:
            raise SettingsError(f"{self.title} takes one clip: a video to change or a control to follow. Remove one.")
        return super().check(request)

    def input_arguments(self, request: Request) -> dict[str, Any]:
        """The frames to continue lead the clip, unmasked. Where there is nothing to follow, it is grey."""
        arguments = super().input_arguments(request.model_copy(update={"extend": None}))
        if request.extend is not None:
            head, size = request.extend.pictures(), request.extend.size
            for name, given, colour in (
                ("video", head, "grey"),
                ("mask", [Image.new("RGB", size)] * len(head), "white"),
            ):
                rest = arguments.get(name) or self.frames_of(Image.new("RGB", size, colour), request)
                arguments[name] = given + rest[len(head) :]
        return arguments

    def reference_frames(self, request: Request) -> int:
        return len(request.reference)

    @classmethod
    def reference_frames_in(cls, config: Config, call: Arguments) -> int:
        """The second set of channels is what to change, which in a reference is exactly nothing."""
        changing = call["control_hidden_states"][0, config["in_channels"] : 2 * config["in_channels"], :-1]
        return 0 if changing.is_meta else int((changing == 0).all(0).flatten(1).all(1).cumprod(0).sum())

    def denoiser_inputs(self, request: Request, dtype: torch.dtype) -> Arguments:
        inputs = super().denoiser_inputs(request, dtype)
        size = inputs["hidden_states"].shape[2:]
        return inputs | {"control_hidden_states": meta(1, self.config["vace_in_channels"], *size, dtype=dtype)}


class WanAnimate(_FollowsAClip):
    """`image` is the character, `control` the poses and `reference` the face. `video` and `mask` replace one."""

    name, title, denoiser = "wan-animate", "Wan Animate", "WanAnimateTransformer3DModel"
    pipelines = ("WanAnimatePipeline",)
    tensor_names: ClassVar = {denoiser: NAMES}
    renamed: ClassVar = {"control": "pose_video", "reference": "face_video", "video": "background_video"}
    references: ClassVar[tuple[Kind, ...]] = ("clip",)
    most_references = 1
    continues = holds_latents = False  # Its pipeline makes any length, in segments of its own.
    changing = ("face_pixel_values",)  # The negative branch blanks them anew at each step.
    # A face adapter attends within each frame, so it gets all the tokens.
    split = replace(
        Wan.split,
        inputs={"face_adapter.*": lambda split, call: {"hidden_states": split.join(call["hidden_states"])}},
        outputs={**Wan.split.outputs, "face_adapter.*": lambda split, output: split.cut(output)},
    )

    def recommended(self, asked: Request) -> dict[str, Any]:
        return {"fps": 30}

    def needs(self) -> set[str]:
        return {"image", "control", "reference"}

    def size_rules(self) -> dict[str, SizeRule]:
        return super().size_rules() | {"num_frames": SizeRule(1, 2)}

    def check(self, request: Request) -> list[str]:
        if (request.video is None) != (request.mask is None):
            raise SettingsError(f"{self.title} replaces a person given both video and mask. Give both, or neither.")
        if any(len(face.frames) < (request.num_frames or 0) for face in request.reference if isinstance(face, Clip)):
            raise SettingsError("The face clip in reference is shorter than the poses. Give a longer one.")
        return super().check(request)

    def input_arguments(self, request: Request) -> dict[str, Any]:
        arguments = super().input_arguments(request) | ({} if request.video is None else {"mode": "replace"})
        if request.reference:
            arguments["face_video"] = request.reference[0].pictures()[: request.num_frames]
        return arguments

    def planned_grid(self, request: Request) -> Grid:
        """A long clip is made in segments of one length."""
        frames = self.option(request, "segment_frame_length")
        return super().planned_grid(request.model_copy(update={"num_frames": frames}))

    def encoded_frames(self, request: Request) -> int:
        return int(self.option(request, "segment_frame_length"))

    def reference_frames(self, request: Request) -> int:
        return 1

    @classmethod
    def reference_frames_in(cls, config: Config, call: Arguments) -> int:
        return 1

    def denoiser_inputs(self, request: Request, dtype: torch.dtype) -> Arguments:
        config, inputs = self.config, super().denoiser_inputs(request, dtype)
        (frames, *sides), side = inputs["hidden_states"].shape[2:], config["motion_encoder_size"]
        return inputs | {
            "encoder_hidden_states_image": meta(1, 257, config["image_dim"], dtype=dtype),
            "pose_hidden_states": meta(1, config["latent_channels"], frames - 1, *sides, dtype=dtype),
            "face_pixel_values": meta(1, 3, self.encoded_frames(request), side, side, dtype=dtype),
        }
