"""Reading dead letters, and gathering what the replay policy has to know."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from embedstream.brokers.letters import MAX_DETAIL_CHARACTERS
from embedstream.cli.connection import Connection
from embedstream.cli.display import counted, progress_bar
from embedstream.cli.replay_policy import DOUBTS, History, Letter, Position, Verdict, judge
from embedstream.errors import BadMessage
from embedstream.messages.decode import Decoder
from embedstream.messages.records import (
    DLQ_CUT,
    DLQ_GROUP,
    DLQ_ID,
    DLQ_REASON,
    DLQ_SOURCE,
    REPLAY_GROUP,
    REPLAY_SOURCE,
    Record,
)
from embedstream.settings import Settings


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
        originals: dict[str, int] = {}
        for record, replayed in self.read():
            place = record.source, header(record, DLQ_REASON)
            if letter := self._facts(record, replayed):
                places.append(place)
                letters.append(letter)
                if not letter.cut:
                    originals[str(letter.failed_at)] = _content(record)
            else:
                judged.append(Judged(*place, Verdict.FOREIGN))
        history = History(letters)
        verdicts = judge(letters, history, gaps=())
        if any(verdict in (Verdict.SEND, *DOUBTS) for verdict in verdicts):
            replaced = self._scan_input(history, originals)
            # Asked after the scan, since input may expire during it.
            hopeful = zip(letters, judge(letters, history, gaps=()), strict=True)
            gaps = self._gaps(
                [each for each, verdict in hopeful if verdict is Verdict.SEND and not each.anonymous]
            )
            gaps |= {letter.age for letter in letters if letter.failed_at in replaced}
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

    def _scan_input(self, history: History, originals: dict[str, int]) -> set[Position | None]:
        """Returns where the input holds something else than a letter says: the topic was made anew."""
        replaced = set()
        seen = 0
        with progress_bar(f"Looking for later input in {self._settings.input}", None) as update:
            for records in self._connection.read(self._settings.input):
                for record in records:
                    if record.source in originals and originals[record.source] != _content(record):
                        replaced.add(Position.parse(record.source))
                    if header(record, REPLAY_GROUP) not in ("", self._settings.group):
                        continue
                    age = Position.parse(header(record, REPLAY_SOURCE) or record.source)
                    if age and (message_id := self.id_of(record)):
                        history.saw(message_id, age)
                seen += len(records)
                update(seen, counted(seen, "message"))
        return replaced

    def _gaps(self, letters: Sequence[Letter]) -> set[Position]:
        gaps = set()
        with progress_bar("Checking that no later input is gone", len(letters)) as update:
            for done, letter in enumerate(letters):
                if not self._connection.run(self._connection.admin.retains(str(letter.age))):
                    gaps.add(letter.age)
                update(done, "")
        return gaps


def _content(record: Record) -> int:
    """The same for every Redis entry, whose ids come from the clock and so are not used again."""
    return hash((record.key, record.value))
