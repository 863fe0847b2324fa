"""`anyreel tune`: find the fastest settings that stay close to the exact run."""

import argparse
import logging
import math
import re

from anyreel.cli.packages import import_torch
from anyreel.cli.prompt_file import read_prompts
from anyreel.config import gather
from anyreel.errors import SettingsError
from anyreel.settings import EngineSettings, Request

logger = logging.getLogger(__name__)

_AMOUNT = r"(\d+(?:\.\d*)?|\.\d+) *(h|min|m|s) *"
_SECONDS = {"h": 3600, "min": 60, "m": 60, "s": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="FILE", help="The config to write; its report goes beside it.")
    add("--prompt-file", metavar="FILE", help="Prompts like those you will use, one a line. (default: built in)")
    add("--min-psnr", type=_decibels, default="30", metavar="DB", help="The mean PSNR to keep. (default: 30)")
    add("--time-budget", type=_seconds, default="30m", metavar="TIME", help="Such as 90s or 1h30m. (default: 30m)")
    add("--work-dir", metavar="FOLDER", help="Where measurements are kept. (default: anyreel-tune, beside the output)")
    add("--overwrite", action="store_true", help="Replace an existing config, once a new one has passed its check.")


def run(arguments: argparse.Namespace) -> int:
    if "prompt" in arguments.given.values:
        raise SettingsError("Tuning needs several prompts. Put them in a file, and give it with --prompt-file.")
    given = gather(arguments.config, arguments.given)
    given.parse(EngineSettings)
    given.parse(Request)
    prompts = None if arguments.prompt_file is None else [each.text for each in read_prompts(arguments.prompt_file)]

    import_torch()
    from anyreel.tuning.session import tune

    try:
        findings, paths = tune(
            given,
            arguments.output,
            min_psnr=arguments.min_psnr,
            seconds=arguments.time_budget,
            prompts=prompts,
            overwrite=arguments.overwrite,
            work_dir=arguments.work_dir,
        )
    except KeyboardInterrupt:
        logger.info("What was measured is kept. Run the same command to go on.")
        raise
    for sentence in findings.summary():
        logger.info(sentence)
    print(*paths, sep="\n", flush=True)
    return 0


def _decibels(text: str) -> float:
    try:
        value = float(text.lower().removesuffix("db"))
    except ValueError:
        value = math.nan
    if not value > 0:
        raise argparse.ArgumentTypeError(f"{text!r} should be a number of decibels above 0, such as 30")
    return value


def _seconds(text: str) -> float:
    spelled = text.strip().lower()
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_AMOUNT, spelled))
    if not (re.fullmatch(f"(?:{_AMOUNT})+", spelled) and 0 < seconds < math.inf):
        raise argparse.ArgumentTypeError(f"{text!r} should be a time above 0 with its unit, such as 90s, 30m or 1h30m")
    return seconds
