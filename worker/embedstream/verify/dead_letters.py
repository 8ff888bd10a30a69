"""Finds the documents that have an unresolved dead letter.

A dead letter is unresolved if no later message or replay for its document has succeeded.

We first note each document's newest dead letter. The comparison reads the whole output anyway, and each
result or delete in the output says which input message it came from. So we can resolve most dead letters
without reading anything more.

Some successes leave nothing in the output: a tracked document can be skipped as unchanged, and the output may
have lost the record. We read the input only in these cases, and only the messages that follow a dead letter
that is still unresolved. If the worker has committed a later message for the same document, that message has
succeeded. Had it failed, it would be the document's newest dead letter.
"""

import json
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import NamedTuple

from embedstream.brokers.admin import Admin
from embedstream.config.parts import StreamSettings
from embedstream.messages import dead_letters as headers
from embedstream.messages.records import Record
from embedstream.messages.types import Delete, Document, Message
from embedstream.messages.versions import SOURCE_HEADER, TIMESTAMP_HEADER, Version, supersedes
from embedstream.replay.decoding import CommandDecoder
from embedstream.replay.policy import InputLocation
from embedstream.sink.order import RowChange
from embedstream.stores.rows import read_row
from embedstream.verify.scope import Scope
from embedstream.verify.spill import Spill

_PAST_THE_END = 2**62


class Failure(NamedTuple):
    """What we keep of a dead letter.

    `first_source` is the input position of the original message, and `source` is that of the attempt that
    failed. They differ if that attempt was a replay.
    """

    first_source: str
    source: str
    timestamp_ms: int
    withdrawn: bool
    replayed: bool

    @property
    def version(self) -> Version:
        return version_at(self.first_source, self.timestamp_ms)

    def is_resolved_by(self, source: str, timestamp_ms: int, *, deleted: bool) -> bool:
        """Returns whether a record of the output shows a success after this failure.

        `source` and `timestamp_ms` identify the input message that the record came from.
        """
        if source in (self.first_source, self.source):
            # A worker that tracks documents may publish a delete together with the dead letter, even if it
            # knows of no version to withdraw. So a delete shows a success only if the message was replayed.
            return not deleted or (self.replayed and not self.withdrawn)
        return supersedes(version_at(source, timestamp_ms), self.version)


def version_at(source: str, timestamp_ms: int, *, deleted: bool = False) -> Version:
    """Returns the version of an input message. The two parts of a Redis entry id become one offset."""
    at = InputLocation.parse(source) or InputLocation("", (0,))
    offset = at.offset[0] if len(at.offset) == 1 else (at.offset[0] << 64) + at.offset[1]
    # We give every version the same topic id, so that versions in one partition are compared by offset alone,
    # whatever their timestamps are.
    return Version(at.partition, offset, timestamp_ms, deleted, topic_id="input")


def failure_of(record: Record, stream: StreamSettings, replayed: bool) -> Failure | None:
    """Returns None for a dead letter of another group."""
    source = record.header_text(headers.DLQ_SOURCE)
    if not InputLocation.parse(source) or record.header_text(headers.DLQ_GROUP) not in ("", stream.group):
        return None
    return Failure(
        record.header_text(headers.REPLAY_SOURCE) or source,
        source,
        _integer(record.header_text(headers.DLQ_TIMESTAMP), record.timestamp_ms),
        record.header(headers.DLQ_WITHDRAWN) is not None,
        replayed,
    )


def origin_of(record: Record) -> tuple[str, int]:
    """Returns the position and the timestamp of the input message that a record of the output came from.

    A delete that an earlier release of embedstream published has neither. For such a record, we return an
    empty position and the record's own timestamp.
    """
    result = read_row(record)[2]
    timestamp = record.header_text(TIMESTAMP_HEADER) or str(result.get("timestamp"))
    source = record.header_text(SOURCE_HEADER) or str(result.get("source", ""))
    return source, _integer(timestamp, record.timestamp_ms)


def ids_of(message: Message) -> list[str]:
    others = message.also_deletes if isinstance(message, Document | Delete) else ()
    return [*filter(None, (message.id, *others))]


def key_of(document_id: str) -> str:
    """Returns the id, cut to the length that a dead letter's header can hold."""
    return document_id[: headers.MAX_DETAIL_CHARACTERS].encode(errors="replace").decode()


async def read_failures(
    admin: Admin, stream: StreamSettings
) -> AsyncIterator[tuple[list[tuple[Record, Failure]], int]]:
    """Yields pages of our group's dead letters, each with a count of the dead letters that were left out."""
    async for records in admin.read(stream.dead_letter):
        marked = zip(records, await admin.replayed(records), strict=True)
        ours = [(record, failure) for record, mark in marked if (failure := failure_of(record, stream, mark))]
        yield ours, len(records) - len(ours)


class DeadLetters:
    def __init__(self, stream: StreamSettings, spill: Spill, scope: Scope) -> None:
        self._stream, self._spill, self._scope = stream, spill, scope
        self._has_any = self._has_replays = False
        self.of_other_groups = 0

    async def read(self, admin: Admin) -> None:
        async for page, others in read_failures(admin, self._stream):
            self.of_other_groups += others
            keyed = [
                (key_of(record.header_text(headers.DLQ_ID) or each.first_source), each)
                for record, each in page
            ]
            if self._scope.document_id is not None:
                keyed = [(key, each) for key, each in keyed if key == key_of(self._scope.document_id)]
            newest = self._failures(key for key, _ in keyed)
            for key, failure in keyed:
                newest[key] = _newer(newest.get(key), failure)
                self._has_any, self._has_replays = True, self._has_replays or failure.replayed
            self._spill.put("dead_letters", [(key, json.dumps(each)) for key, each in newest.items()])

    def observe_output(self, records: Sequence[Record], changes: Sequence[RowChange]) -> None:
        if not self._has_any:
            return
        keyed = [(key_of(name), change) for change in changes for name in self._scope.documents_of(change)]
        if not (failures := self._failures([key for key, _ in keyed])):
            return
        by_source = {record.source: record for record in records}
        resolved = [
            key
            for key, change in keyed
            if key in failures
            and failures[key].is_resolved_by(
                *origin_of(by_source[change.version.source]), deleted=not change.row
            )
        ]
        self._spill.remove("dead_letters", resolved)

    def needs_input(self, *, output_shows_all: bool) -> bool:
        """Returns whether the input could resolve dead letters that the output has not resolved.

        `output_shows_all` says that every message that succeeded has a record in the output.
        """
        # If the settings have changed, a successful replay may have a different document id from its dead
        # letter. The output does not link the two, so after a replay we need the input.
        return bool(self._spill.count("dead_letters")) and (self._has_replays or not output_shows_all)

    async def read_later_input(self, admin: Admin, decoder: CommandDecoder) -> None:
        earliest: dict[str, InputLocation] = {}
        for page in self._spill.pages("dead_letters", "failure"):
            failures = [Failure(*json.loads(text)) for _, text in page]
            self._spill.put(
                "replays",
                [
                    (each.first_source, key)
                    for (key, _), each in zip(page, failures, strict=True)
                    if each.replayed
                ],
            )
            for at in filter(None, (InputLocation.parse(each.source) for each in failures)):
                earliest[at.partition] = min(at, earliest.get(at.partition, at))
        progress = {each.name: each for each in (await admin.status()).progress}
        after = [str(earliest.get(name) or f"{name}/{_PAST_THE_END}") for name in progress]
        numbers = dict.fromkeys(progress, 0)  # how many messages we have read from each partition
        async for records in admin.read(self._stream.input, after=after):
            decoder.load(records)
            later = []
            for record in records:
                partition = record.source.rpartition("/")[0]
                numbers[partition] = numbers.get(partition, 0) + 1
                if record.header_text(headers.REPLAY_GROUP) in ("", self._stream.group):
                    later.append((record, numbers[partition]))
            self._note_later_messages(later, decoder)
        # A partition's last `lag` messages are not committed yet.
        for each in (await admin.status()).progress:
            self._spill.run(
                "DELETE FROM dead_letters WHERE key IN "
                "(SELECT key FROM later_input WHERE partition = ? AND number <= ?)",
                each.name,
                numbers.get(each.name, 0) - each.lag,
            )

    def _note_later_messages(self, messages: Sequence[tuple[Record, int]], decoder: CommandDecoder) -> None:
        firsts = [record.header_text(headers.REPLAY_SOURCE) for record, _ in messages]
        replayed = dict(self._spill.get("replays", "document", [*filter(None, firsts)]))
        keyed = [
            (key, record, first, number)
            for (record, number), first in zip(messages, firsts, strict=True)
            for key in [*map(key_of, ids_of(decoder.decode(record))), *filter(None, [replayed.get(first)])]
        ]
        failures = self._failures([key for key, *_ in keyed])
        rows = [
            (key, record.source.rpartition("/")[0], number)
            for key, record, first, number in keyed
            if key in failures
            and _follows(record, failures[key])
            and supersedes(
                version_at(first or record.source, headers.input_timestamp(record)), failures[key].version
            )
        ]
        self._spill.run_each("INSERT OR IGNORE INTO later_input VALUES (?, ?, ?)", rows)

    def _failures(self, keys: Iterable[str]) -> dict[str, Failure]:
        found = self._spill.get("dead_letters", "failure", [*keys])
        return {key: Failure(*json.loads(text)) for key, text in found}


def _newer(known: Failure | None, failure: Failure) -> Failure:
    if known and known.first_source == failure.first_source:  # A replay has failed again.
        last = max(known, failure, key=lambda each: version_at(each.source, 0))
        return last._replace(withdrawn=known.withdrawn or failure.withdrawn)
    return failure if not known or supersedes(failure.version, known.version) else known


def _follows(record: Record, failure: Failure) -> bool:
    """Returns False for the message that failed, and for earlier attempts at that message."""
    at, failed_at = version_at(record.source, 0), version_at(failure.source, 0)
    return at.partition != failed_at.partition or at.offset > failed_at.offset


def _integer(text: str, default: int) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else default
