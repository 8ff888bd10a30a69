"""Embed texts from Kafka or Redis Streams, check every vector, publish it, and only then commit."""

import argparse
import atexit
import importlib
import logging
import os
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from embedstream.cli import options
from embedstream.errors import EmbedstreamError, SettingsError
from embedstream.settings import BrokerSettings, LogSettings, Settings
from embedstream.telemetry.logs import hide_secrets, set_up_logs
from embedstream.telemetry.terminal import printable_lines

COMMANDS = ("run", "demo", "embed", "send", "tail", "check", "status", "dlq")
CLEAN_UP_SECONDS = 1.0
INTERRUPTED = 130  # what a shell expects after Ctrl-C

log = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    words = list(sys.argv[1:] if argv is None else argv)
    status = _run(words)
    if "embedstream.service" in sys.modules and words[:1] == ["run"]:
        _leave_threads_behind(status)
    sys.exit(status)


def _leave_threads_behind(status: int) -> NoReturn:
    """A hung lane, a download or a client that retries for ever must not hold a worker open."""
    threading.Timer(CLEAN_UP_SECONDS, os._exit, [status]).start()
    atexit._run_exitfuncs()  # temporary exports are removed there
    sys.stderr.flush()
    os._exit(status)


def _run(argv: list[str]) -> int:
    settings = Settings()
    try:
        command, arguments = _parse(argv)
        settings = options.read_settings(arguments, os.environ, _groups(command))
        set_up_logs(settings)
        for warning in options.unknown_variables(os.environ):
            log.warning(warning)
        if BrokerSettings in command.GROUPS and not settings.broker:
            raise SettingsError(
                "--broker is required, as in --broker kafka://localhost:9092 or --broker redis://localhost:6379.\n"
                "To try embedstream without one, run `embedstream demo`."
            )
        status: int = command.execute(settings, arguments)
        sys.stdout.flush()
    except EmbedstreamError as error:
        print(f"error: {printable_lines(hide_secrets(str(error), settings))}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception:
        log.exception("embedstream stopped on a fault of its own. Please report it.")
        return 1
    return status


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"embedstream.cli.{name}")


def _groups(command: ModuleType) -> list[type]:
    return [*command.GROUPS, LogSettings]


def _parse(argv: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    """Only the command that is named gets imported."""
    if argv[:1] == ["--version"]:
        from importlib.metadata import version

        print(f"embedstream {version('embedstream')}")
        sys.exit(0)
    name = _choose("embedstream", __doc__, argv, dict.fromkeys(COMMANDS, ""))
    command = _command(name)
    prog, summary, rest = f"embedstream {name}", command.__doc__ or "", argv[1:]
    subcommands: dict[str, str] = getattr(command, "SUBCOMMANDS", {})
    subcommand = _choose(prog, summary, rest, subcommands) if subcommands else None
    if subcommand:
        prog, summary, rest = f"{prog} {subcommand}", subcommands[subcommand], rest[1:]

    parser = _Parser(
        prog=prog,
        description=summary,
        epilog="Each setting is also a variable, as in EMBEDSTREAM_LOG_LEVEL, and a key of --config.",
        allow_abbrev=False,
    )
    command.add_arguments(parser, *([subcommand] if subcommand else []))
    parser.usage = f"{prog} [options]" + "".join(
        f" [{action.metavar or action.dest}]" if action.nargs == "?" else f" {action.metavar or action.dest}"
        for action in parser._actions
        if not action.option_strings
    )
    options.add_flags(parser, _groups(command))
    arguments, unknown = parser.parse_known_args(rest)
    if unknown:
        _refuse(parser, unknown)
    arguments.subcommand = subcommand
    return command, arguments


def _choose(prog: str, summary: str, argv: list[str], choices: dict[str, str]) -> str:
    word = argv[0] if argv else "--help"
    if word in choices:
        return word
    if word not in ("-h", "--help", "help"):
        word = word.partition("=")[0]
        raise SettingsError(
            f"{word} is not a command.{options.did_you_mean(word, choices)} `{prog}` takes one of these "
            f"first: {', '.join(choices)}."
        )
    print(f"usage: {prog} COMMAND [options]\n\n{summary}\n")
    for name, meaning in choices.items():
        print(f"  {name:8}{(meaning or _command(name).__doc__ or '').splitlines()[0]}")
    print(f"\n`{prog} COMMAND --help` lists a command's options.")
    sys.exit(0 if argv else SettingsError.exit_status)


def _refuse(parser: argparse.ArgumentParser, unknown: list[str]) -> NoReturn:
    """Names the flag and never a value, which may be a secret."""
    flag = next((word.partition("=")[0] for word in unknown if word.startswith("--")), None)
    if flag is None:
        parser.error("there are more arguments than this command takes")
    if flag[2:] in options.all_names():
        parser.error(f"{flag} is not used by this command")
    known = [name for action in parser._actions for name in action.option_strings]
    raise SettingsError(
        f"{flag} is not a flag.{options.did_you_mean(flag, known)} See `{parser.prog} --help`."
    )
