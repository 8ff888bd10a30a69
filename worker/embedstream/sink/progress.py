"""Counts what a sink has written, for the metrics and for the log."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Sequence

from embedstream.messages.records import Record
from embedstream.sink.order import Changes, RowChange
from embedstream.telemetry import metrics
from embedstream.telemetry.tracing import tracer

log = logging.getLogger(__name__)

WARNINGS_PER_REPORT = 10  # An output full of skipped, refused or altered rows must not flood the log.


class SinkProgress:
    def __init__(self, broker_kind: str = "", output: str = "", group: str = "") -> None:
        """The arguments describe the sink in its spans."""
        self._tracer, self._source = tracer(), (broker_kind, output, group)
        self._counts = Counter(stored=0, deleted=0, skipped=0, altered=0, superseded=0, refused=0)
        self._started = self._reported_at = time.monotonic()
        self._results = self._reported_results = self._warnings = 0
        metrics.MESSAGES.labels("stored")

    def storing(self, records: Sequence[Record]) -> contextlib.AbstractContextManager[None]:
        """Traces the write of these records, if tracing is on."""
        return self._tracer.storing(*self._source, records) if self._tracer else contextlib.nullcontext()

    def count(self, records: Sequence[Record], changes: Changes, superseded: Sequence[RowChange]) -> None:
        lost = {id(change) for change in superseded}
        applied = [change for change in changes.rows if id(change) not in lost] if lost else changes.rows
        rows = [change.row for change in applied if change.row]
        refused = [row for row in rows if row.refused]
        altered = [row for row in rows if row.altered and not row.refused]
        outcomes = {
            "stored": len(rows) - len(refused),
            "deleted": len(applied) - len(rows),
            "skipped": len(changes.unreadable),
        }
        for outcome, number in outcomes.items():
            metrics.MESSAGES.labels(outcome).inc(number)
        metrics.ALTERED_ROWS.inc(len(altered))
        metrics.REFUSED_ROWS.inc(len(refused))
        metrics.SUPERSEDED.inc(len(superseded))
        self._counts.update(outcomes, altered=len(altered), superseded=len(superseded), refused=len(refused))
        self._results += len(records)
        now_ms = time.time() * 1000
        for histogram, timestamps in (
            (metrics.LATENCY_SECONDS, [record.timestamp_ms for record in records]),
            (metrics.END_TO_END_SECONDS, changes.input_timestamps if changes.rows else []),
        ):
            for timestamp_ms, number in Counter(timestamps).items():
                histogram.labels().observe(max(0, now_ms - timestamp_ms) / 1000, number)
        warnings = [
            f"The row {row.id[:200]!r} (the result at {row.source}) was left out of the store: {row.refused}."
            for row in refused
        ]
        warnings += [
            f"The delete of {change.id[:200]!r} at {change.version.source} was skipped, because a newer "
            "version of that document had arrived first."
            for change in superseded
            if not change.row
        ]
        warnings += [
            f"{source} is not a result of embedstream, and was skipped." for source in changes.unreadable
        ]
        warnings += [
            f"The result at {row.source} was altered to fit the store: {row.altered}." for row in altered
        ]
        for warning in warnings[: max(0, WARNINGS_PER_REPORT - self._warnings)]:
            log.warning("%s", warning)
        self._warnings += len(warnings)

    def report(self, lag: int | None) -> None:
        """Logs a line of progress, unless the sink has been idle and has no lag."""
        now = time.monotonic()
        if self._results > self._reported_results or lag:
            rate = (self._results - self._reported_results) / (now - self._reported_at)
            fields = {"event": "progress", **self._counts, "per_second": round(rate, 1), "lag": lag}
            lag_text = "unknown" if lag is None else f"{lag:,}"
            log.info(
                f"{self._describe_counts()}; {rate:,.0f} a second; lag {lag_text}", extra={"fields": fields}
            )
        self._reported_at, self._reported_results, self._warnings = now, self._results, 0

    def report_end(self) -> None:
        seconds = time.monotonic() - self._started
        fields = {"event": "stopped", **self._counts, "seconds": round(seconds, 3)}
        log.info("Stopped after %.1f s: %s", seconds, self._describe_counts(), extra={"fields": fields})

    def _describe_counts(self) -> str:
        return ", ".join(
            f"{number:,} {name}" for name, number in self._counts.items() if number or name == "stored"
        )
