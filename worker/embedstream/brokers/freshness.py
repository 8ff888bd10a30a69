"""Freshness: the age of the oldest change that has entered the input and has not yet reached the store.

A change waits in one of two places: in the input until the workers commit it, and then in the output until a
sink stores it. We ask the broker for the first waiting record in each place. The answer does not depend on
any process being alive, so a worker sees that a sink has died, and a sink sees that the workers have died.
If nothing waits, the freshness is 0, however long ago the last message came.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable

from embedstream.brokers.admin import Backlog, Waiting
from embedstream.retry import ExponentialBackoff
from embedstream.telemetry import metrics
from embedstream.telemetry.streams import ROLE
from embedstream.waiting import first_of

log = logging.getLogger(__name__)

MEASURE_SECONDS, MAX_MEASURE_SECONDS = 5.0, 60.0
# A measurement is slow if there are many partitions or groups. The pause after it is this many times as long.
_PAUSE_FACTOR = 20

FindWaiting = Callable[[], Awaitable[list[Waiting]]]


class Ages:
    """Tracks the age of the first waiting records of an input or an output. The caller supplies the time.

    A producer's clock may be ahead of ours, and we may lack the permission to read a record's timestamp. So a
    record counts as at least as old as the first reading in which we saw it waiting.
    """

    def __init__(self) -> None:
        self._start_times: dict[Waiting, float] = {}

    def update(self, waiting: Iterable[Waiting], now: float) -> None:
        self._start_times = {
            each: self._start_times.get(
                each, min(now, each.timestamp_ms / 1000) if each.timestamp_ms > 0 else now
            )
            for each in waiting
        }

    def oldest(self, now: float) -> float:
        return max(0.0, now - min(self._start_times.values(), default=math.inf))


def is_exported(metrics_port: int | None) -> bool:
    """Returns whether anyone can read the gauge. Under `up`, which sets ROLE, the server exports it."""
    return bool(metrics_port or ROLE.get())


async def export_freshness(backlog: Backlog, in_input: FindWaiting, in_output: FindWaiting) -> None:
    """Keeps the gauge up to date until cancelled. A failed measurement never stops the caller."""
    ages = {"input": Ages(), "output": Ages()}

    async def follow(place: str, find: FindWaiting) -> None:
        backoff, has_logged = ExponentialBackoff(MEASURE_SECONDS, MAX_MEASURE_SECONDS), False
        while True:
            began = time.monotonic()
            try:
                ages[place].update(await find(), time.time())
            except Exception as error:  # The records that we last saw waiting keep growing older.
                if not has_logged:
                    cause = str(error) or "The broker did not answer in time."
                    log.info("Cannot read the %s's backlog, so freshness may be outdated. %s", place, cause)
                pause, has_logged = backoff.next_delay(), True
            else:
                backoff.reset()
                pause = max(MEASURE_SECONDS, _PAUSE_FACTOR * (time.monotonic() - began))
            metrics.FRESHNESS.set(max(each.oldest(time.time()) for each in ages.values()))
            await asyncio.sleep(min(pause, MAX_MEASURE_SECONDS))

    try:
        await first_of(follow("input", in_input), follow("output", in_output))
    finally:
        await backlog.close()


async def waiting_for_sinks(backlog: Backlog) -> list[Waiting]:
    return [each for group in await backlog.sinks() for each in await backlog.in_output(group)]
