"""Look at dead letters, or send them back."""

import argparse
import heapq
import json
import shutil
from collections import Counter
from typing import TYPE_CHECKING, Any

from embedstream.cli.display import clock, columns, counted, hanging, say, shorten, write_json
from embedstream.errors import EmbedstreamError, Reason, SettingsError
from embedstream.messages.records import DLQ_CUT, DLQ_DETAIL, DLQ_GROUP, DLQ_REASON, DLQ_SOURCE, Record
from embedstream.settings import BrokerSettings, FieldSettings, MessageSettings, SecuritySettings, Settings

if TYPE_CHECKING:
    from embedstream.cli.dead_letters import DeadLetters

GROUPS = (BrokerSettings, SecuritySettings, FieldSettings, MessageSettings)
SUBCOMMANDS = {
    "list": "Count the dead letters by reason, and show the latest.",
    "replay": "Send dead letters back, unless that could bring back old data.",
}
PREVIEW_CHARACTERS = 200


def add_arguments(parser: argparse.ArgumentParser, subcommand: str) -> None:
    which = parser.add_mutually_exclusive_group(required=subcommand == "replay")
    which.add_argument(
        "--reason",
        action="append",
        default=[],
        choices=[reason.value for reason in Reason],
        metavar="REASON",
        help=f"Only these; can repeat: {', '.join(Reason)}",
    )
    if subcommand == "list":
        parser.add_argument("-n", "--last", type=int, default=10, metavar="N", help="Show N (default: 10)")
        parser.add_argument("--json", action="store_true", help="As one JSON map")
    else:
        which.add_argument("--all", action="store_true", help="Whatever the reason")
        parser.add_argument("--force", action="store_true", help="Also those that may have had a later input")
        parser.add_argument("--dry-run", action="store_true", help="Say what would be sent, and send nothing")


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    from embedstream.cli.connection import Connection
    from embedstream.cli.dead_letters import DeadLetters

    if arguments.subcommand == "list" and arguments.last < 0:
        raise SettingsError(f"--last is {arguments.last}, but must be 0 or more.")
    with Connection(settings) as connection:
        action = _list if arguments.subcommand == "list" else _replay
        action(settings, DeadLetters(settings, connection), arguments)
    return 0


def _list(settings: Settings, letters: "DeadLetters", arguments: argparse.Namespace) -> None:
    from embedstream.cli.dead_letters import header

    reasons: Counter[str] = Counter()
    replayed: Counter[str] = Counter()
    latest: list[tuple[int, int, dict[str, Any]]] = []
    for record, was_replayed in letters.read():
        reason = header(record, DLQ_REASON) or "unknown"
        if arguments.reason and reason not in arguments.reason:
            continue
        reasons[reason] += 1
        replayed[reason] += was_replayed
        entry = {
            "id": letters.id_of(record),
            "reason": reason,
            "detail": header(record, DLQ_DETAIL),
            "source": header(record, DLQ_SOURCE),
            "group": header(record, DLQ_GROUP) or settings.group,
            "timestamp_ms": record.timestamp_ms,
            "cut": record.header(DLQ_CUT) is not None,
            "replayed": was_replayed,
            "preview": _preview(record),
        }
        keep = heapq.heappush if len(latest) < arguments.last else heapq.heappushpop
        keep(latest, (record.timestamp_ms, reasons.total(), entry))
    shown = [entry for _, _, entry in sorted(latest)]

    if arguments.json:
        report = {"total": reasons.total(), "reasons": reasons, "replayed": replayed, "letters": shown}
        write_json([json.dumps(report).encode()])
        return
    say(f"{counted(reasons.total(), 'dead letter')} in {settings.dead_letter}.")
    if reasons:
        counts = [(name, f"{number:,}", f"{replayed[name]:,}") for name, number in reasons.most_common()]
        say("", *columns([("REASON", "LETTERS", "REPLAYED"), *counts], right=[1, 2]))
    if 0 < len(shown) < reasons.total():
        say("", f"The latest {len(shown):,}:")
    for entry in shown:
        say("", *_describe(entry, settings.group))


def _preview(record: Record) -> str:
    data = record.value
    if record.is_entry:
        fields = [(name, value or b"") for name, value in record.headers if not name.startswith(b"dlq.")]
        pairs = (name + b"=" + value[:PREVIEW_CHARACTERS] for name, value in fields[:PREVIEW_CHARACTERS])
        data = dict(fields).get(b"data", b" ".join(pairs))
    return (data or b"")[: 4 * PREVIEW_CHARACTERS].decode(errors="backslashreplace")[:PREVIEW_CHARACTERS]


def _describe(entry: dict[str, Any], group: str) -> list[str]:
    facts = [clock(entry["timestamp_ms"]), entry["reason"], entry["source"]]
    if entry["id"] not in (None, entry["source"]):
        facts.append(f"id {shorten(entry['id'], 48)}")
    if entry["group"] != group:
        facts.append(f"group {entry['group']}")
    facts += [f"({mark})" for mark in ("cut", "replayed") if entry[mark]]
    width = max(40, shutil.get_terminal_size().columns - 4)
    return ["  ".join(facts), *hanging("  ", entry["detail"]), f"  > {shorten(entry['preview'], width)}"]


def _replay(settings: Settings, letters: "DeadLetters", arguments: argparse.Namespace) -> None:
    from embedstream.cli.replay_policy import DOUBTS, Verdict

    judged = [each for each in letters.judge() if arguments.all or each.reason in arguments.reason]
    going = (Verdict.SEND, *(DOUBTS if arguments.force else ()))
    chosen = {each.position for each in judged if each.verdict in going}
    sent = len(chosen) if arguments.dry_run else letters.replay(chosen)
    verb = "Would replay" if arguments.dry_run else "Replayed"
    say(f"{verb} {sent:,} of {counted(len(judged), 'dead letter')} to {settings.input}.")

    left = Counter(each.verdict for each in judged if each.verdict not in going)
    left[Verdict.REPLAYED] += len(chosen) - sent  # by someone else, meanwhile
    for verdict, number in (+left).most_common():
        say(f"  {number:,} {'held back' if verdict in DOUBTS else 'skipped'}: {verdict}")
    if doubtful := sum(left[verdict] for verdict in DOUBTS):
        raise EmbedstreamError(
            f"Cannot tell whether {counted(doubtful, 'letter')} had a later input. "
            "--force sends them, and may put old vectors in the place of new ones."
        )
