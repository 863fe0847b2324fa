"""What every request passes before its body is read: size, host, origin and key."""

import ipaddress
import re
import secrets
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anyreel.server.errors import ApiError
from anyreel.server.options import MAX_BODY_BYTES, ServerOptions

# These are the same on every server, and tell nothing of its model or jobs.
_OPEN = re.compile(r"/(|docs|openapi\.json|health|ready|page/[\w.-]+)")
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' blob:; media-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class Guards:
    """Middleware."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._key = app, options.api_key
        names = ["localhost", options.host, *options.allow_host]
        if options.no_api_key:
            names.append(socket.gethostname())
        self._names = {name.lower().rstrip(".") for name in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert scope["type"] == "http"  # Lifespan events and WebSockets are switched off.
        headers = Headers(scope=scope)
        has_body = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        unread, received = has_body, 0

        async def counted() -> Message:
            nonlocal unread, received
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            unread = message.get("more_body", False)
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                outgoing = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    outgoing.setdefault(name, value)
                if unread:  # To keep the connection, uvicorn would read the rest, however long.
                    outgoing["connection"] = "close"
            await send(message)

        try:
            _check_size(int(headers.get("content-length", 0)))
            if not _OPEN.fullmatch(scope["path"]):
                _check_origin(headers)
                if self._key is None:
                    self._check_host(headers)
                else:
                    _check_key(headers, self._key)
        except ApiError as error:
            await error.response()(scope, receive, with_headers)
        else:
            await self._app(scope, counted, with_headers)

    def _check_host(self, headers: Headers) -> None:
        """A site can point its own name at this machine, and its pages then count as the same origin."""
        try:
            name = (urlsplit(f"//{headers.get('host', '')}").hostname or "").rstrip(".")
            if name not in self._names:
                ipaddress.ip_address(name)
        except ValueError:
            message = "This server does not answer to that host name. Start it with --allow-host NAME, or a key."
            raise ApiError(403, "unknown_host", message) from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The request is larger than {MAX_BODY_BYTES // 10**6} MB. Send a smaller image."
        raise ApiError(413, "request_too_large", message)


def _check_origin(headers: Headers) -> None:
    """Browsers say who is asking; other clients send neither header."""
    if (site := headers.get("sec-fetch-site")) is not None:
        foreign = site not in ("same-origin", "none")
    else:  # Over plain HTTP to another machine, a browser sends Origin alone.
        foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if foreign:
        message = "Pages from other origins may not use this server. Use its own page, or call it from a program."
        raise ApiError(403, "cross_origin", message)


def _check_key(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if not (scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), key.encode())):
        message = "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`."
        raise ApiError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})
