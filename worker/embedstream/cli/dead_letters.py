"""Reading dead letters, and gathering what the replay policy has to know."""

import contextlib
import dataclasses
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from embedstream.brokers.letters import MAX_DETAIL_CHARACTERS
from embedstream.cli.connection import Connection
from embedstream.cli.display import counted, progress_bar
from embedstream.cli.replay_policy import History, Letter, Position, Verdict, judge
from embedstream.errors import BadMessage
from embedstream.messages.decode import Decoder
from embedstream.messages.records import (
    DLQ_CUT,
    DLQ_GROUP,
    DLQ_REASON,
    DLQ_SOURCE,
    REPLAY_GROUP,
    REPLAY_SOURCE,
    Record,
)
from embedstream.settings import Settings

DLQ_ID = b"dlq.id"


def header(record: Record, name: bytes) -> str:
    return (record.header(name) or b"").decode(errors="replace")


@dataclass(frozen=True, slots=True)
class Judged:
    position: str  # in the dead-letter topic
    reason: str
    verdict: Verdict


class DeadLetters:
    def __init__(self, settings: Settings, connection: Connection) -> None:
        self._settings = settings
        self._connection = connection
        self._decoder = Decoder(settings)

    def read(self) -> Iterator[tuple[Record, bool]]:
        """Each letter, and whether it has been replayed."""
        for records in self._connection.read(self._settings.dead_letter):
            yield from zip(
                records, self._connection.run(self._connection.admin.replayed(records)), strict=True
            )

    def id_of(self, record: Record) -> str | None:
        """The id of an input, or of a letter's original, as these settings read it."""
        original = dataclasses.replace(record, source=header(record, DLQ_SOURCE) or record.source)
        with contextlib.suppress(BadMessage):
            self._decoder.decode(original)
        return original.id

    def judge(self) -> list[Judged]:
        """Letters can be many and large, so only facts about them are kept."""
        judged: list[Judged] = []
        places: list[tuple[str, str]] = []
        letters: list[Letter] = []
        for record, replayed in self.read():
            place = record.source, header(record, DLQ_REASON)
            if letter := self._facts(record, replayed):
                places.append(place)
                letters.append(letter)
            else:
                judged.append(Judged(*place, Verdict.FOREIGN))
        history = History(letters)
        gaps: set[Position] = set()
        if waiting := [letter for letter in letters if letter.ours and not (letter.replayed or letter.cut)]:
            self._scan_input(history)
            gaps = self._gaps(waiting)  # afterwards, since input may expire during the scan
        verdicts = judge(letters, history, gaps)
        return judged + [Judged(*place, verdict) for place, verdict in zip(places, verdicts, strict=True)]

    def replay(self, positions: set[str]) -> int:
        sent = 0
        for records in self._connection.read(self._settings.dead_letter) if positions else ():
            if chosen := [record for record in records if record.source in positions]:
                sent += self._connection.run(self._connection.admin.replay(chosen))
        return sent

    def _facts(self, record: Record, replayed: bool) -> Letter | None:
        """None if it did not come from our input."""
        source = header(record, DLQ_SOURCE)
        first_source = header(record, REPLAY_SOURCE) or source
        age, failed_at = Position.parse(first_source), Position.parse(source)
        if not age or not failed_at:
            return None
        topic = failed_at.partition if record.is_entry else failed_at.partition.rpartition("/")[0]
        if topic != self._settings.input:
            return None
        message_id = self.id_of(record) or first_source
        workers_id = header(record, DLQ_ID)
        return Letter(
            message_id,
            age,
            failed_at,
            ours=header(record, DLQ_GROUP) in ("", self._settings.group),
            cut=record.header(DLQ_CUT) is not None,
            replayed=replayed,
            anonymous=message_id == first_source,
            id_is_certain=workers_id in ("", first_source, message_id[:MAX_DETAIL_CHARACTERS]),
            timestamp_ms=record.timestamp_ms,
        )

    def _scan_input(self, history: History) -> None:
        seen = 0
        with progress_bar(f"Looking for later input in {self._settings.input}", None) as update:
            for records in self._connection.read(self._settings.input):
                for record in records:
                    if header(record, REPLAY_GROUP) not in ("", self._settings.group):
                        continue
                    age = Position.parse(header(record, REPLAY_SOURCE) or record.source)
                    if age and (message_id := self.id_of(record)):
                        history.saw(message_id, age)
                seen += len(records)
                update(seen, counted(seen, "message"))

    def _gaps(self, letters: Sequence[Letter]) -> set[Position]:
        """What is gone after a position is gone after all earlier ones too, so a few questions do."""
        by_partition = defaultdict(list)
        for age in sorted({letter.age for letter in letters}):
            by_partition[age.partition].append(age)

        def is_whole_after(age: Position) -> bool:
            source = f"{age.partition}/{'-'.join(map(str, age.offset))}"
            return self._connection.run(self._connection.admin.retains(source))

        return {
            age
            for ages in by_partition.values()
            for age in ages[: bisect_left(ages, True, key=is_whole_after)]
        }
