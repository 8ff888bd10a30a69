"""Lists each command with its summary, the groups of settings that it reads, and its own flags.

A command's module is imported only when the command runs.
"""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable
from typing import NamedTuple

from embedstream.config import settings
from embedstream.errors import Reason


class Command(NamedTuple):
    summary: str
    groups: tuple[type, ...] = ()
    add_arguments: Callable[[ArgumentParser], object] = id
    failure_status: int = 1  # the exit status for errors whose type does not set a specific status
    turned_on: tuple[str, ...] = ()  # on/off settings that are on by default for this command


def _file(parser: ArgumentParser, nargs: str | None = None, *, or_folder: bool = False) -> None:
    add = parser.add_argument
    formats = ("auto", "lines", "json", "jsonl", "csv", "tsv", "parquet", "markdown", "html", "document")
    kinds = (
        "File of texts as plain lines, JSON, CSV, TSV or Parquet, or one Markdown or HTML document. "
        "Use - for standard input"
    )
    folder = ". A folder gives one document for each text, Markdown and HTML file" * or_folder
    add("file", metavar="FILE", nargs=nargs, help=kinds + folder)
    guess = "The file's format (default: by its suffix, else by its first lines)"
    add("--format", choices=formats, default="auto", type=str.lower, help=guess)
    add("--encoding", metavar="NAME", help="The file's encoding, such as cp1252 (default: UTF-8 or UTF-16)")


def _demo(parser: ArgumentParser) -> None:
    _file(parser, nargs="?")
    parser.add_argument("--query", action="append", metavar="TEXT", help="Text to search for; can repeat")


def _send(parser: ArgumentParser) -> None:
    _file(parser, or_folder=True)
    prefix = "Start the id of each of a folder's documents with NAME/ (default: the folder's name)"
    parser.add_argument("--id-prefix", metavar="NAME", help=prefix)
    prune = "Also delete the folder's documents whose files have gone. This needs --store"
    parser.add_argument("--prune", action="store_true", help=prune)


def _tail(parser: ArgumentParser) -> None:
    add, add_start = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_start(
        "-n", "--last", type=int, default=10, metavar="N", help="Start with the last N results (default: 10)"
    )
    add_start("--from-start", action="store_true", help="Start with the oldest result")
    waits = "Wait for new results, or stop at the end of the output (default: wait)"
    add("-f", "--follow", action=BooleanOptionalAction, default=True, help=waits)
    add("--json", action="store_true", help="Print each result in full, as a line of JSON")


def _status(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--watch", action="store_true", help="Keep refreshing the report, until Ctrl-C")
    add("--json", action="store_true", help="Print each report as a line of JSON")
    add(
        "--interval",
        type=float,
        default=2,
        metavar="SECONDS",
        help="Seconds between the readings that rates are measured from (default: 2)",
    )


def _search(parser: ArgumentParser) -> None:
    add = parser.add_argument
    only = (
        "Search only the rows whose metadata has VALUE at PATH. VALUE is parsed as JSON if possible, "
        "and is otherwise a string; can repeat"
    )
    add("query", metavar="QUERY", help="Text to search for")
    add("--top", type=int, default=10, metavar="N", help="Show the N nearest rows (default: 10)")
    add("--where", action="append", default=[], metavar="PATH=VALUE", help=only)
    add(
        "--json",
        action="store_true",
        help="Print each row as a line of JSON, with id, score, text, metadata and document_id",
    )


def _verify(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--repair", action="store_true", help="Make the store equal to the output")
    add("--id", help="Follow this one document through the input, dead letters, output and store")
    add("--json", action="store_true", help="Print the report as one JSON object")
    add(
        "--wait",
        type=float,
        default=15,
        metavar="SECONDS",
        help="Seconds without progress after which a sink that is behind counts as stopped (default: 15)",
    )


def _switch(parser: ArgumentParser) -> None:
    parser.add_argument("alias", metavar="ALIAS", help="Name that `search` and `serve` take as --collection")
    wait = "Seconds to wait for workers or a sink to apply the messages that are waiting (default: 15)"
    parser.add_argument("--wait", type=float, default=15, metavar="SECONDS", help=wait)


def _dlq_list(parser: ArgumentParser) -> None:
    _reasons(parser.add_argument)
    parser.add_argument(
        "-n", "--last", type=int, default=10, metavar="N", help="Show the last N dead letters (default: 10)"
    )
    parser.add_argument("--json", action="store_true", help="Print the report as one JSON object")


def _dlq_replay(parser: ArgumentParser) -> None:
    _reasons(add_choice := parser.add_mutually_exclusive_group(required=True).add_argument)
    add_choice("--all", action="store_true", help="Replay dead letters of every reason")
    parser.add_argument(
        "--force",
        action="store_true",
        help="Also replay dead letters whose documents may have had a newer message since",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="Report what would be replayed, and send nothing"
    )


def _reasons(add: Callable[..., object]) -> None:
    reasons = [reason.value for reason in Reason]
    meaning = f"Only dead letters with this reason; can repeat: {', '.join(Reason)}"
    add("--reason", action="append", default=[], choices=reasons, metavar="REASON", help=meaning)


_BROKER = (settings.BrokerSettings, settings.SecuritySettings)
_FIELDS = (settings.FieldSettings, settings.OptionalFieldSettings)
_FILE = (*_FIELDS, settings.TableSettings)
_MODEL = (settings.ModelSettings, *_FILE, settings.TextSettings)
_SEND = (*_BROKER, *_FILE, settings.StoreSettings)
_DLQ = (*_BROKER, settings.RegistrySettings, *_FIELDS, settings.MessageSettings)
_NOT_FOR_WORKER = (
    settings.TableSettings,
    settings.StoreSettings,
    settings.SinkSettings,
    settings.ServerSettings,
)
_WORKER = tuple(group for group in settings.GROUPS if group not in _NOT_FOR_WORKER)
_SINK = (*_BROKER, settings.ProcessSettings, settings.StoreSettings, settings.SinkSettings)
_SEARCH = (settings.BrokerSettings, settings.ModelSettings, settings.FieldSettings, settings.StoreSettings)
COMMANDS = {
    "up": Command(
        "Keep a search index up to date, and serve it: `run`, `sink` and `serve` in one process.",
        tuple(group for group in settings.GROUPS if group is not settings.TableSettings),
        turned_on=("track-documents", "skip-unchanged", "include-text"),
    ),
    "run": Command("Run a worker, which embeds texts from the input and publishes their vectors.", _WORKER),
    "sink": Command("Copy the output's vectors into a vector store, and keep the store up to date.", _SINK),
    "verify": Command(
        "Compare the output with the store, and exit with status 1 if they differ.",
        (*_DLQ, settings.StoreSettings),
        _verify,
        failure_status=3,
    ),
    "switch": Command(
        "Point an alias at --collection, once that collection is complete and up to date.",
        (*_DLQ, settings.StoreSettings, settings.SinkSettings),
        _switch,
        failure_status=3,
    ),
    "search": Command("Embed a query, and show the nearest rows of a store.", _SEARCH, _search),
    "serve": Command(
        "Run an HTTP server that embeds queries and searches a store.", (*_SEARCH, settings.ServerSettings)
    ),
    "demo": Command(
        "Try it out: embed some texts through a temporary Redis, and search them.", _MODEL, _demo
    ),
    "embed": Command(
        "Embed a file without a broker, and print the results in order as JSON lines.", _MODEL, _file
    ),
    "send": Command("Send a file's texts, or a folder's documents, to the input.", _SEND, _send),
    "tail": Command("Show the latest results on the output, and wait for more.", _BROKER, _tail),
    "check": Command(
        "Check that `run` would start, and `sink` too if --store is set. Changes nothing.",
        (*_WORKER, settings.StoreSettings, settings.SinkSettings),
    ),
    "status": Command("Show the consumer group's lag, rate, members and dead letters.", _BROKER, _status),
    "dlq": Command("List dead letters, or replay them to the input."),
}
DLQ_COMMANDS = {
    "list": Command("Count the dead letters by reason, and show the latest.", _DLQ, _dlq_list),
    "replay": Command(
        "Send dead letters back to the input, unless that could overwrite newer data.", _DLQ, _dlq_replay
    ),
}
