"""Combines the metrics of all processes, under the names and labels that a single worker uses.

Dashboards and alerts must work with or without `--processes`, so there is no label for the process. Each
child regularly reports a snapshot of all its metrics, and the parent serves the combination:

- Counters and histograms must never decrease, because Prometheus takes any decrease for a restart from zero.
  So we keep running totals, and add each child's increase since its previous report. A dead child's counts
  stay in the totals. We cannot simply add up the latest snapshots each time. When a child is replaced,
  floating-point rounding could then lower the last digit of the sum.
- A gauge combines the latest values from the live processes. `GAUGE_RULES` has the rule for each gauge.
- Lag belongs to the consumer group, so every child measures the same quantity. We use only the children whose
  measurement is the most reliable (see `LagQuality`).
- Every member of a Kafka group sees the same rebalance, so for Kafka the rebalance counter is the maximum
  over the children. On Redis, that counter counts takeovers from an unresponsive worker. Each takeover is a
  separate event, so those counts are summed.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import IntEnum

from prometheus_client import CollectorRegistry, Metric

# A sample's name and labels.
Series = tuple[str, tuple[tuple[str, str], ...]]
Values = dict[Series, float]

PARENT = 0
_LAG, _START = "embedstream_lag_messages", "process_start_time_seconds"
_REBALANCES = "embedstream_rebalances_total"

# Each rule gets the values of the live processes. The first value is the parent's, which is zero for the
# gauges that only a worker sets.
GAUGE_RULES: dict[str, Callable[[list[float]], float]] = {
    "embedstream_in_flight_messages": sum,
    "embedstream_in_flight_bytes": sum,
    "embedstream_ready": lambda values: values[0],  # The parent computes readiness for all processes.
    "embedstream_freshness_seconds": max,
    "embedstream_index_missing": max,
    "embedstream_safe_path": max,
    "embedstream_switch_failing": max,
    "embedstream_batch_budget_tokens": lambda values: min(filter(None, values), default=0),
    "embedstream_model_info": max,
    "embedstream_role_info": max,
    "process_resident_memory_bytes": sum,
    "process_virtual_memory_bytes": sum,
    "process_open_fds": max,  # The limit on open files applies to each process separately.
    "process_max_fds": min,
    _LAG: max,  # the maximum among the processes with the best LagQuality
}


class LagQuality(IntEnum):
    """How reliable a process's measurement of the group's lag is."""

    NONE = 0  # The process has not started, or has stopped reporting.
    STALE = 1  # For at least one of its streams, the process cannot reach the broker.
    FRESH = 2


class JointMetrics:
    """A Prometheus collector. The supervisor's loop updates it, and the metrics server's thread reads it."""

    def __init__(self, own: CollectorRegistry, kafka_streams: Collection[str]) -> None:
        """`kafka_streams` holds the value of the `stream` label for each stream whose broker is Kafka.

        A worker with only one stream does not use that label, so such a stream is listed as "".
        """
        self._own, self._kafka_streams = own, kafka_streams
        self._lock = threading.Lock()
        self._families: dict[str, Metric] = {}
        self._totals: defaultdict[str, Values] = defaultdict(dict)  # by family
        self._latest: dict[int, dict[str, Values]] = {}  # by process, and then by family
        self._lag_quality: dict[int, LagQuality] = {}
        self._lags: Values = {}
        self._rebalances: defaultdict[tuple[int, Series], float] = defaultdict(float)
        self._restarted_at = 0.0
        self._merge(PARENT, list(own.collect()))
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def update(self, number: int, families: Sequence[Metric]) -> None:
        with self._lock:
            self._merge(number, families)

    def set_lag_quality(self, number: int, quality: LagQuality) -> None:
        with self._lock:
            self._lag_quality[number] = quality
            self._update_lags()

    def forget(self, number: int) -> None:
        """Drops the gauges of a process that has exited.

        The process's counts stay in the totals. The process that replaces it starts counting from zero.
        """
        with self._lock:
            self._latest.pop(number, None)
            self._lag_quality.pop(number, None)

    def record_restart(self, unix_time: float) -> None:
        self._restarted_at = unix_time

    def outcomes(self) -> dict[str, Counter[str]]:
        """Returns the messages that all processes have committed, by stream and then by outcome."""
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        with self._lock:
            for (name, labels), value in self._totals["embedstream_messages"].items():
                if name.endswith("_total"):
                    counts[dict(labels).get("stream", "")][dict(labels)["outcome"]] = int(value)
        return counts

    def collect(self) -> Iterator[Metric]:
        joint = []
        with self._lock:
            self._merge(PARENT, list(self._own.collect()))
            for name, template in self._families.items():
                joint.append(family := Metric(name, template.documentation, template.type))
                values = self._gauge(name) if template.type == "gauge" else self._totals[name]
                for (sample, labels), value in values.items():
                    family.add_sample(sample, dict(labels), value)
        return iter(joint)

    def _merge(self, number: int, families: Sequence[Metric]) -> None:
        known = self._latest.setdefault(number, {})
        for family in families:
            self._families.setdefault(family.name, family)
            before = known.get(family.name, {})
            values = {(each.name, tuple(each.labels.items())): each.value for each in family.samples}
            known[family.name] = values
            if family.type != "gauge" and values != before:
                for series, value in values.items():
                    self._count(number, self._totals[family.name], series, value - before.get(series, 0))

    def _count(self, number: int, totals: Values, series: Series, increase: float) -> None:
        name, labels = series
        if name.endswith("_created"):  # A `_created` sample is a timestamp, not a count: keep the first.
            totals.setdefault(series, increase)
        elif name == _REBALANCES and dict(labels).get("stream", "") in self._kafka_streams:
            # One rebalance gives every member a new assignment, and must count only once.
            self._rebalances[number, series] += increase
            totals[series] = max(totals.get(series, 0), self._rebalances[number, series])
        else:
            totals[series] = totals.get(series, 0) + max(increase, 0)

    def _update_lags(self) -> None:
        """Takes the lag from the processes with the best `LagQuality`.

        If no process knows the lag, the last known value stays, as it does in a single worker.
        """
        if best := max(self._lag_quality.values()):
            best_informed = [number for number, quality in self._lag_quality.items() if quality == best]
            self._lags = self._combine(_LAG, best_informed)

    def _gauge(self, name: str) -> Values:
        if name == _LAG:
            return self._lags or self._latest[PARENT][name]
        # Alerts detect a restart by a change in the process's start time. The alerts should also notice when
        # a child is restarted, so we report the time of the latest child restart as the start time.
        if name == _START:
            own = self._latest[PARENT].get(name, {})
            return {series: max(value, self._restarted_at) for series, value in own.items()}
        return self._combine(name, list(self._latest))

    def _combine(self, name: str, numbers: list[int]) -> Values:
        found: defaultdict[Series, list[float]] = defaultdict(list)
        for number in numbers:
            for series, value in self._latest.get(number, {}).get(name, {}).items():
                found[series].append(value)
        return {series: GAUGE_RULES.get(name, max)(values) for series, values in found.items()}
