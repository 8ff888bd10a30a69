"""Counts a stream's committed messages, for the metrics and for the progress lines in the log."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from embedstream.messages.records import Kind, Outcome
from embedstream.retry import WarningLimiter
from embedstream.telemetry import metrics

log = logging.getLogger(__name__)

# The most dead letters to log between two progress reports, so that a topic full of bad messages cannot flood
# the log.
MAX_DEAD_LETTERS_LOGGED = 10
SKIPPED_DELETE_SECONDS = 10  # the least time between two warnings about a skipped delete


class Tally:
    def __init__(self, *, orders_by_clock: bool = True, truncation_advice: str = "") -> None:
        self._truncation_advice = truncation_advice  # a warning to log at the first truncation
        # Whether versions are ordered by their timestamps, as on Kafka. If they are not, a skipped delete is
        # certainly the older version, and needs no warning.
        self._orders_by_clock = orders_by_clock
        self.outcomes: Counter[Kind] = Counter()
        # messages that were forwarded to their home partition, and get their outcome there
        self.forwarded = 0
        self._started = self._reported_at = time.monotonic()
        self._reported_total = 0
        self._skipped_deletes = WarningLimiter(SKIPPED_DELETE_SECONDS)
        self._dead_letters_logged = 0

    def count(self, outcomes: Sequence[Outcome]) -> None:
        now_ms = time.time() * 1000
        sent_ms = []
        tokens = truncations = forwarded = 0
        embedded = Kind.EMBEDDED
        for outcome in outcomes:
            if outcome.kind is embedded:
                tokens += outcome.tokens
                truncations += outcome.truncated
                sent_ms.append(outcome.record.timestamp_ms)
            elif outcome.error:
                metrics.DEAD_LETTERS.labels(outcome.error.reason).inc()
                metrics.WITHDRAWN.inc(outcome.withdrawn)
                self._dead_letters_logged += 1
                if self._dead_letters_logged <= MAX_DEAD_LETTERS_LOGGED:
                    log.warning("Dead letter from %s: %s", outcome.record.source, outcome.error)
            elif outcome.forwarded:
                forwarded += 1
            elif outcome.superseded:
                self._count_superseded(outcome)
        for sent, number in Counter(sent_ms).items():
            if sent > 0:
                metrics.LATENCY_SECONDS.labels().observe(max(0, now_ms - sent) / 1000, number)
        metrics.TOKENS.inc(tokens)
        metrics.TRUNCATIONS.inc(truncations)
        if truncations and self._truncation_advice:
            log.warning("%s", self._truncation_advice)
            self._truncation_advice = ""
        kinds = Counter([outcome.kind for outcome in outcomes])
        # Do not count a forwarded message as skipped. It gets its real outcome in its home partition.
        if forwarded:
            kinds[Kind.SKIPPED] -= forwarded
            self.forwarded += forwarded
            metrics.FORWARDED.inc(forwarded)
        self.outcomes += kinds
        for kind, number in kinds.items():
            metrics.MESSAGES.labels(kind).inc(number)

    def _count_superseded(self, outcome: Outcome) -> None:
        metrics.SUPERSEDED.inc()
        if (
            self._orders_by_clock
            and outcome.superseded is Kind.DELETED
            and self._skipped_deletes.should_warn()
        ):
            log.warning(
                "The delete of %.200r at %s is skipped, because a newer version of the document arrived "
                "first. That is normal in a backlog. If the document should be gone, a producer's clock is "
                "wrong: correct it, and send the delete to the partition of the document's last update",
                *(outcome.id, outcome.record.source),
            )

    def start(self) -> None:
        self._started = self._reported_at = time.monotonic()

    def report_progress(self, lag: int | None) -> None:
        """Logs the totals, the rate and the lag, unless the stream is idle."""
        now, total = time.monotonic(), self.outcomes.total()
        if total > self._reported_total or lag:
            rate = (total - self._reported_total) / (now - self._reported_at)
            fields = {"event": "progress", **self._counts, "per_second": round(rate, 1), "lag": lag}
            lag_text = "unknown" if lag is None else f"{lag:,}"
            log.info(f"{self._summary()}; {rate:,.0f} a second; lag {lag_text}", extra={"fields": fields})
        self._reported_at, self._reported_total, self._dead_letters_logged = now, total, 0

    def report_end(self, uncommitted: int) -> None:
        seconds = time.monotonic() - self._started
        fields = dict(event="stopped", **self._counts, seconds=round(seconds, 3), uncommitted=uncommitted)
        left = f"; {uncommitted:,} left for the next worker" if uncommitted else ""
        log.info("Stopped after %.1f s: %s%s", seconds, self._summary(), left, extra={"fields": fields})

    @property
    def _counts(self) -> dict[str, int]:
        return {kind.value: self.outcomes[kind] for kind in Kind}

    def _summary(self) -> str:
        names = {Kind.DEAD_LETTER: "dead-lettered"}
        shown = [kind for kind in Kind if self.outcomes[kind] or kind is Kind.EMBEDDED]
        counts = [f"{self.outcomes[kind]:,} {names.get(kind, kind)}" for kind in shown]
        return ", ".join([*counts, f"{self.forwarded:,} forwarded"] if self.forwarded else counts)
