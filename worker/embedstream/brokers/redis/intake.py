"""Entries into this worker's hands: new ones, and those that a peer has left.

Redis counts each entry's deliveries, and giving one back undoes its count. So the count is one more
than the deaths that the entry has been present at. One death says little, and it is tried again, a few
at a time so that a second death leaves few suspects. A suspect runs alone, and is blamed after three more.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from embedstream.brokers.redis import scripts
from embedstream.brokers.redis.entries import position, to_record
from embedstream.brokers.redis.line import Ticket
from embedstream.brokers.redis.link import Unavailable
from embedstream.brokers.redis.member import Member
from embedstream.brokers.redis.streams import START
from embedstream.errors import BadMessage, Reason
from embedstream.messages.records import Outcome, Record
from embedstream.telemetry import metrics

logger = logging.getLogger(__name__)

SUSPECT_DELIVERIES = 3
DEATHS_ALONE = 3
RETRIES_IN_FLIGHT = 64

_TAKE_ENTRIES = 512
_TAKE_BYTES = 4 << 20
_WAIT_SECONDS = 0.4
_FETCH_SECONDS = 0.9
_LOOK_SECONDS = 0.25  # between looks for orphans, each of which scans the pending list
_GRACE_SECONDS = 3  # after an outage every peer looks dead, until its heartbeat is through
_GIVEN_BACK_IDLE_MS = 10**12  # only what was given back, dated 1970, has been idle so long

Row = list[Any]  # entry id, fields, size, deliveries


class Intake:
    def __init__(self, member: Member, settle: Callable[[Sequence[Outcome]], None]) -> None:
        self.started = False
        self._member = member
        self._settle = settle
        self._attempt: asyncio.Task[list[Row]] | None = None
        self._taking = False
        self._group_seen = False
        self._last_delivered = START
        self._suspect: Ticket | None = None
        self._retries: list[Ticket] = []
        self._former_owners: set[bytes] = set()
        self._orphan_waits = False
        self._has_strays = False
        self._next_look = self._next_sweep = 0.0

    async def fetch(self) -> list[Record]:
        if self._member.finishing:
            await asyncio.sleep(_LOOK_SECONDS)
            return []
        # An attempt outlives this call when Redis is slow: to cancel it would strand what it has taken.
        self.started = True
        attempt = self._attempt = self._attempt or asyncio.create_task(self._try())
        await asyncio.wait([attempt], timeout=_FETCH_SECONDS)
        if not attempt.done() or self._member.finishing:
            return []
        self._attempt = None
        return self._admit(attempt.result())

    def interrupt(self) -> None:
        """End an attempt that is only waiting."""
        if self._attempt and not self._taking:
            self._attempt.cancel()

    async def stop(self, timeout: float) -> None:
        if attempt := self._attempt:
            self.interrupt()
            await asyncio.wait([attempt], timeout=timeout)
            attempt.cancel()
            await asyncio.gather(attempt, return_exceptions=True)
            self._attempt = None

    async def count_lost(self) -> None:
        await self._run_take(0, 0)

    async def _try(self) -> list[Row]:
        member = self._member
        deadline = time.monotonic() + _WAIT_SECONDS
        try:
            while not member.finishing:
                await self._sweep()
                room = self._room()
                if (room or member.line.held) and (rows := await self._take(room)):
                    return rows
                left = deadline - time.monotonic()
                if left <= 0:
                    break
                if not self._room() or (self._orphan_waits and member.line.tickets):
                    await member.in_flight.wait_for_release(left)
                elif room and not self._orphan_waits and not await self._wait_for_input(left):
                    break
        except Unavailable as error:
            self._has_strays = True  # the reply that was lost may have held entries
            await member.health.back_off("fetch", error)
        return []

    def _room(self) -> int:
        if self._suspect and self._member.line.holds(self._suspect):
            return 0
        self._suspect = None
        return min(self._member.in_flight.room, _TAKE_ENTRIES)

    async def _sweep(self) -> None:
        now = time.monotonic()
        if self._has_strays or now >= self._next_sweep:
            # The timed one is for a take that reached Redis long after we had given up on it.
            await self._member.give_back_strays(0 if self._has_strays else self._member.session_ms // 2)
            self._has_strays = False
            self._next_look, self._next_sweep = 0, now + self._member.settings.session_timeout / 2

    async def _wait_for_input(self, seconds: float) -> bool:
        wait = ("XREAD", "COUNT", 1, "BLOCK", max(1, int(seconds * 1000)))
        streams = ("STREAMS", self._member.settings.input, self._last_delivered)
        return bool(await self._member.link.call(*wait, *streams, blocks=seconds))

    async def _take(self, room: int) -> list[Row]:
        member = self._member
        now = time.monotonic()
        orphan_idle_ms = 0
        if self._orphan_waits or now >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            settled = now - member.health.last_outage > min(_GRACE_SECONDS, member.settings.session_timeout)
            orphan_idle_ms = member.session_ms if settled else _GIVEN_BACK_IDLE_MS
        self._taking = True
        try:
            rows, stopped_at, former_owners = await self._run_take(room, orphan_idle_ms)
        finally:
            self._taking = False
        member.health.worked("fetch")

        for owner in set(former_owners) - self._former_owners:
            metrics.REBALANCES.inc()
            name = owner.decode(errors="replace")
            whose = "were given back" if owner == scripts.RETURNED else f"{name} left unfinished"
            logger.info("Taking over entries that %s.", whose)
        self._former_owners = self._former_owners.union(former_owners) if stopped_at else set()
        self._orphan_waits = bool(stopped_at)
        if stopped_at and not rows and (in_the_way := member.line.held_up(position(stopped_at))):
            # They wait for the orphan, and the orphan waits for their room.
            member.drop(in_the_way)
            self._has_strays = True
        return rows

    async def _run_take(self, room: int, orphan_idle_ms: int) -> tuple[list[Row], bytes, list[bytes]]:
        member, documents = self._member, self._member.documents
        max_bytes = min(member.in_flight.max_bytes - member.in_flight.bytes, _TAKE_BYTES)
        self._retries = list(filter(member.line.holds, self._retries))
        busy, retry_room = int(bool(member.line.tickets)), RETRIES_IN_FLIGHT - len(self._retries)
        arguments = [room, max_bytes, orphan_idle_ms, busy, SUSPECT_DELIVERIES, retry_room]
        rows, self._last_delivered, stopped_at, former_owners, lost, created = await member.run_script(
            scripts.TAKE,
            [*arguments, documents.epoch_field] if documents else arguments,
            [documents.key] if documents else [],
        )
        member.note_lost(lost)
        if created and self._group_seen:
            logger.warning(
                "Group %s had gone from %s and was created again at the start, so results may repeat.",
                member.settings.group,
                member.settings.input,
            )
            member.drop(member.line.tickets.values())
        self._group_seen = True
        return rows, stopped_at, former_owners

    def _admit(self, rows: list[Row]) -> list[Record]:
        member, line = self._member, self._member.line
        # An entry that we lost, and got back before we had noticed.
        member.drop(line.tickets[row[0]] for row in rows if row[0] in line.tickets)
        stream, now = member.settings.input, time.monotonic()
        records = [to_record(stream, entry_id, flat, size) for entry_id, flat, size, _ in rows]
        for record in records:
            line.add(Ticket(record.receipt, record, now))
        member.in_flight.take(records)
        if not rows or rows[0][3] < SUSPECT_DELIVERIES:
            self._retries += [line.tickets[row[0]] for row in rows if row[3] > 1]
            return records

        [suspect] = records
        self._suspect = line.tickets[suspect.receipt]
        deaths_alone = rows[0][3] - SUSPECT_DELIVERIES
        if deaths_alone < DEATHS_ALONE:
            return records
        detail = f"A worker died or hung {deaths_alone} times while this was its only message."
        self._settle([Outcome.dead_letter(suspect, BadMessage(Reason.CRASHED_WORKER, detail))])
        return []
