"""`embedstream status`"""

import argparse
import contextlib
import json
import sys
import time
from collections import defaultdict, deque
from collections.abc import Coroutine
from typing import Any

from embedstream.brokers.admin import GroupStatus, Progress, Waiting
from embedstream.brokers.freshness import Ages
from embedstream.brokers.session import AdminSession
from embedstream.config.parts import broker_parts
from embedstream.config.settings import Settings
from embedstream.errors import BrokerError, SettingsError
from embedstream.terminal import columns, duration, say, say_on_stderr, write_json

# Commits come in bursts, so --watch measures rates over several readings.
RATE_WINDOW_READINGS = 10
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def execute(streams: dict[str, Settings], arguments: argparse.Namespace) -> int:
    if not 0 < arguments.interval <= 3600:
        raise SettingsError(f"--interval is {arguments.interval:g}, but must be above 0 and at most 3600.")
    with contextlib.ExitStack() as stack:
        watches = [
            _Watch(settings, stack.enter_context(AdminSession(*broker_parts(settings))))
            for settings in streams.values()
        ]
        while True:
            time.sleep(arguments.interval)
            _show([watch.report(tolerate_errors=arguments.watch) for watch in watches], arguments)
            if not arguments.watch:
                return 0


class _Watch:
    def __init__(self, settings: Settings, session: AdminSession) -> None:
        self._settings, self._session, self._backlog = settings, session, session.admin.backlog
        self._readings = deque([self._read()], maxlen=RATE_WINDOW_READINGS)
        self._ages: defaultdict[str, Ages] = defaultdict(Ages)  # by consumer group
        _refuse_wrong_input(settings, self._readings[0][0])

    def report(self, *, tolerate_errors: bool) -> dict[str, Any]:
        try:
            self._readings.append(self._read())
        except BrokerError as error:
            if not tolerate_errors:
                raise
            return {"error": str(error)}
        (before, then), (after, now) = self._readings[0], self._readings[-1]
        # We read the sinks after the workers, so a change that moves on meanwhile is seen in either place.
        settings = self._settings
        age = self._age(settings.group, self._backlog.in_input(settings.input, settings.group))
        return make_report(settings, before, after, now - then, age, self._sinks())

    def _read(self) -> tuple[GroupStatus, float]:
        return self._session.run(self._session.admin.status()), time.monotonic()

    def _sinks(self) -> list[dict[str, Any]] | None:
        run = self._session.run
        with contextlib.suppress(BrokerError):  # The user may have access to the input but not to the output.
            lags, running = run(self._session.admin.sinks()), run(self._backlog.sinks())
            return [
                {
                    "name": name,
                    "lag": lag,
                    "running": running.get(name, False),
                    "freshness_seconds": self._age(name, self._backlog.in_output(name)),
                }
                for name, lag in sorted(lags.items())
            ]
        return None

    def _age(self, group: str, finding: Coroutine[Any, Any, list[Waiting]]) -> float | None:
        """Returns the age of the oldest waiting change, or None if a timestamp is unknown."""
        try:
            waiting = self._session.run(finding)
        except BrokerError:  # The user may see the offsets without being allowed to read the records.
            return None
        self._ages[group].update(waiting, now := time.time())
        is_known = all(each.timestamp_ms > 0 for each in waiting)
        return round(self._ages[group].oldest(now), 1) if is_known else None


def _refuse_wrong_input(settings: Settings, status: GroupStatus) -> None:
    """Raises or warns if the consumer group reads other inputs, and has never read --input.

    A mistyped --input names a topic or stream with no messages. The lag is then 0, and the report would look
    healthy, so we raise an error. If the input does have waiting messages, we only warn.
    """
    if others := status.other_inputs:
        wrong = (
            f"The group {settings.group} reads {', '.join(others[:5])}, and has never read {settings.input}."
        )
        if not any(part.lag for part in status.progress):
            raise SettingsError(f"{wrong}\nGive --input {others[0]}.")
        say_on_stderr(f"{wrong} Is --input right?")


def make_report(
    settings: Settings,
    before: GroupStatus,
    after: GroupStatus,
    seconds: float,
    input_age: float | None,
    sinks: list[dict[str, Any]] | None,
) -> dict[str, Any]:
    """`sinks` is None if the sinks could not be read. The keys about lag describe the workers alone."""
    earlier = {part.name: part for part in before.progress}
    pairs = [(earlier.get(part.name, part), part) for part in after.progress]
    committed = max(0, sum(_committed_between(old, new) for old, new in pairs)) / seconds
    produced = sum(max(0, new.produced - old.produced) for old, new in pairs) / seconds
    lag = sum(part.lag for part in after.progress)
    catch_up = round(lag / (committed - produced), 1) if committed > produced else None
    ages = [input_age, *(sink["freshness_seconds"] for sink in sinks or ())]
    are_sinks_current = sinks is not None and all(sink["running"] and not sink["lag"] for sink in sinks)
    return {
        "broker": settings.broker_address,
        "input": settings.input,
        "group": settings.group,
        "lag": lag,
        "committed_per_second": round(committed, 1),
        "produced_per_second": round(produced, 1),
        "seconds_to_catch_up": catch_up if lag else 0,
        "members": list(after.members),
        "dead_letters": after.dead_letters,
        "partitions": [{"name": part.name, "lag": part.lag, "owner": part.owner} for part in after.progress],
        "sinks": sinks or [],
        "caught_up": bool(after.progress) and not lag and are_sinks_current,
        "freshness_seconds": None if sinks is None or None in ages else max(filter(None, ages), default=0),
    }


def _committed_between(old: Progress, new: Progress) -> int:
    # For an input partition, `committed` falls only if the group was rewound, so we ignore a fall. A
    # partition that holds forwarded messages reports its lag as a negative `committed`, so there a fall
    # counts. We recognize such a partition because its `produced` is always 0.
    return max(0, new.committed - old.committed) if new.produced else new.committed - old.committed


def describe(report: dict[str, Any]) -> list[str]:
    members, dead_letters = report["members"], report["dead_letters"]
    rates = report["committed_per_second"], report["produced_per_second"]
    facts = {
        "Group": f"{report['group']}, reading {report['input']} at {report['broker']}",
        "Lag": f"{report['lag']:,}",
        "Rate": "{:,.0f} committed and {:,.0f} arriving a second".format(*rates),
        "Catch-up": _catch_up(report),
        "Freshness": _freshness(report["freshness_seconds"]),
        "Dead letters": f"{dead_letters:,}" + (" (see `embedstream dlq list`)" if dead_letters else ""),
        "Members": str(len(members)),
    }
    lines = columns([*facts.items(), *(("", member) for member in members)])
    parts = [(part["name"], f"{part['lag']:,}", part["owner"] or "") for part in report["partitions"]]
    if len(parts) > 1:
        lines += ["", *columns([("PARTITION", "LAG", "OWNER"), *parts], right=[1])]
    sinks = [
        (
            sink["name"],
            f"{sink['lag']:,}",
            _freshness(sink["freshness_seconds"]),
            "running" if sink["running"] else "stopped",
        )
        for sink in report["sinks"]
    ]
    if sinks:
        lines += ["", *columns([("SINK", "LAG", "FRESHNESS", "STATE"), *sinks], right=[1, 2])]
    return lines


def _freshness(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    return duration(seconds) if seconds else "0 s"


def _catch_up(report: dict[str, Any]) -> str:
    if not report["partitions"]:
        return f"{report['input']} does not exist yet"
    if report["caught_up"]:
        return "caught up" if report["sinks"] else "caught up, and no sink was found"
    clauses = [_workers_catch_up(report)] if report["lag"] else []
    for sink in report["sinks"]:
        if not sink["running"]:
            clauses.append(f"the sink {sink['name']} is stopped")
        elif sink["lag"]:
            clauses.append(f"the sink {sink['name']} is behind")
    return "; ".join(clauses) or "the workers have no lag, but the sinks could not be read"


def _workers_catch_up(report: dict[str, Any]) -> str:
    if report["seconds_to_catch_up"] is not None:
        return f"in about {duration(report['seconds_to_catch_up'])}"
    if report["committed_per_second"]:
        return "never at this rate: add workers"
    return "nothing was committed between the readings" if report["members"] else "no worker is running"


def _show(reports: list[dict[str, Any]], arguments: argparse.Namespace) -> None:
    blocks = (report["error"].split("\n") if "error" in report else describe(report) for report in reports)
    lines = [line for block in blocks for line in ("", *block)][1:]
    if arguments.json:
        write_json([json.dumps(report).encode() for report in reports])
    elif arguments.watch and sys.stdout.isatty():
        sys.stdout.write(_CLEAR_SCREEN)
        say(*lines, "", f"{time.strftime('%H:%M:%S')}. Ctrl-C stops.")
    else:
        say(*lines, *([""] if arguments.watch else []))
