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
    from anyreel.cli.report_file import ReportFile
    from anyreel.generator import Generator

    report_file = ReportFile(arguments.report, arguments.output, arguments.overwrite)
    generator = Generator._from_given(given)
    if prompts is not None:
        from anyreel.cli.batch import run_batch

        return run_batch(generator, prompts, arguments, report_file)
    with display.showing_progress() as show:
        result = generator.generate(
            output=arguments.output, grid=arguments.grid, overwrite=arguments.overwrite, on_progress=show
        )
    display.show_result(result.report, result.paths)
    report_file.write(result.report)
    return 0
