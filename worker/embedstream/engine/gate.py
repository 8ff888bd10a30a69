"""Lets lanes use the model together, or one of them have it to itself."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """A readers-writer lock. Once a lane asks to be alone, no new pass starts until it is done."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._inside = 0
        self._want_alone = 0

    @contextmanager
    def enter(self, *, alone: bool) -> Iterator[None]:
        with self._changed:
            self._want_alone += alone
            while self._inside if alone else self._want_alone:
                self._changed.wait()
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._want_alone -= alone
                self._changed.notify_all()
