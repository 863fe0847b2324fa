"""What a client may send: OpenAI's fields and our request settings, less every way to name a path or a URL."""

import base64
import binascii
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from anyreel.server.errors import ApiError
from anyreel.server.options import MAX_IMAGE_BYTES, MAX_LORAS, MAX_OUTPUTS, MAX_PROMPT_CHARACTERS
from anyreel.settings import Integer, Number, Request

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_OPTION_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
_FURTHER_PROMPT = re.compile(r"(negative_)?prompt_\d")
_LONGEST_OPTION_LIST = 1000


def _picture(value: Any) -> bytes:
    if isinstance(value, dict) and value.keys() == {"image_url"}:
        value = value["image_url"]
    if isinstance(value, str) and (start := _DATA_URL.match(value)):
        try:
            value = base64.b64decode("".join(value[start.end() :].split()), validate=True)
        except binascii.Error:
            raise ValueError("its base64 is damaged") from None
    if not isinstance(value, bytes):
        raise ValueError("upload the file, or send a base64 data: URL. The server opens no path, URL or file id")
    if len(value) > MAX_IMAGE_BYTES:
        message = f"The image is larger than {MAX_IMAGE_BYTES // 10**6} MB. Send a smaller one."
        raise ApiError(413, "image_too_large", message, "input_reference")
    return value


def _short_enough(text: str) -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        message = f"A prompt may have {MAX_PROMPT_CHARACTERS:,} characters, and this one has {len(text):,}. Shorten it."
        raise ApiError(413, "prompt_too_long", message)
    return text


def _harmless(options: dict[str, Any]) -> dict[str, Any]:
    """Pipelines open some of their text arguments as files or URLs, so text is let through for prompts alone."""
    for name, value in options.items():
        if not _OPTION_NAME.fullmatch(name):
            raise ValueError(f"{name[:64]!r} is not the name of an option")
        items = value if isinstance(value, list) and len(value) <= _LONGEST_OPTION_LIST else [value]
        if isinstance(value, str) and _FURTHER_PROMPT.fullmatch(name):
            _short_enough(value)
        elif not all(item is None or (isinstance(item, int | float) and abs(item) < 2**63) for item in items):
            raise ValueError(f"over HTTP, {name} takes only a number, true, false, null or a list of those")
    return options


def _names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    # A form has no other way to say "none".
    return [name for name in names if name != ""] if isinstance(names, list) else names


Picture = Annotated[bytes, BeforeValidator(_picture), WithJsonSchema({"type": "string", "format": "binary"})]
Prompt = Annotated[
    str, AfterValidator(_short_enough), WithJsonSchema({"type": "string", "maxLength": MAX_PROMPT_CHARACTERS})
]
Count = Annotated[Integer, Field(ge=1, le=MAX_OUTPUTS)]


class Body(Request):
    model: str | None = Field(None, description="The served model's name. OpenAI's own names stand for it too.")
    prompt: Prompt | None = Field(None, description="What to show.")
    negative_prompt: Prompt | None = Field(None, description="What to steer away from; needs guidance.")
    size: Annotated[str, Field(pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")] | None = Field(
        None, description="WIDTHxHEIGHT, or auto for the model's default."
    )
    input_reference: Picture | None = Field(None, description="The picture to start from: a file or a data: URL.")
    image: Picture | None = Field(None, description="The same as input_reference.")
    num_outputs: Count = Field(1, description="How many to make; output i uses seed + i.")
    lora: Annotated[list[str], Field(max_length=MAX_LORAS), BeforeValidator(_names)] = Field(
        [], description="LoRAs that the server offers, each NAME[:STRENGTH], in place of its default ones."
    )
    pipeline_options: Annotated[dict[str, Any], AfterValidator(_harmless)] = Field(
        {}, description="Further arguments of the model's pipeline: numbers, booleans, and prompt_2 and the like."
    )
    user: str | None = Field(None, description="Ignored.")
    safety_identifier: str | None = Field(None, description="Ignored.")


class VideoBody(Body):
    seconds: Annotated[Number, Field(gt=0, le=10**5)] | None = Field(
        None, description="The length, which becomes the nearest frame count that the model can make."
    )
    fps: Annotated[Number, Field(ge=0.01, le=240)] | None = Field(None, description="Frames per second.")


class ImageBody(Body):
    n: Count | None = Field(None, description="The same as num_outputs.")
    # OpenAI's clients often send these. The values that ask for nothing are taken.
    quality: Literal["auto", "standard"] | None = Field(None, description="For quality, set num_inference_steps.")
    background: Literal["auto", "opaque"] | None = Field(None, description="Images have no transparency.")
    moderation: Literal["auto", "low"] | None = Field(None, description="Ignored: nothing is moderated.")
    stream: Literal[False] | None = Field(None, description="For previews, use /v1/images/jobs.")
    partial_images: Literal[0] | None = Field(None, description="For previews, use /v1/images/jobs.")


class AwaitedImageBody(ImageBody):
    response_format: Literal["b64_json", "url"] = Field("b64_json", description="A URL needs the key, and gives PNG.")
    output_format: Literal["png", "jpeg", "webp"] = Field("png", description="The format of b64_json.")
    output_compression: Integer = Field(100, ge=0, le=100, description="The quality of jpeg and webp.")
