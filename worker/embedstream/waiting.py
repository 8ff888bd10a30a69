"""Helpers for waiting on the asyncio event loop."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from embedstream.errors import first_cause

T = TypeVar("T")


@contextlib.asynccontextmanager
async def at_most(seconds: float | None) -> AsyncIterator[None]:
    """Leaves the block after `seconds`, like `asyncio.timeout`, but without raising TimeoutError."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            yield


class Signal(asyncio.Event):
    """Like a condition variable: `notify` wakes only the tasks that are already waiting.

    To avoid missing a notification, check the state and then wait, with no await in between.
    """

    def notify(self) -> None:
        self.set()
        self.clear()

    async def until(self, condition: Callable[[], T], seconds: float | None = None) -> T:
        """Waits until `condition()` is true or `seconds` have passed. Returns the condition's last value."""
        if not (value := condition()):
            async with at_most(seconds):
                while not value:
                    await self.wait()
                    value = condition()
        return value


async def first_of(*waits: asyncio.Task[Any] | Coroutine[Any, Any, Any]) -> None:
    """Waits until any one argument finishes, and raises its exception if it failed.

    The unfinished coroutines are then cancelled. Arguments that were passed as tasks keep running.
    """
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task, wait in zip(tasks, waits, strict=True):
            if task is not wait:
                task.cancel()
    for error in (task.exception() for task in done):
        if error:
            raise first_cause(error)


async def all_of(waits: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Runs each coroutine in its own task. The first failure cancels the other tasks, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for wait in waits:
                group.create_task(wait)
    except BaseExceptionGroup as failures:
        cause = first_cause(failures)
        raise cause from cause.__cause__


async def in_thread(call: Callable[[], T]) -> T:
    """Runs `call` in a daemon thread, so that a long download or a hung store cannot delay the exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    # With our context, the thread's log lines name the caller's stream and role.
    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return await asyncio.wrap_future(result)


def run_service(service: Coroutine[Any, Any, T]) -> T:
    """Runs the coroutine on a new event loop.

    Unlike `asyncio.run`, we never shut the loop down. A shutdown waits for unfinished work, so work that
    hangs would keep the process from exiting.
    """
    try:
        from uvloop import new_event_loop
    except ImportError:  # on Windows
        from asyncio import new_event_loop  # type: ignore[assignment]
    return new_event_loop().run_until_complete(service)
