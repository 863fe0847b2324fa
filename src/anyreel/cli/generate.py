"""`anyreel generate`."""

import argparse

from anyreel.cli import display
from anyreel.cli.packages import import_torch
from anyreel.cli.prompt_file import read_prompts
from anyreel.config import gather
from anyreel.errors import SettingsError
from anyreel.settings import EngineSettings, Request


def run(arguments: argparse.Namespace) -> int:
    if arguments.quiet:
        display.be_quiet()
    given = gather(arguments.config, arguments.given)
    given.parse(EngineSettings)
    given.parse(Request)
    prompts = None
    if arguments.prompt_file is not None:
        if "prompt" in arguments.given.values:
            raise SettingsError("Both a prompt and --prompt-file are given. Remove one.")
        prompts = read_prompts(arguments.prompt_file)

    import_torch()
    from anyreel.cli.one_run import generate_to
    from anyreel.cli.report_file import ReportFile
    from anyreel.generator import Generator

    report_file = ReportFile(arguments.report, arguments.output, arguments.overwrite)
    generator = Generator._from_given(given)
    if prompts is not None:
        from anyreel.cli.batch import run_batch

        return run_batch(generator, prompts, arguments, report_file)
    report_file.write(generate_to(generator, None, arguments.output, arguments).report)
    return 0
