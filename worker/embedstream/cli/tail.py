"""Show the output's latest results, and follow it."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from embedstream.cli.display import clock, counted, note, say, shorten, write_json
from embedstream.errors import EmbedstreamError, SettingsError
from embedstream.settings import BrokerSettings, SecuritySettings, Settings

if TYPE_CHECKING:
    from embedstream.messages.records import Record

GROUPS = (BrokerSettings, SecuritySettings)
_ID_WIDTH = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "-n", "--last", type=int, default=10, metavar="N", help="Start with the last N (default: 10)"
    )
    start.add_argument("--from-start", action="store_true", help="Start with the oldest")
    parser.add_argument(
        "-f",
        "--follow",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Wait for more, or stop at the end (default: wait)",
    )
    parser.add_argument("--json", action="store_true", help="Each whole result, as a line of JSON")


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    from embedstream.cli.connection import Connection

    if arguments.last < 0:
        raise SettingsError(f"--last is {arguments.last}, but must be 0 or more.")
    last = None if arguments.from_start else arguments.last
    seen = 0
    with Connection(settings) as connection:
        if arguments.follow and sys.stderr.isatty():
            note(f"Following {settings.output} at {settings.broker_address}. Ctrl-C stops.")
        for records in connection.read(settings.output, last=last, follow=arguments.follow):
            seen += len(records)
            lines = [line for record in records if (line := _line(record, arguments.json))]
            if arguments.json:
                write_json([line.encode() for line in lines])
            else:
                say(*lines)
    if not seen and last != 0:
        note(f"{settings.output} is empty, or does not exist.")
    return 0


def _line(record: "Record", as_json: bool) -> str | None:
    from embedstream.cli.connection import result_of
    from embedstream.messages.results import decode_result

    key, data = result_of(record)
    try:
        if data is None and not record.is_entry:
            result = {"id": (key or b"").decode(errors="replace"), "deleted": True}
        else:
            result = decode_result(data or b"")
    except EmbedstreamError:
        note(f"{record.source} is not a result of embedstream.")
        return None
    if not as_json:
        return f"{clock(record.timestamp_ms, '%H:%M:%S')}  {describe(result)}"
    if data and data.startswith(b"{"):  # as it stands, so that no number is rounded
        return data.decode().replace("\n", " ").replace("\r", " ")
    return _json({name: value for name, value in result.items() if name != "dtype"})


def describe(result: dict[str, Any]) -> str:
    name = shorten(str(result.get("id")), 48).ljust(_ID_WIDTH)
    if result.get("deleted") is True:
        return f"{name}  deleted"
    vector = result["vector"].ravel()
    parts = [name, f"[{' '.join(f'{number:+.3f}' for number in vector[:3])} ... {len(vector)}]"]
    if isinstance(tokens := result.get("tokens"), int):
        parts.append(counted(tokens, "token") + (", truncated" if result.get("truncated") else ""))
    if isinstance(text := result.get("text"), str):
        parts.append(f'"{shorten(text, 60)}"')
    if result.get("metadata") is not None:
        parts.append(shorten(_json(result["metadata"]), 80))
    return "  ".join(parts)


def _json(value: Any) -> str:
    """MessagePack can hold what JSON cannot, and that is shown as Python would."""
    import orjson

    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    try:
        return orjson.dumps(value, default=repr, option=options).decode()
    except TypeError:  # a binary key, or great depth
        if not isinstance(value, dict):
            return _json(repr(value))
        return "{" + ",".join(f"{_json(str(key))}:{_json(each)}" for key, each in value.items()) + "}"
