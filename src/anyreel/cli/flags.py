"""The command line's flags. Those for settings are derived from their declarations."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn, get_args

from pydantic.fields import FieldInfo

import anyreel
from anyreel import settings
from anyreel.config import Given, parse_value
from anyreel.errors import SettingsError

_GENERATE_OPTIONS = ("output", "config", "prompt_file", "report", "grid", "overwrite", "quiet")
_POSITIONAL_PROMPT = "prompt_argument"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The arguments; for `generate`, the settings among them are gathered in `.given`."""
    ordinary, nested = _split_dotted(argv)
    arguments, unknown = _parser().parse_known_args(ordinary)
    if arguments.command != "generate":
        if unknown or nested:
            raise SettingsError(f"Unknown argument {[*unknown, *nested][0]}. See `anyreel {arguments.command} --help`.")
        return arguments
    _refuse(unknown)
    values = {name: getattr(arguments, name) for name in settings.FIELDS}
    if (prompt := getattr(arguments, _POSITIONAL_PROMPT)) is not None:
        if arguments.prompt is not None:
            raise SettingsError("The prompt is given twice, as an argument and with --prompt. Remove one.")
        values["prompt"] = prompt
    arguments.given = Given.of(values | nested, "flag")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="anyreel", description=anyreel.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"anyreel {anyreel.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    generate = commands.add_parser(
        "generate",
        help="make a video or an image",
        usage='anyreel generate "PROMPT" --model MODEL -o FILE [options]',
        epilog="A flag beats the config file, which beats ANYREEL_<SETTING> in the environment, which beats the "
        "model's default. Flags take dashes or underscores; set one nested option with --pipeline-options.NAME VALUE.",
        allow_abbrev=False,
    )
    generate.add_argument(_POSITIONAL_PROMPT, nargs="?", metavar="PROMPT", help="What to show.")
    generate.add_argument("-o", "--output", required=True, metavar="FILE", help="An mp4, webm, gif, png or jpg file.")
    generate.add_argument("--config", metavar="FILE", help="Settings in YAML or JSON.")
    generate.add_argument("--prompt-file", metavar="FILE", help="One prompt a line; finished ones are skipped.")
    generate.add_argument("--report", metavar="FILE", help="Write what ran, and how long it took, as JSON.")
    generate.add_argument("--grid", action="store_true", help="Tile several outputs into one file.")
    generate.add_argument("--overwrite", action="store_true", help="Replace existing files.")
    generate.add_argument("-q", "--quiet", action="store_true", help="Show warnings and errors only.")
    for title, kind in (("request", settings.Request), ("model and speed", settings.EngineSettings)):
        group = generate.add_argument_group(title)
        for name, field in kind.model_fields.items():
            group.add_argument(f"--{name.replace('_', '-')}", **_flag_options(name, field))

    doctor = commands.add_parser("doctor", help="describe this machine and test its kernels", allow_abbrev=False)
    doctor.add_argument("--json", action="store_true", help="Print JSON.")
    return parser


def _flag_options(name: str, field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": field.description}
    choices = "|".join(choice for choice in get_args(field.annotation) if isinstance(choice, str))
    return {
        "metavar": choices or ("JSON" if name in settings.NESTED else name.rpartition("_")[2].upper()),
        "help": f"{field.description} (default: {field.default})" if field.default else field.description,
    }


def _split_dotted(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Spell flags with dashes, and take out `--group.key value`, whose keys argparse cannot know in advance."""
    ordinary: list[str] = []
    nested: dict[str, Any] = {}
    words = iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if word == "--":
            ordinary += [word, *words]
        elif not flag.startswith("--") or " " in flag:
            ordinary.append(word)
        elif "." not in flag:
            ordinary.append(flag.replace("_", "-") + equals + value)
        elif equals or not (value := next(words, "--")).startswith("--"):
            nested[flag[2:]] = parse_value(value)
        else:
            raise SettingsError(f"{flag} needs a value.")
    return ordinary, nested


def _refuse(unknown: list[str]) -> None:
    for word in unknown:
        if word.startswith("-"):
            flag = word.partition("=")[0]
            hint = settings.suggest_setting(flag.lstrip("-").replace("-", "_"), *_GENERATE_OPTIONS)
            hint = hint.replace("_", "-").replace("mean '", "mean '--")
            raise SettingsError(f"Unknown flag {flag}. {hint}")
    if unknown:
        raise SettingsError(f"Unexpected argument {unknown[0]!r}. Put a prompt of several words in quotes.")
