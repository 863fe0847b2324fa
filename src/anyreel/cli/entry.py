"""Runs a subcommand and turns what goes wrong into a message and an exit code."""

import argparse
import io
import logging
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

from anyreel.cli import display, flags
from anyreel.errors import AnyreelError, GenerationError

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # File names hold any script; a redirect on Windows does not.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    with display.logs_on_stderr():
        previous = signal.signal(signal.SIGTERM, _terminate)
        try:
            return _dispatch(flags.parse(sys.argv[1:] if argv is None else argv))
        except AnyreelError as error:
            logger.error(error)
            return 2
        except GenerationError as error:
            logger.error(error)
            return 1
        except KeyboardInterrupt:
            logger.error("Interrupted.")
            return 128 + signal.SIGINT
        finally:
            signal.signal(signal.SIGTERM, previous)


def _dispatch(arguments: argparse.Namespace) -> int:
    # Each command imports what it needs, so that a mistyped flag is refused without waiting for torch.
    if arguments.command == "doctor":
        from anyreel.cli import doctor

        return doctor.run(arguments.json)
    status: int = import_module(f"anyreel.cli.{arguments.command}").run(arguments)
    return status


def _terminate(number: int, frame: FrameType | None) -> None:
    """Unwind as Ctrl-C does, so that temporary files are removed."""
    raise SystemExit(128 + number)
