"""How callers use the engine: `BlockingClient` from ordinary threads, and `AsyncClient` from an event loop.

The engine reports finished jobs by calling a function on its own threads. A client starts the engine, and
carries each group of finished jobs to an inbox, which is a queue that the caller reads. A client can be used
in two ways:

- Streaming. The caller submits its own `Job` objects whenever it likes, and `receive` returns them with their
  results, in the order in which they finish. Only one caller may use `receive`.
- Calls. `as_completed` and `embed` take plain texts. Each call has a private inbox, so any number of threads
  or tasks can share a client, and their texts share the engine's batches.

Invariants:

- Results pass from the engine's threads to the caller in groups, usually one group for each forward pass. We
  never create a future, or wake the caller, for each separate job.
- When the engine stops, every caller that is waiting gets the error that stopped it, and so does every later
  caller. Results that arrived before the error are received first.
- A call that ends early (on an error, Ctrl-C or cancellation) discards its jobs that have not yet started.
"""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic

from embedstream.engine.core import Engine
from embedstream.engine.jobs import Delivery, Embeddings, J, Job
from embedstream.errors import EmbedstreamError


class _AsyncInbox:
    """A queue that allows only one reader. It is faster to create and use than an `asyncio.Queue`.

    The speed matters because every call to `embed` creates an inbox.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.deliveries: deque[Delivery[Any]] = deque()
        self._loop = loop
        self._waiter: asyncio.Future[None] | None = None

    def put_nowait(self, delivery: Delivery[Any]) -> None:
        self.deliveries.append(delivery)
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def get(self) -> Delivery[Any]:
        if not self.deliveries:
            self._waiter = self._loop.create_future()
            await self._waiter
        return self.deliveries.popleft()


_Inbox = queue.SimpleQueue[Delivery[Any]] | _AsyncInbox


@dataclass(slots=True, eq=False, kw_only=True)
class _CallJob(Job):
    inbox: _Inbox
    index: int  # the position of this text in the list that the caller passed

    @property
    def is_query(self) -> bool:
        return True


class _Router:
    """Sends each finished job, or the error that stopped the engine, to the inbox of the waiting caller.

    The engine refers to the router, so the router must not refer to the engine or to the client. That would
    create a reference cycle, which would keep a closed model in memory until the next garbage collection.
    """

    def __init__(self, stream_inbox: _Inbox) -> None:
        self._error: BaseException | None = None  # why the engine has stopped
        self._traceback: TracebackType | None = None
        self._stream_inbox = stream_inbox
        self._inboxes = {stream_inbox}
        # Until `as_completed` or `embed` is first called, every job goes to the inbox that `receive` reads,
        # so `deliver` can pass on a whole group without examining each job.
        self._has_had_calls = False
        self._lock = threading.Lock()

    def deliver(self, delivery: Delivery[Any]) -> None:
        if isinstance(delivery, BaseException):
            self.stop(delivery)
        elif not self._has_had_calls:
            self._stream_inbox.put_nowait(delivery)
        else:
            groups: dict[_Inbox, list[tuple[Job, Embeddings]]] = {}
            for finished in delivery:
                job = finished[0]
                inbox = job.inbox if type(job) is _CallJob else self._stream_inbox
                groups.setdefault(inbox, []).append(finished)
            for inbox, group in groups.items():
                inbox.put_nowait(group)

    def stop(self, error: BaseException) -> None:
        """Wakes every waiting caller with `error`. Only the first error counts."""
        with self._lock:
            if self._error is None:
                self._error, self._traceback = error, error.__traceback__
                for inbox in self._inboxes:
                    inbox.put_nowait(error)

    def add_call(self, inbox: _Inbox) -> None:
        """Registers the inbox of a new call, or raises the error that has stopped the engine."""
        with self._lock:
            if self._error is not None:
                raise self._error.with_traceback(self._traceback)
            self._has_had_calls = True
            self._inboxes.add(inbox)

    def remove_call(self, inbox: _Inbox) -> None:
        with self._lock:
            self._inboxes.discard(inbox)

    def unpack(self, inbox: _Inbox, delivery: Delivery[J]) -> list[tuple[J, Embeddings]]:
        """Returns the finished jobs that were taken from `inbox`, or raises the engine's error."""
        if isinstance(delivery, BaseException):
            inbox.put_nowait(delivery)  # so that the next read fails too, and does not wait for ever
            # All callers raise the same exception object, and each `raise` adds frames to its traceback.
            # Restore the original traceback, so that it does not keep growing.
            raise delivery.with_traceback(self._traceback)
        return delivery


class _Client(Generic[J]):
    """The operations that never wait, which are the same in both clients."""

    def __init__(self, engine: Engine[J], stream_inbox: _Inbox) -> None:
        self.engine: Engine[Any] = engine
        self._router = _Router(stream_inbox)

    def submit(self, jobs: Sequence[J]) -> None:
        """Queues jobs, whose results `receive` will return.

        If the engine has stopped, this method does not raise the engine's error, but `receive` does.
        """
        self.engine.submit(jobs)

    def discard(self, unwanted: Callable[[J], bool]) -> None:
        """Drops submitted jobs. A job that is already being tokenized or run may still be received."""
        self.engine.discard(lambda job: type(job) is not _CallJob and unwanted(job))

    def _begin_call(self, inbox: _Inbox, texts: Sequence[str], prompt_name: str | None) -> None:
        self._router.add_call(inbox)
        self.engine.submit(
            [_CallJob(text, prompt_name, inbox=inbox, index=n) for n, text in enumerate(texts)]
        )

    def _end_call(self, inbox: _Inbox, unfinished: int) -> None:
        self._router.remove_call(inbox)
        if unfinished:
            self.engine.discard(lambda job: type(job) is _CallJob and job.inbox is inbox)


class BlockingClient(_Client[J]):
    """Starts `engine`, for callers that block their thread while they wait."""

    def __init__(self, engine: Engine[J]) -> None:
        self._inbox = queue.SimpleQueue[Delivery[J]]()
        super().__init__(engine, self._inbox)
        engine.start(self._router.deliver)

    def receive(self, timeout: float | None = None) -> list[tuple[J, Embeddings]]:
        """Returns the next group of finished jobs, or an empty list if none comes in `timeout` seconds."""
        try:
            delivery = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return []
        return self._router.unpack(self._inbox, delivery)

    def as_completed(
        self, texts: Sequence[str], prompt_name: str | None = None
    ) -> Generator[tuple[int, Embeddings], None, None]:
        """Yields the index and the result of each text as it finishes.

        A caller that may stop early should use `contextlib.closing`, which discards the remaining texts.
        """
        inbox: queue.SimpleQueue[Delivery[_CallJob]] = queue.SimpleQueue()
        remaining = len(texts)
        try:
            self._begin_call(inbox, texts, prompt_name)
            while remaining:
                finished = self._router.unpack(inbox, inbox.get())
                remaining -= len(finished)
                for job, embeddings in finished:
                    yield job.index, embeddings
        finally:
            self._end_call(inbox, remaining)

    def close(self, message: str = "The engine is closed.") -> None:
        """Stops the engine. Waiting and later callers get an EmbedstreamError with this message."""
        self._router.stop(EmbedstreamError(message))
        self.engine.close()


class AsyncClient(_Client[J]):
    """Starts `engine`, for callers on the running event loop.

    This client has no `close`. The code that loaded the engine is responsible for closing the engine.
    """

    def __init__(self, engine: Engine[J]) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._inbox = _AsyncInbox(loop)
        super().__init__(engine, self._inbox)
        router = self._router
        failed: asyncio.Future[None] = loop.create_future()
        # This future receives the error that stops the engine, even if no caller is waiting.
        self.failed = failed

        def fail(error: BaseException) -> None:
            router.stop(error)
            failed.set_exception(error)
            # Mark the exception as retrieved. Callers need not await `failed`, and asyncio would otherwise
            # log "Future exception was never retrieved".
            failed.exception()

        def deliver(delivery: Delivery[J]) -> None:
            if loop.is_closed():
                return
            if isinstance(delivery, BaseException):
                loop.call_soon_threadsafe(fail, delivery)
            else:
                loop.call_soon_threadsafe(router.deliver, delivery)

        engine.start(deliver)

    @property
    def can_receive(self) -> bool:
        """Whether `receive` would return or raise without waiting."""
        return bool(self._inbox.deliveries)

    async def receive(self) -> list[tuple[J, Embeddings]]:
        """Returns the next group of finished jobs. Cancelling the wait loses no result."""
        return self._router.unpack(self._inbox, await self._inbox.get())

    async def embed(self, texts: Sequence[str], prompt_name: str | None = None) -> list[Embeddings]:
        """Returns the result of each text, in the order of `texts`."""
        inbox, remaining = _AsyncInbox(self._loop), len(texts)
        results: list[Embeddings] = [[]] * remaining  # placeholders, all of which are replaced
        try:
            self._begin_call(inbox, texts, prompt_name)
            while remaining:
                for job, embeddings in self._router.unpack(inbox, await inbox.get()):
                    results[job.index] = embeddings
                    remaining -= 1
        finally:
            self._end_call(inbox, remaining)
        return results
