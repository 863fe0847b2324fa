"""Reads a request's body, as JSON or as a form, and describes both for OpenAPI."""

import re
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json
from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.requests import Request

from anyreel.errors import suggest
from anyreel.server.bodies import Body
from anyreel.server.errors import ApiError, invalid, invalid_field
from anyreel.server.options import MAX_BODY_BYTES
from anyreel.server.store import StoreError

_JSON, _MULTIPART = "application/json", "multipart/form-data"
# As the official client spells lists and mappings: name, name[], name[key] and name[key][].
_FIELD_NAME = re.compile(r"([^\[\]]+)(?:\[([^\[\]]+)\])?(\[\])?")
_MOST_FIELDS = 1000

AnyBody = TypeVar("AnyBody", bound=Body)


async def read_body(request: Request, kind: type[AnyBody]) -> AnyBody:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type == _JSON:
        values = _json_object(await request.body(), None)
    elif media_type == _MULTIPART:
        try:
            values = await _form(request)
        except OSError as error:  # A large upload goes through a temporary file.
            raise StoreError(f"Cannot take the upload: {error.strerror}. Free some disk space.") from error
    else:
        raise ApiError(415, "unsupported_media_type", f"Set Content-Type to {_JSON} or {_MULTIPART}.")
    values = {name: value for name, value in values.items() if value is not None}
    if unknown := [name[:64] for name in values if name not in kind.model_fields]:
        message = f"Unknown field {unknown[0]!r}. {suggest(unknown[0], kind.model_fields)}"
        raise ApiError(400, "unknown_parameter", message, unknown[0])
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise invalid_field(problem["loc"], problem["msg"]) from None


def documented(kind: type[Body]) -> dict[str, Any]:
    """The part of an OpenAPI operation that says what `read_body` takes."""
    content = {"schema": kind.model_json_schema()}
    return {"requestBody": {"required": True, "content": {_JSON: content, _MULTIPART: content}}}


def _json_object(text: str | bytes, param: str | None) -> dict[str, Any]:
    try:
        # Unlike the standard parser, this one refuses half a surrogate pair, which no reply could encode.
        values = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise invalid(param, f"The {param or 'body'} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise invalid(param, f'The {param or "body"} should be a JSON object, such as {{"name": 1}}.')
    return values


async def _form(request: Request) -> dict[str, Any]:
    # The parser would take a form that stops early, and drop its last field without a word.
    boundary = parse_options_header(request.headers["content-type"])[1].get(b"boundary")
    if boundary and b"--%b--" % boundary not in await request.body():
        raise ApiError(400, "invalid_request", "The form has no closing boundary, so it is cut short. Send it whole.")
    values: dict[str, Any] = {}
    async with request.form(max_files=2, max_fields=_MOST_FIELDS, max_part_size=MAX_BODY_BYTES) as form:
        for spelling, part in form.multi_items():
            if (match := _FIELD_NAME.fullmatch(spelling)) is None:
                raise invalid(None, f"{spelling[:64]!r} is not the name of a field.")
            name, key, listed = match.groups()
            # Browsers send each line break as CRLF, which some tokenizers would read as another prompt.
            value: Any = await part.read() if isinstance(part, UploadFile) else part.replace("\r\n", "\n")
            if name == "pipeline_options":
                value = _option(key, value)
            holder = values.setdefault(name, {}) if key else values
            _put(holder, key or name, value, bool(listed) or name == "lora")
    return values


def _option(key: str | None, value: str | bytes) -> Any:
    if key is None:
        return _json_object(value, "pipeline_options")
    if "prompt" not in key:
        with suppress(ValueError):
            return from_json(value, allow_inf_nan=False)
    return value


def _put(holder: Any, name: str, value: Any, listed: bool) -> None:
    if isinstance(holder, dict) and name not in holder:
        holder[name] = [value] if listed else value
    elif isinstance(holder, dict) and listed and isinstance(holder[name], list):
        holder[name].append(value)
    else:
        raise invalid(None, f"{name[:64]} is given twice. Remove one.")
