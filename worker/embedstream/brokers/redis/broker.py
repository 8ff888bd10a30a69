"""The worker's side of Redis Streams. `brokers/base.py` states what each method promises."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from embedstream.brokers.base import Listener
from embedstream.brokers.in_flight import InFlight
from embedstream.brokers.redis import preflight, streams
from embedstream.brokers.redis.entries import MAX_COMMAND_BYTES, position
from embedstream.brokers.redis.intake import Intake
from embedstream.brokers.redis.link import Unavailable
from embedstream.brokers.redis.member import Member
from embedstream.brokers.redis.publisher import Publisher
from embedstream.errors import BrokerError
from embedstream.messages.encode import encode_delete
from embedstream.messages.records import Outcome, Record
from embedstream.settings import Settings
from embedstream.telemetry import metrics

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 1.8
_LOADING_SECONDS = 120
_LATEST_OUTPUT_ENTRIES = 100_000


class RedisBroker:
    def __init__(self, settings: Settings, in_flight: InFlight, listener: Listener) -> None:
        self._settings = settings
        self._member = Member(settings, in_flight, listener)
        self._link = self._member.link
        self._publisher = Publisher(self._member)
        self._intake = Intake(self._member, self._publisher.settle)
        self._end: bytes | None = None
        self._lag: int | None = None
        self._joined = False

    @property
    def ready(self) -> bool:
        return self._end is not None and self._member.health.ok

    @property
    def lag(self) -> int | None:
        return self._lag

    @property
    def largest_result(self) -> int:
        return MAX_COMMAND_BYTES

    async def connect(self) -> None:
        deadline = time.monotonic() + _LOADING_SECONDS
        while True:
            try:
                await self._look_around()
            except Unavailable as error:
                if error.code not in ("LOADING", "BUSY") or time.monotonic() > deadline:
                    raise
                await self._member.health.back_off("connect", error)
            else:
                self._member.health.worked("connect")
                return

    async def _look_around(self) -> None:
        await self._link.connect()
        for finding in await preflight.inspect(self._link, self._settings):
            if not finding.ok:
                raise BrokerError(finding.detail)
        if risk := await preflight.eviction_risk(self._link):
            logger.warning("%s: %s.", self._link.name, risk)
        await self._measure_lag()
        self._end = await streams.last_entry_id(self._link, self._settings.input)

    async def latest_output(self) -> bytes | None:
        seen = 0
        async with contextlib.aclosing(
            streams.pages(self._link, self._settings.output, backwards=True)
        ) as pages:
            async for page in pages:
                for record in page:
                    if (data := record.header(b"data")) and not _is_delete(record, data):
                        return data
                seen += len(page)
                if seen >= _LATEST_OUTPUT_ENTRIES:
                    raise BrokerError(f"The last {seen} entries of {self._settings.output} hold no vector.")
        return None

    async def run(self) -> None:
        self._joined = True
        tasks = [asyncio.create_task(work) for work in (self._publisher.run(), self._stay_in_group())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _stay_in_group(self) -> None:
        member = self._member
        while True:
            try:
                await member.keep()
                await member.tidy()
                await self._measure_lag()
            except Unavailable as error:
                await member.health.back_off("heartbeat", error)
                continue
            member.health.worked("heartbeat")
            member.health.worked("fetch")  # with no room, a fetch cannot show that for itself
            await asyncio.sleep(min(1, self._settings.session_timeout / 8))

    async def _measure_lag(self) -> None:
        self._lag = await streams.group_lag(self._link, self._settings.input, self._settings.group)

    async def fetch(self) -> list[Record]:
        return await self._intake.fetch()

    async def digests(self, records: Sequence[Record]) -> list[bytes | None]:
        documents = self._member.documents
        ids = list({record.id for record in records if record.id is not None})
        if not documents or not ids or not self._member.health.ok:
            return [None] * len(records)
        try:
            packed = await self._link.call("HMGET", documents.key, *ids)
        except Unavailable:
            metrics.BROKER_ERRORS.inc()
            return [None] * len(records)
        found: dict[str | None, bytes] = {
            document_id: stored.state.digest
            for document_id, stored in zip(ids, map(documents.unpack, packed), strict=True)
            if stored and stored.state
        }
        return [found.get(record.id) for record in records]

    def settle(self, outcomes: Sequence[Outcome]) -> None:
        self._publisher.settle(outcomes)

    async def drained(self) -> bool:
        if self._end is None:
            return False
        stream = self._settings.input
        try:
            # In this order: an entry goes from unread to pending, never the other way.
            group = await streams.group_info(self._link, stream, self._settings.group)
            delivered = group.get(b"last-delivered-id", streams.START)
            if position(delivered) < position(self._end) and await self._link.call(
                "XRANGE", stream, b"(" + delivered, self._end, "COUNT", 1
            ):
                return False
            if await self._member.pending("-", self._end, 1):
                return False
            if group:
                await self._intake.count_lost()
        except Unavailable:
            return False
        return True

    async def finish(self, timeout: float) -> None:
        self._member.finishing = True
        self._intake.interrupt()
        deadline = time.monotonic() + timeout
        while self._member.line.tickets and (left := deadline - time.monotonic()) > 0:
            await self._member.in_flight.wait_for_release(left)

    async def close(self) -> None:
        member = self._member
        member.finishing = True
        member.drop(member.line.tickets.values())
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._intake.stop(_CLOSE_SECONDS / 3)
                if self._joined or self._intake.started:
                    await member.give_back_strays()
                    await member.tidy(leaving=True)
        except (BrokerError, TimeoutError):
            logger.warning("Could not leave the group. What we held goes to a peer after --session-timeout.")
        finally:
            await self._link.close()


def _is_delete(record: Record, data: bytes) -> bool:
    output_id = (record.header(b"id") or b"").decode(errors="replace")
    return data in (encode_delete(output_id, "json"), encode_delete(output_id, "msgpack"))
