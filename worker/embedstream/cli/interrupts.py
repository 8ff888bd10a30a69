"""Ctrl-C for a command that enters its event loop again and again.

asyncio.Runner sets up its handler only after it has made the task. Ctrl-C about then leaves the task
running, or comes out as CancelledError.
"""

import asyncio
import signal
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_interruptibly(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C cancels the work, and raises KeyboardInterrupt once it has ended. A second raises at once."""
    interrupted = handling = False
    task: asyncio.Task[T] | None = None

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if interrupted:
            raise KeyboardInterrupt
        interrupted = True
        loop.call_soon_threadsafe(lambda: task and task.cancel())

    try:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if handling := in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)
        task = loop.create_task(work)
        return loop.run_until_complete(task)
    finally:
        if handling:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if task is None:
            work.close()
        if interrupted:
            raise KeyboardInterrupt from None
