"""The web application: every route, and how each error is put."""

import logging
import time
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

import anyreel
from anyreel.server import options
from anyreel.server.errors import ApiError, invalid_field
from anyreel.server.guards import Guards
from anyreel.server.image_routes import image_routes
from anyreel.server.job_routes import job_routes
from anyreel.server.metrics import Timing
from anyreel.server.replies import ErrorReply, ModelList, ModelReply, State
from anyreel.server.service import Service
from anyreel.server.store import StoreError

logger = logging.getLogger(__name__)

_PAGE = Path(__file__).with_name("page")
# Stated here, because Windows takes them from a registry that often has them wrong.
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_REFUSALS: dict[int | str, dict[str, Any]] = {"default": {"model": ErrorReply, "description": "A refusal"}}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="anyreel",
        description="OpenAI's video and image API. A server with a key wants it as a Bearer token.",
        version=anyreel.__version__,
        # FastAPI's own pages load their scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    for tag, router in {
        "Videos": job_routes(service, "video"),
        "Images": image_routes(service),
        "Image jobs": job_routes(service, "image"),
        "Models": _model_routes(service),
        "Operations": _operation_routes(service),
    }.items():
        app.include_router(router, tags=[tag], responses=_REFUSALS)
    app.include_router(_page_routes(), include_in_schema=False)
    for kind in (ApiError, StoreError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guards, options=service.options)
    app.add_middleware(Timing, metrics=service.metrics)
    if service.options.api_key is not None:
        specification = app.openapi()  # FastAPI keeps this very mapping.
        specification["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        specification["security"] = [{"key": []}]
    return app


def _model_routes(service: Service) -> APIRouter:
    router, model = APIRouter(), service.model
    limits = {
        "image_bytes": options.MAX_IMAGE_BYTES,
        "prompt_characters": options.MAX_PROMPT_CHARACTERS,
        "num_outputs": options.MAX_OUTPUTS,
        "queue": service.options.max_queue,
    }
    facts = {name: model.facts[name] for name in ("description", "kind", "image", "defaults", "sizes")}
    reply = ModelReply(id=model.name, created=int(time.time()), loras=model.loras.describe(), limits=limits, **facts)

    @router.get("/v1/models")
    async def list_models() -> ModelList:
        """The one model that this server runs, with its defaults and valid sizes."""
        return ModelList(data=[reply])

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> ModelReply:
        """The same, by name."""
        model.check_name(name)
        return reply

    return router


def _operation_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health", openapi_extra={"security": []})
    async def health() -> State:
        """Answers as long as the server does."""
        return State(status="ok")

    @router.get("/ready", openapi_extra={"security": []})
    async def ready() -> State:
        """200 while a replica is warmed up, and 503 otherwise. Jobs are taken either way."""
        if not service.supervisor.ready_replicas:
            raise ApiError(503, "not_ready", "No replica is warmed up yet.")
        return State(status="ready")

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _page_routes() -> APIRouter:
    router = APIRouter()
    files = {f"/page/{path.name}": path for path in _PAGE.iterdir() if path.suffix in _PAGE_TYPES}
    files |= {"/": _PAGE / "index.html", "/docs": _PAGE / "docs.html"}

    def page(request: Request) -> Response:
        path = files[request.scope["route"].path]
        return Response(path.read_bytes(), media_type=_PAGE_TYPES[path.suffix])

    for address in files:
        router.add_api_route(address, page, methods=["GET", "HEAD"])
    return router


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    match error:
        case ApiError():
            refusal = error
        case StoreError():
            logger.error(error)
            refusal = ApiError(507, "storage_error", str(error))
        case RequestValidationError():
            problem = error.errors()[0]
            refusal = invalid_field(problem["loc"][1:], problem["msg"])
        case HTTPException(status_code=404 | 405):
            message = "This server has no such route, or not for that method. /docs lists those it has."
            refusal = ApiError(error.status_code, "unknown_route", message, headers=error.headers)
        case HTTPException():
            refusal = ApiError(error.status_code, "invalid_request", error.detail)
        case ClientDisconnect():
            refusal = ApiError(499, "disconnected", "The client has gone.")
        case _:  # uvicorn logs it.
            refusal = ApiError(500, "internal_error", "Something went wrong in the server. Its log has more.")
    return refusal.response()
