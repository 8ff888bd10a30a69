"""Run a worker on a private Redis, and search the results."""

import argparse
import dataclasses
import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from embedstream.cli.display import counted, note
from embedstream.cli.input_file import InputFile, add_file_arguments
from embedstream.errors import InputFileError, SettingsError
from embedstream.settings import FieldSettings, ModelSettings, Settings

if TYPE_CHECKING:
    from embedstream.files.rows import Row

GROUPS = (ModelSettings, FieldSettings)
TEXTS = Path(__file__).parent.parent / "demo" / "texts.txt"
QUERIES = ("I want my money back", "I cannot log in", "how to bake bread")
MOST_ROWS = 50_000  # the search holds them all in memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser, optional=True)
    parser.add_argument("--query", action="append", metavar="TEXT", help="What to search for; can repeat")


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    from embedstream.brokers.redis.server import PrivateRedis
    from embedstream.cli.connection import Connection
    from embedstream.demo.tour import Tour
    from embedstream.demo.worker import ChildWorker

    queries = [query.encode(errors="replace").decode() for query in arguments.query or ()]
    if not all(query.strip() for query in queries):
        raise SettingsError("--query is empty. Give some words to search for.")
    # Rows reach the worker under the standard field names.
    plain = dataclasses.replace(settings, **dataclasses.asdict(FieldSettings()))
    if built_in := arguments.file is None:
        arguments.file, arguments.format, arguments.encoding = str(TEXTS), "lines", None
    with InputFile(plain if built_in else settings, arguments) as file:
        rows = _read(file)
    queries = queries or (list(QUERIES) if built_in else [_first_text(rows, file)])

    with _signals_interrupt(), PrivateRedis() as server:
        settings = dataclasses.replace(plain, broker=server.url, log_format="json", log_level="info")
        with ChildWorker(settings) as worker, Connection(settings) as connection:
            tour = Tour(settings, connection, worker)
            tour.step("Broker", f"a private {Path(server.program).name} at {server.url}")
            dead_letters = tour.embed(rows, "on everyday topics" if built_in else f"of {file.name}")
            tour.search(rows, queries)
    tour.finish()
    file.fail_if_any_were_bad()
    if dead_letters:
        raise InputFileError(f"{counted(dead_letters, 'row')} of {file.name} became dead letters.")
    return 0


def _read(file: InputFile) -> list["Row"]:
    rows = list(islice(file.rows(), MOST_ROWS + 1))
    if len(rows) > MOST_ROWS:
        note(f"The demo takes the first {MOST_ROWS:,} rows. `embedstream embed` and `send` take any number.")
    _first_text(rows, file)
    return rows[:MOST_ROWS]


def _first_text(rows: list["Row"], file: InputFile) -> str:
    for row in rows:
        if text := json.loads(row.data).get("text"):
            return str(text)
    raise InputFileError(f"{file.name} holds no text to embed.")


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """So that `kill` and a closed terminal clean up as Ctrl-C does."""
    numbers = (signal.SIGTERM, signal.SIGHUP)
    before = [signal.signal(number, signal.default_int_handler) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
