"""Embed texts from Kafka or Redis Streams, check every vector, publish it, and only then commit."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from embedstream.cli.commands import COMMANDS, DLQ_COMMANDS, Command
from embedstream.config import options
from embedstream.config.settings import LogSettings, SecuritySettings, Settings, StoreSettings
from embedstream.config.streams import refuse_conflicting_streams
from embedstream.errors import EmbedstreamError, SettingsError
from embedstream.telemetry.logs import hide_secrets, set_up_logs
from embedstream.telemetry.tracing import flush_spans
from embedstream.terminal import printable_lines, say
from embedstream.worker.supervisor import CHILD_VARIABLE

INTERRUPTED = 130  # what a shell expects after Ctrl-C
# The commands that run until they are stopped, with the roles that each one runs.
_SERVICES = {"run": ("worker",), "sink": ("sink",), "serve": ("server",), "up": ("worker", "sink", "server")}
_EPILOG = (
    "Each setting can also be given as an environment variable, such as EMBEDSTREAM_LOG_LEVEL, "
    "or as a key in the --config file."
)

log = logging.getLogger(__name__)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message[:1].upper()}{message[1:]}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    if os.environ.pop(CHILD_VARIABLE, None):
        from embedstream.worker.supervisor.child import run_child

        _exit_without_joining(run_child())
    words = list(sys.argv[1:] if argv is None else argv)
    status = _run(words)
    if words and words[0] in _SERVICES and f"embedstream.cli.{words[0]}" in sys.modules:
        _exit_without_joining(status)
    sys.exit(status)


def _exit_without_joining(status: int) -> NoReturn:
    """Exits without waiting for threads: a hung lane, a download or a retrying client may never end."""
    flush_spans()
    sys.stderr.flush()
    os._exit(status)


def _run(argv: list[str]) -> int:
    secrets: list[str | None] = []
    # For `verify`, exit status 1 means that the store differs from the output. So when `verify` itself fails,
    # it needs another status.
    failure = COMMANDS[argv[0]].failure_status if argv and argv[0] in COMMANDS else 1
    try:
        name, groups, arguments = _parse(argv)
        streams = options.read_streams(arguments, os.environ, groups, COMMANDS[name].turned_on)
        secrets = [secret for settings in streams.values() for secret in settings.secrets]
        set_up_logs(next(iter(streams.values())).part(LogSettings), secrets)
        warnings = [*options.repeated_flags(arguments), *options.unknown_variables(os.environ)]
        warnings += [
            warning for settings in streams.values() for warning in options.whitespace_warnings(settings)
        ]
        for warning in dict.fromkeys(warnings):
            log.warning(warning)
        if SecuritySettings in groups and not all(settings.broker for settings in streams.values()):
            raise SettingsError(
                "--broker is required, as in --broker kafka://localhost:9092 or --broker redis://localhost:6379.\n"
                "To try embedstream without a broker, run `embedstream demo`."
            )
        status = _execute(name, streams, arguments)
        sys.stdout.flush()
    except EmbedstreamError as error:
        print(f"error: {printable_lines(hide_secrets(str(error), secrets))}", file=sys.stderr)
        return failure if error.exit_status == 1 else error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The program that reads our output, such as `head`, has closed the pipe. Python flushes standard
        # output at exit, and would print a BrokenPipeError then. So we point standard output at /dev/null.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if failure == 1 else failure  # Status 0 from `verify` would say that the store is right.
    except Exception:
        log.exception("embedstream stopped on an internal error. Please report it as a bug.")
        return failure
    return status


def _execute(name: str, streams: dict[str, Settings], arguments: argparse.Namespace) -> int:
    execute: Callable[[Any, argparse.Namespace], int] = importlib.import_module(
        f"embedstream.cli.{name}"
    ).execute
    if name in _SERVICES:
        from embedstream.telemetry import metrics

        for role in _SERVICES[name]:
            metrics.ROLES.labels(role).set(1)
    if name in ("run", "check", "up"):
        refuse_conflicting_streams(streams)
    if name in ("run", "status", "up"):
        return execute(streams, arguments)
    if name == "check" and len(streams) > 1:
        statuses: list[int] = []
        for stream, settings in streams.items():
            say(*[""] * bool(statuses), f"Stream {stream}")
            statuses.append(execute(settings, arguments))
        return next(filter(None, statuses), 0)
    if name == "serve" and not any(settings.store for settings in streams.values()):
        # All streams share one model, so any stream will do.
        return execute(next(iter(streams.values())), arguments)
    return execute(options.pick_stream(streams, arguments), arguments)


def _parse(argv: list[str]) -> tuple[str, list[type], argparse.Namespace]:
    """Returns the command's name, the groups of settings that it reads, and its arguments."""
    if argv[:1] == ["--version"]:
        from importlib.metadata import version

        print(f"embedstream {version('embedstream')}")
        sys.exit(0)
    name = _choose("embedstream", __doc__, argv, COMMANDS)
    prog, command, rest, subcommand = f"embedstream {name}", COMMANDS[name], argv[1:], None
    if name == "dlq":
        subcommand = _choose(prog, command.summary, rest, DLQ_COMMANDS)
        prog, command, rest = f"{prog} {subcommand}", DLQ_COMMANDS[subcommand], rest[1:]
    groups = [*command.groups, LogSettings]

    parser = _Parser(prog, description=command.summary, epilog=_EPILOG, allow_abbrev=False)
    command.add_arguments(parser)
    files = (action for action in parser._actions if not action.option_strings)
    operands = (f" [{each.metavar}]" if each.nargs else f" {each.metavar}" for each in files)
    parser.usage = f"{prog} [options]{''.join(operands)}"
    options.add_flags(parser, groups, command.turned_on)
    arguments, unknown = parser.parse_known_args(rest)
    if unknown:
        _refuse(parser, unknown)
    if name == "send" and not arguments.prune:
        groups.remove(StoreSettings)  # A producer may share a config file whose store-file it cannot read.
    arguments.subcommand, arguments.words = subcommand, argv
    return name, groups, arguments


def _choose(prog: str, summary: str, argv: list[str], choices: dict[str, Command]) -> str:
    word = argv[0] if argv else "--help"
    if word in choices:
        return word
    if word not in ("-h", "--help", "help"):
        word = word.partition("=")[0]
        raise SettingsError(
            f"{word} is not a command.{options.did_you_mean(word, choices)} `{prog}` must be followed by "
            f"one of these commands: {', '.join(choices)}."
        )
    print(f"usage: {prog} COMMAND [options]\n\n{summary}\n")
    for name, command in choices.items():
        print(f"  {name:8}{command.summary}")
    print(f"\n`{prog} COMMAND --help` lists a command's options.")
    sys.exit(0 if argv else SettingsError.exit_status)


def _refuse(parser: argparse.ArgumentParser, unknown: list[str]) -> NoReturn:
    """Raises an error for unknown arguments. It names the flag but never a value, which may be a secret."""
    flag = next((word.partition("=")[0] for word in unknown if word.startswith("--")), None)
    if flag is None:
        parser.error("there are more arguments than this command takes")
    if flag[2:] in options.all_names():
        parser.error(f"{flag} is not used by this command")
    known = [name for action in parser._actions for name in action.option_strings]
    raise SettingsError(
        f"{flag} is not a flag.{options.did_you_mean(flag, known)} See `{parser.prog} --help`."
    )
