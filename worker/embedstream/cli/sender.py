"""Sends rows to the input in batches, for `embedstream send`."""

from collections.abc import Callable

from embedstream.brokers.session import AdminSession
from embedstream.files.rows import Row

BATCH_ROWS = 2000
BATCH_BYTES = 2 << 20


class Sender:
    def __init__(
        self, session: AdminSession, on_refused: Callable[[Row, str], None], on_sent: Callable[[int], object]
    ) -> None:
        """`on_refused` gets each row that is too large, with the cause. `on_sent` gets the count so far."""
        self.sent = self.last_line = 0
        self._session, self._on_refused, self._on_sent = session, on_refused, on_sent
        self._rows: list[Row] = []
        self._bytes = 0

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._bytes += len(row.data)
        if len(self._rows) >= BATCH_ROWS or self._bytes >= BATCH_BYTES:
            self.flush()

    def flush(self) -> bool:
        """Sends the buffered rows, and returns whether there were any."""
        rows, self._rows, self._bytes = self._rows, [], 0
        if rows:
            refused = self._session.run(self._session.admin.send([(row.id, row.data) for row in rows]))
            for index, cause in refused:
                self._on_refused(rows[index], cause)
            self.sent += len(rows) - len(refused)
            self.last_line = rows[-1].line
            self._on_sent(self.sent)
        return bool(rows)
