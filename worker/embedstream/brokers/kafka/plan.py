"""What a run of finished outcomes writes, and where. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from embedstream.brokers.documents import WHOLE, DocumentState, reconcile
from embedstream.brokers.kafka.batches import encode_body, encode_headers, place, size_alone
from embedstream.brokers.kafka.producer import Parcel, Place
from embedstream.brokers.kafka.state import INPUT_HEADER, Documents, encode_state
from embedstream.brokers.kafka.topics import Layout
from embedstream.brokers.letters import letter_headers
from embedstream.errors import BadMessage, BrokerError, Reason
from embedstream.messages.encode import CONTENT_TYPES
from embedstream.messages.records import Change, Outcome, Record
from embedstream.settings import Settings

PLAN_BYTES = 8 << 20  # one outcome may go over
CONTENT_TYPE = b"content-type"


@dataclass
class Plan:
    outcomes: list[Outcome] = field(default_factory=list)  # as they will be committed
    refused: Record | None = None  # follows them: settled as unchanged, but is not
    states: dict[str, DocumentState | None] = field(default_factory=dict)
    # To be written in this order, each acknowledged before the next. A transaction needs only one.
    stages: list[Parcel] = field(default_factory=list)


class Planner:
    def __init__(self, settings: Settings, layout: Layout) -> None:
        self._settings = settings
        self._layout = layout
        self._content_type = (CONTENT_TYPE, CONTENT_TYPES[settings.output_format].encode())
        self._plain_headers = (encode_headers([self._content_type]), encode_headers(()))
        self._state_headers = encode_headers([(INPUT_HEADER, settings.input.encode())])

    @property
    def largest_result(self) -> int:
        return self._layout.output.max_bytes - size_alone(encode_body(b"", b"", self._plain_headers[0]))

    def plan(self, partition: int, finished: Sequence[Outcome], documents: Documents | None) -> Plan:
        """For as many of these as fit, up to the first whose claim to be unchanged fails."""
        plan = Plan()
        results: defaultdict[Place, list[bytes]] = defaultdict(list)
        most_chunks: dict[str, int] = {}
        unchunked: list[str] = []
        size = 0
        for outcome in finished:
            change = outcome.change if documents is not None and outcome.fault is None else None
            before = after = None
            if change and documents is not None:
                before = plan.states[change.id] if change.id in plan.states else documents.get(change.id)
                reconciled = reconcile(outcome, before, skip_unchanged=self._settings.skip_unchanged)
                if reconciled is None:
                    plan.refused = outcome.record
                    break
                outcome, after = reconciled
            try:
                bodies = self._letter(partition, outcome) if outcome.fault else self._outputs(outcome)
                if change and after != before:
                    self._check_state(change, after)
            except BadMessage as fault:
                outcome = Outcome.dead_letter(outcome.record, fault)
                bodies, after = self._letter(partition, outcome), before
            if change and after != before:
                plan.states[change.id] = after
                counts = [state.chunks for state in (before, after) if state]
                most_chunks[change.id] = max(most_chunks.get(change.id, WHOLE), *counts)
                if before and before.chunks == WHOLE and change.chunked:
                    unchunked.append(change.id)
            plan.outcomes.append(outcome)
            for where, body in bodies:
                results[where].append(body)
                size += len(body)
            if size >= PLAN_BYTES:
                break
        plan.stages = self._stages(partition, plan, results, most_chunks, unchunked)
        return plan

    def _stages(
        self, partition: int, plan: Plan, results: Parcel, most_chunks: dict[str, int], unchunked: list[str]
    ) -> list[Parcel]:
        if not plan.states or self._layout.state is None:
            return [results] if results else []
        where = (self._layout.state, partition)
        final = {where: [self._state_body(*each) for each in plan.states.items()]}
        if self._settings.exactly_once:
            return [{**results, **final}]
        # Wherever a crash falls, the stored count covers every chunk that may be out, and no stored digest
        # vouches for a vector that may not be. A count cannot say "whole", so such a vector goes first.
        wholes: defaultdict[Place, list[bytes]] = defaultdict(list)
        for key in map(str.encode, unchunked):
            wholes[self._place(key)].append(encode_body(key, None))
        doubt = [self._state_body(each, DocumentState(chunks, b"")) for each, chunks in most_chunks.items()]
        stages: list[Parcel] = [wholes, {where: doubt}, results, final]
        return [stage for stage in stages if stage]

    def _place(self, key: bytes) -> Place:
        return self._layout.output, place(key, self._layout.output.partitions)

    def _outputs(self, outcome: Outcome) -> list[tuple[Place, bytes]]:
        of_result, of_delete = self._plain_headers
        if outcome.headers:
            passed = [header for header in outcome.headers if header[0] != CONTENT_TYPE]
            of_result, of_delete = encode_headers([*passed, self._content_type]), encode_headers(passed)
        output = self._layout.output
        bodies = []
        for result_id, value in outcome.outputs:
            key = result_id.encode()
            body = encode_body(key, value, of_delete if value is None else of_result)
            if size_alone(body) > output.max_bytes:
                raise _too_large("result", body, output.name, output.max_bytes)
            bodies.append((self._place(key), body))
        return bodies

    def _state_body(self, document_id: str, state: DocumentState | None) -> bytes:
        return encode_body(document_id.encode(), encode_state(state), self._state_headers)

    def _check_state(self, change: Change, state: DocumentState | None) -> None:
        body, topic = self._state_body(change.id, state), self._layout.state
        if topic and size_alone(body) > topic.max_bytes:
            raise _too_large("id", body, topic.name, topic.max_bytes)

    def _letter(self, partition: int, outcome: Outcome) -> list[tuple[Place, bytes]]:
        assert outcome.fault is not None
        record, topic = outcome.record, self._layout.dead_letter
        ours = letter_headers(record, outcome.fault, self._settings.group)
        body = encode_body(record.key, record.value, encode_headers([*record.headers, *ours]))
        if size_alone(body) > topic.max_bytes:
            body = self._cut_letter(record, outcome.fault)
        return [((topic, partition % topic.partitions), body)]

    def _cut_letter(self, record: Record, fault: BadMessage) -> bytes:
        """The key and the original headers may each take a quarter of the room; the value has the rest."""
        topic = self._layout.dead_letter
        ours = letter_headers(record, fault, self._settings.group, cut=True)
        # Four lengths can each grow by four bytes.
        room = topic.max_bytes - size_alone(encode_body(None, None, encode_headers(ours))) - 16
        if room < 0:
            raise BrokerError(
                f"The topic {topic.name} takes {topic.max_bytes} bytes a message, too few for any dead "
                "letter. Raise its max.message.bytes."
            )
        key = record.key and record.key[: room // 4]
        own_bytes = len(encode_headers(record.headers))
        own = record.headers if own_bytes <= room // 4 else ()
        value = record.value and record.value[: room - len(key or b"") - (own_bytes if own else 0)]
        return encode_body(key, value, encode_headers([*own, *ours]))


def _too_large(what: str, body: bytes, topic: str, limit: int) -> BadMessage:
    return BadMessage(
        Reason.TOO_LARGE,
        f"the {what} takes {size_alone(body)} bytes, and {topic} accepts {limit}: "
        "raise that topic's max.message.bytes, or send less",
    )
