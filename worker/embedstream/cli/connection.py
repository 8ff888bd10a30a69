"""A broker's admin client, for commands that otherwise run top to bottom."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any, Self, TypeVar

from embedstream.brokers import make_admin
from embedstream.cli.interrupts import run_interruptibly
from embedstream.errors import EmbedstreamError
from embedstream.messages.records import Record
from embedstream.settings import Settings

_CLOSE_SECONDS = 2

T = TypeVar("T")


class Connection:
    """`run` awaits one of `admin`'s methods. Ctrl-C cancels it, and then raises as usual."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._runner = asyncio.Runner()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return run_interruptibly(self._runner.get_loop(), work)

    def __enter__(self) -> Self:
        try:
            self.run(self._connect())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._runner:
            if hasattr(self, "admin"):
                self.run(self._close())

    def read(self, name: str, *, last: int | None = None, follow: bool = False) -> Iterator[list[Record]]:
        batches = self.admin.read(name, last=last, follow=follow)

        async def next_batch() -> list[Record] | None:
            return await anext(batches, None)

        # One that is left half read is closed with the event loop.
        while (batch := self.run(next_batch())) is not None:
            yield batch

    async def _connect(self) -> None:
        self.admin = make_admin(self._settings)
        await self.admin.connect()

    async def _close(self) -> None:
        with contextlib.suppress(EmbedstreamError, TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await asyncio.get_running_loop().shutdown_asyncgens()
                await self.admin.close()


def result_of(record: Record) -> tuple[bytes | None, bytes | None]:
    """An output record's id and bytes, on either broker."""
    return (record.header(b"id"), record.header(b"data")) if record.is_entry else (record.key, record.value)
