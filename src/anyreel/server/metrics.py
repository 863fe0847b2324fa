"""What Prometheus is told."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LONG_SECONDS = (0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.jobs = Counter("anyreel_jobs", "Jobs that ended.", ["kind", "outcome"], registry=registry)
        self.crashes = Counter("anyreel_worker_crashes", "Workers that died or hung.", registry=registry)
        self.queued = Gauge("anyreel_jobs_queued", "Jobs that wait.", registry=registry)
        self.running = Gauge("anyreel_jobs_running", "Jobs that run.", registry=registry)
        self.ready = Gauge("anyreel_replicas_ready", "Replicas that are warmed up.", registry=registry)
        self.stored = Gauge("anyreel_stored_bytes", "Disk taken by finished jobs.", registry=registry)
        self.wait_seconds = Histogram(
            "anyreel_job_wait_seconds",
            "From acceptance to the first attempt.",
            buckets=_LONG_SECONDS,
            registry=registry,
        )
        self.run_seconds = Histogram(
            "anyreel_job_run_seconds", "The attempt that completed a job.", buckets=_LONG_SECONDS, registry=registry
        )
        self.http_seconds = Histogram(
            "anyreel_http_seconds", "Until a reply starts.", ["operation", "status"], registry=registry
        )


class Timing:
    """Middleware. Requests are labelled by operation, since a label for each path would grow without end."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                operation = getattr(scope.get("route"), "name", "other")
                self._metrics.http_seconds.labels(operation, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, timed)
