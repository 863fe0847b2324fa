"""Runs the application under uvicorn until a signal, and stops it in good order."""

import logging
import socket
from types import FrameType

import uvicorn

from anyreel.server.app import create_app
from anyreel.server.service import Service

logger = logging.getLogger(__name__)

# Together under the 30 s after which Kubernetes kills.
_SECONDS_FOR_REPLIES = 5
_SECONDS_FOR_JOBS = 20


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_SECONDS_FOR_REPLIES,
        )
        super().__init__(config)
        self._service = service

    def serve_until_stopped(self, listener: socket.socket) -> None:
        """Raises what went wrong if the model never worked."""
        service = self._service
        service.supervisor.start()
        try:
            self.run([listener])
        finally:
            service.supervisor.stop(_SECONDS_FOR_JOBS)
        if service.supervisor.failure is not None:
            raise service.supervisor.failure

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again afterwards, and a clean stop should exit 0."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.supervisor.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Stopping. Unfinished jobs go on at the next start.")
        self._service.queue.stop()  # First, so that the clients who wait for an image are answered.
        await super().shutdown(sockets)
