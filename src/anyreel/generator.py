"""The public object: a model, its settings, and the requests made to it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any, Self

from anyreel.config import Given, gather
from anyreel.engine.delivery import deliver
from anyreel.engine.description import describe_model
from anyreel.engine.plan import Plan, check_inputs, plan_execution, plan_request, with_trained_attention
from anyreel.engine.progress import Event, Progress
from anyreel.engine.result import Result
from anyreel.engine.runner import Runner
from anyreel.errors import SettingsError
from anyreel.families import open_family
from anyreel.media import plan_output
from anyreel.platforms import resolve_device
from anyreel.settings import EngineSettings, Request

logger = logging.getLogger(__name__)


class Generator:
    """Runs one checkpoint. Weights load at the first `generate` and stay until `close`.

    Takes any setting; those of a request become this Generator's defaults. Calls from several threads take turns.
    """

    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None:
        self._open(gather(None, Given.of({"model": model} | settings, "argument")))

    @classmethod
    def from_config(cls, path: str | PathLike[str], **settings: Any) -> Self:
        """Read the settings from a YAML or JSON file. Those given here win."""
        return cls._from_given(gather(path, Given.of(settings, "argument")))

    @classmethod
    def _from_given(cls, given: Given) -> Self:
        generator = cls.__new__(cls)
        generator._open(given)
        return generator

    def _open(self, given: Given) -> None:
        settings = given.parse(EngineSettings)
        given.parse(Request)
        device = resolve_device(settings.device)
        self._family = open_family(settings)
        if description := (self._family.checkpoint.profile or {}).get("description"):
            logger.info(description)
        self._given = with_trained_attention(self._family, given)
        self._execution = plan_execution(self._family, self._given.parse(EngineSettings), device)
        self._runner = Runner(self._family, self._execution)
        self._record: Callable[[dict[str, Any]], dict[str, Any]] = dict  # edits what saved files remember
        self._turn = threading.RLock()

    def describe(self) -> dict[str, Any]:
        """The settings that the model takes, their defaults and its valid sizes, as JSON-able data."""
        return describe_model(self._family, self._given)

    def plan(self, prompt: str | None = None, **settings: Any) -> dict[str, Any]:
        """What `generate` would do with these settings, or the error that it would raise. Loads no weights."""
        return self._plan(Given.of({"prompt": prompt} | settings, "argument")).to_dict()

    def generate(
        self,
        prompt: str | None = None,
        *,
        output: str | PathLike[str] | None = None,
        grid: bool = False,
        overwrite: bool = False,
        resume: bool = False,
        previews: bool = False,
        on_progress: Callable[[Progress], object] | None = None,
        cancel: Event | None = None,
        **settings: Any,
    ) -> Result:
        """Make a video or an image.

        Args:
            output: A file to save to, checked before the work starts. `grid` and `overwrite` are as in `Result.save`.
            resume: Go on from where an interrupted run for this `output` stopped, if there was one.
            previews: Add a rough picture to the progress of each step.
            on_progress: Called with a `Progress` as each stage moves on.
            cancel: An event, such as `threading.Event`. Once set, the run raises `CancelledError` within a step.
            settings: Request settings, for this call alone.
        """
        plan = self._plan(Given.of({"prompt": prompt} | settings, "argument"))
        plan, request = replace(plan, job=replace(plan.job, previews=previews)), plan.request
        check_inputs(self._family, request)
        target = None
        if output is not None:
            size = {"frames": request.num_frames, "width": request.width, "height": request.height}
            target = plan_output(output, outputs=request.num_outputs, grid=grid, overwrite=overwrite, **size)
        with self._turn:
            return deliver(
                self._runner.run,
                plan,
                target=target,
                resume=resume,
                on_progress=on_progress,
                cancel=cancel,
                record=self._record,
            )

    def _plan(self, given: Given) -> Plan:
        if fixed := [name for name in given.values if name in EngineSettings.model_fields]:
            raise SettingsError(f"{fixed[0]} cannot change from one request to the next. Pass it to the Generator.")
        return plan_request(self._family, self._execution, self._given | given)

    def close(self) -> None:
        """Free the weights. A later `generate` loads them again."""
        with self._turn:
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
