"""Outcomes out: each batch is published and acknowledged in one step, by lua/publish.lua."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from embedstream.brokers.redis import scripts
from embedstream.brokers.redis.documents import Documents, leans_on_the_last_version
from embedstream.brokers.redis.entries import MAX_COMMAND_BYTES, Position, flatten, letter_fields, position
from embedstream.brokers.redis.line import ChainKey, Ticket, result_bytes
from embedstream.brokers.redis.link import Argument, Unavailable
from embedstream.brokers.redis.member import Member
from embedstream.brokers.redis.preflight import server_facts
from embedstream.errors import BadMessage, Reason
from embedstream.messages.encode import encode_delete
from embedstream.messages.records import Outcome
from embedstream.telemetry import metrics

_BATCH_ENTRIES = 512
_BATCH_BYTES = 1 << 20
_HELD_POLL_SECONDS = 0.02
_PENDING_PAGE = 256
_OUTPUT, _DEAD_LETTER = b"2", b"3"  # places in the script's KEYS
_COMMITTED, _GONE, _STALE = b"CGS"


@dataclass(slots=True)
class Step:
    """What one entry does, if its document's state is still the one expected."""

    ticket: Ticket
    outcome: Outcome
    state: tuple[str, bytes, bytes] = ("", b"", b"")  # document id, expected, to store


class Publisher:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._line = member.line
        self._keys = [member.settings.output, member.settings.dead_letter]
        if member.documents:
            self._keys.append(member.documents.key)
        self._next_poll = 0.0

    def settle(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            self._line.settle(outcome if len(outcome.outputs) < 2 else _within_limit(outcome))
        self._member.stirred.set()

    async def run(self) -> None:
        while True:
            self._member.stirred.clear()
            try:
                worked = await self._publish_next()
            except Unavailable as error:
                await self._member.health.back_off("publish", error)
                continue
            self._member.health.worked("publish")
            if not worked:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HELD_POLL_SECONDS if self._line.held else None):
                        await self._member.stirred.wait()

    async def _publish_next(self) -> bool:
        if self._line.held:
            await self._review_held()
        batch = self._line.next_batch(_BATCH_ENTRIES, _BATCH_BYTES)
        if not batch:
            return False
        started = time.perf_counter()
        try:
            if documents := self._member.documents:
                steps = await self._plan_documents(batch, documents)
            else:
                steps = [Step(ticket, ticket.outcome) for ticket in batch if ticket.outcome]
            if steps:
                self._conclude(steps, await self._send(self._arguments(steps)))
        finally:
            for ticket in batch:
                if self._line.holds(ticket):
                    self._line.put_back(ticket)
        metrics.STAGE_SECONDS.labels("publish").observe(time.perf_counter() - started)
        return True

    async def _review_held(self) -> None:
        if self._member.finishing:
            self._member.drop(self._line.held_up())
        elif time.monotonic() >= self._next_poll:
            self._line.let_go_before(await self._oldest_unknown())
            self._next_poll = time.monotonic() + _HELD_POLL_SECONDS

    async def _oldest_unknown(self) -> Position | None:
        """The oldest pending entry that could be any document's. Our own are kept in order by the line."""
        after = b"-"
        while page := await self._member.pending(after, "+", _PENDING_PAGE):
            for entry_id in page:
                if not self._line.knows_id_of(entry_id):
                    return position(entry_id)
            after = b"(" + page[-1]
        return None

    async def _plan_documents(self, batch: list[Ticket], documents: Documents) -> list[Step]:
        finished = [(ticket, ticket.outcome) for ticket in batch if ticket.outcome]
        # Before the state is read, so that the state holds all that came earlier.
        barrier = None
        if any(leans_on_the_last_version(outcome) for _, outcome in finished):
            barrier = await self._oldest_unknown()
        ids = list({outcome.change.id for _, outcome in finished if outcome.change})
        epoch, *packed = await self._member.link.call("HMGET", documents.key, documents.epoch_field, *ids)
        states = {document_id: state or b"" for document_id, state in zip(ids, packed, strict=True)}
        writer = documents.writer(epoch)

        steps, refused = [], []
        # A chain that lost an entry while we were reading must be looked at afresh.
        stopped: set[ChainKey | None] = {ticket.chain for ticket in batch if not self._line.holds(ticket)}
        for ticket, outcome in finished:
            if ticket.chain in stopped:
                continue
            if outcome.change is None:
                steps.append(Step(ticket, outcome))
                continue
            at, before = position(ticket.entry_id), states[outcome.change.id]
            if barrier and barrier < at and leans_on_the_last_version(outcome):
                self._line.hold(ticket)
                stopped.add(ticket.chain)
            elif applied := documents.apply(outcome, at, writer, before):
                states[outcome.change.id] = applied[1]
                steps.append(Step(ticket, applied[0], (outcome.change.id, before, applied[1])))
            else:
                ticket.outcome = None
                refused.append(ticket.record)
                stopped.add(ticket.chain)
        if refused:
            self._member.listener.skip_refused(refused)
        return steps

    def _arguments(self, steps: list[Step]) -> list[Argument]:
        settings = self._member.settings
        arguments: list[Argument] = []
        for step in steps:
            outcome = step.outcome
            arguments.append(step.ticket.entry_id)
            if settings.track_documents:
                arguments += step.state
            if outcome.fault:
                fields = letter_fields(outcome.record, outcome.fault, settings.group)
                arguments += (_DEAD_LETTER, 1, len(fields), *fields)
                continue
            passed = _passed_fields(outcome) if outcome.headers else ()
            arguments += (_OUTPUT, len(outcome.outputs))
            for output_id, data in outcome.outputs:
                value = encode_delete(output_id, settings.output_format) if data is None else data
                arguments += (4 + len(passed), b"id", output_id, b"data", value, *passed)
        return arguments

    async def _send(self, arguments: list[Argument]) -> bytes:
        """The script's verdicts. The same call is repeated until Redis answers it."""
        member = self._member
        unanswered = False
        while True:
            try:
                verdicts = await self._run_script(arguments)
            except Unavailable as error:
                unanswered = unanswered or error.code is None
                await member.health.back_off("publish", error)
            else:
                # What has gone since a call whose reply was lost was committed by that call.
                return verdicts.replace(bytes([_GONE]), bytes([_COMMITTED])) if unanswered else verdicts

    async def _run_script(self, arguments: list[Argument]) -> bytes:
        member = self._member
        try:
            return bytes(await member.run_script(scripts.PUBLISH, arguments, self._keys))
        except Unavailable as error:
            if error.code != "OOM" or not member.settings.trim:
                raise
            # Input that fills the server can be trimmed only after it is published, so go a little over.
            await member.tidy()
            if not _has_headroom(await server_facts(member.link, "memory")):
                raise
        return bytes(await member.run_script(scripts.PUBLISH_WHEN_FULL, arguments, self._keys))

    def _conclude(self, steps: list[Step], verdicts: bytes) -> None:
        committed, not_ours = {}, []
        for step, verdict in zip(steps, verdicts, strict=True):
            if verdict == _COMMITTED:
                committed[step.ticket] = step.outcome
            elif verdict != _STALE:  # a stale one is planned again
                not_ours.append(step.ticket)
        self._member.drop(not_ours)
        if outcomes := [committed[ticket] for ticket in self._line.remove(committed)]:
            self._member.in_flight.release([outcome.record for outcome in outcomes])
            self._member.listener.committed(outcomes)


def _passed_fields(outcome: Outcome) -> list[bytes]:
    """The last of each name, and none that would hide the result's own."""
    return flatten(field for field in dict(outcome.headers).items() if field[0] not in (b"id", b"data"))


def _within_limit(outcome: Outcome) -> Outcome:
    size = result_bytes(outcome)
    if size <= MAX_COMMAND_BYTES:
        return outcome
    detail = (
        f"Its results take {size} bytes, and {MAX_COMMAND_BYTES} can be published in one step. "
        "Split the document, or raise --chunk-tokens."
    )
    return Outcome.dead_letter(outcome.record, BadMessage(Reason.TOO_LARGE, detail))


def _has_headroom(memory: dict[str, str]) -> bool:
    if "maxmemory" not in memory:
        return False
    limit = int(memory["maxmemory"])
    used = int(memory["used_memory"]) - int(memory.get("mem_not_counted_for_evict", 0))
    return used <= limit + max(limit // 10, min(limit // 2, 4 << 20))
