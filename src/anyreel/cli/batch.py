"""Runs the prompts of a file on one load of the model."""

import argparse
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from anyreel.cli import display
from anyreel.cli.prompt_file import Prompt
from anyreel.cli.report_file import ReportFile
from anyreel.engine.result import recorded_settings
from anyreel.engine.runner import REPORT_VERSION
from anyreel.errors import AnyreelError, CheckpointError, GenerationError
from anyreel.generator import Generator
from anyreel.media import plan_output, read_metadata

logger = logging.getLogger(__name__)


def run_batch(generator: Generator, prompts: list[Prompt], arguments: argparse.Namespace, report: ReportFile) -> int:
    # Every prompt is planned first, so that a mistake stops the batch before it starts and not an hour in.
    finished = {prompt: _finished_files(generator, prompt, arguments) for prompt in prompts}
    earlier = {tuple(run.get("paths", ())): run.get("report") for run in report.earlier.get("runs", ())}
    runs: list[dict[str, Any]] = []
    for number, prompt in enumerate(prompts, 1):
        if paths := [str(path) for path in finished[prompt]]:
            logger.info("[%d/%d] Already made: %s", number, len(prompts), prompt.text)
            print(*paths, sep="\n", flush=True)
            outcome = {"status": "skipped", "paths": paths, "report": earlier.get(tuple(paths))}
        else:
            logger.info("[%d/%d] %s", number, len(prompts), prompt.text)
            outcome = _generate(generator, prompt, arguments)
        runs.append({"line": prompt.line, "prompt": prompt.text} | outcome)
        if outcome["status"] != "skipped" or number == len(prompts):
            report.write({"version": REPORT_VERSION, "runs": runs})
    counts = Counter(run["status"] for run in runs)
    summary = f"{counts['done']} made, {counts['skipped']} skipped, {counts['failed']} failed."
    if counts["failed"]:
        logger.error("%s Run the same command again to retry the failed ones.", summary)
        return 1
    logger.info(summary)
    return 0


def _finished_files(generator: Generator, prompt: Prompt, arguments: argparse.Namespace) -> list[Path]:
    """The prompt's files if they exist and were made with these settings. Refuses to replace any others unasked."""
    plan = generator.plan(prompt.text)
    wanted = recorded_settings(plan)
    shape = {
        "outputs": wanted["num_outputs"],
        "frames": wanted.get("num_frames"),
        "width": wanted.get("width"),
        "height": wanted.get("height"),
        "grid": arguments.grid,
    }
    paths = plan_output(prompt.output(arguments.output), overwrite=True, **shape).paths
    any_seed = {"seed": None} if plan["settings"]["seed"]["source"] == "random" else {}
    if all(path.exists() and (read_metadata(path) or {}) | any_seed == wanted | any_seed for path in paths):
        return paths
    plan_output(prompt.output(arguments.output), overwrite=arguments.overwrite, **shape)
    return []


def _generate(generator: Generator, prompt: Prompt, arguments: argparse.Namespace) -> dict[str, Any]:
    try:
        with display.showing_progress() as show:
            result = generator.generate(
                prompt.text,
                output=prompt.output(arguments.output),
                grid=arguments.grid,
                overwrite=arguments.overwrite,
                on_progress=show,
            )
    except CheckpointError:
        raise  # No prompt would fare better.
    except Exception as error:
        expected = isinstance(error, AnyreelError | GenerationError)
        logger.error("Line %d failed: %s", prompt.line, error, exc_info=not expected)
        return {"status": "failed", "error": str(error)}
    display.show_result(result.report, result.paths)
    return {"status": "done", "paths": [str(path) for path in result.paths], "report": result.report}
