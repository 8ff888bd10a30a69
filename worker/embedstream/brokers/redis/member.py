"""This worker's place in the group: its name, the entries that it holds, and how it keeps or sheds them."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Iterable, Sequence
from typing import Any

from embedstream.brokers.base import Listener
from embedstream.brokers.in_flight import InFlight
from embedstream.brokers.redis import scripts
from embedstream.brokers.redis.documents import Documents
from embedstream.brokers.redis.health import Health
from embedstream.brokers.redis.line import Line, Ticket
from embedstream.brokers.redis.link import Argument, Link, Unavailable
from embedstream.settings import Settings
from embedstream.telemetry import metrics

logger = logging.getLogger(__name__)

_PAGE = 1000


class Member:
    def __init__(self, settings: Settings, in_flight: InFlight, listener: Listener) -> None:
        self.settings = settings
        self.in_flight = in_flight
        self.listener = listener
        # Never used twice, so nothing that is pending under it can be a former process's.
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        self.link = Link(settings)
        self.health = Health()
        self.line = Line()
        self.stirred = asyncio.Event()  # the line may have something new to publish
        self.documents = Documents(settings) if settings.track_documents else None
        self.session_ms = int(settings.session_timeout * 1000)
        self.finishing = False

    async def run_script(
        self, script: scripts.Script, arguments: Sequence[Argument], other_keys: Sequence[str] = ()
    ) -> Any:
        keys = [self.settings.input, *other_keys]
        return await self.link.run(script, keys, [self.settings.group, self.name, *arguments])

    async def pending(self, *filters: Argument) -> list[bytes]:
        """XPENDING's entry ids; none if the group has gone."""
        try:
            rows = await self.link.call("XPENDING", self.settings.input, self.settings.group, *filters)
        except Unavailable as error:
            if error.code != "NOGROUP":
                raise
            return []
        return [row[0] for row in rows]

    def drop(self, tickets: Iterable[Ticket]) -> None:
        records = [ticket.record for ticket in self.line.remove(list(tickets))]
        if records:
            for record in records:
                record.dropped = True
            self.in_flight.release(records)
            self.listener.dropped(records)
            self.stirred.set()

    def note_lost(self, count: int) -> None:
        if count:
            metrics.LOST_INPUT.inc(count)
            logger.warning(
                "%d entries were removed from %s before group %s had finished them, and have no result. "
                "Send them again. Unlike MAXLEN, --trim removes only what is acknowledged.",
                count,
                self.settings.input,
                self.settings.group,
            )

    async def keep(self) -> None:
        """Keep slow work from looking abandoned, and drop what a peer has taken."""
        now = time.monotonic()
        due = now - self.settings.session_timeout / 4
        stale = [ticket for ticket in self.line.tickets.values() if ticket.touched <= due]
        for start in range(0, len(stale), _PAGE):
            page = {ticket.entry_id: ticket for ticket in stale[start : start + _PAGE]}
            gone = [page[entry_id] for entry_id in await self.run_script(scripts.KEEP, list(page))]
            for ticket in page.values():
                ticket.touched = now
            # One that is being published may be gone because we have acknowledged it.
            self.drop(ticket for ticket in gone if not ticket.publishing)

    async def give_back_strays(self, idle_ms: int = 0) -> None:
        """Free what is pending under our name and not in our hands. Never while a take is under way."""
        after = b"-"
        while page := await self.pending("IDLE", idle_ms, after, "+", _PAGE, self.name):
            if strays := [entry_id for entry_id in page if entry_id not in self.line.tickets]:
                self.note_lost(await self.run_script(scripts.GIVE_BACK, strays))
            after = b"(" + page[-1]

    async def tidy(self, *, leaving: bool = False) -> None:
        await self.run_script(scripts.TIDY, [self.session_ms, int(leaving), int(self.settings.trim)])
