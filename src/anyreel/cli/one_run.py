"""One generation as the command line makes it: with progress, and never losing a finished video."""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

from anyreel.cli import display
from anyreel.engine.progress import Event
from anyreel.engine.result import Result
from anyreel.errors import GenerationError, OutputError
from anyreel.generator import Generator


def generate_to(
    generator: Generator,
    prompt: str | None,
    output: str | Path,
    arguments: argparse.Namespace,
    *,
    cancel: Event | None = None,
    show_progress: bool = True,
) -> Result:
    try:
        with display.showing_progress() if show_progress else nullcontext() as show:
            result = generator.generate(
                prompt,
                output=output,
                grid=arguments.grid,
                overwrite=arguments.overwrite,
                resume=arguments.resume,
                on_progress=show,
                cancel=cancel,
            )
    except OutputError as error:
        if error.result is None:
            raise
        try:
            rescued = error.result.save(
                Path(tempfile.mkdtemp(prefix="anyreel-"), Path(output).name), grid=arguments.grid
            )
        except (OutputError, OSError):
            raise GenerationError(str(error)) from error
        raise GenerationError(f"{error} The result was saved as {rescued[0]} instead.") from error
    if result.paths:  # Under torchrun, only the first rank writes.
        display.show_result(result.report, result.paths)
    return result
