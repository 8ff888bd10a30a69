import json
import signal

import pytest

from embedstream.brokers.admin import GroupStatus, Progress
from embedstream.cli.status import describe, make_report
from embedstream.config.settings import Settings
from tests.support.outside import Message
from tests.support.redis_server import RedisServer
from tests.support.terminal import HOSTILE, assert_inert, started

QUICK = ("--interval", "0.05")


def reading(committed, produced, members=("w",)):
    return GroupStatus(
        [Progress(f"t/{n}", produced - committed, committed, produced) for n in (0, 1)], members, 0
    )


def sink(name="s", lag=0, running=True, freshness_seconds=0):
    return {"name": name, "lag": lag, "running": running, "freshness_seconds": freshness_seconds}


@pytest.mark.parametrize(
    ("after", "seconds", "words"),
    [
        (reading(300, 10_100), 98, "in about 98 s"),
        (reading(100, 10_200), None, "add workers"),
        (reading(0, 10_000), None, "nothing was committed"),
        (reading(0, 10_000, members=()), None, "no worker is running"),
        (reading(10_000, 10_000), 0, "caught up"),
    ],
)
def test_the_time_to_catch_up_allows_for_what_arrives(after, seconds, words):
    report = make_report(Settings(), reading(0, 10_000), after, 2, 0, [])
    assert report["seconds_to_catch_up"] == seconds
    assert words in "\n".join(describe(report))


@pytest.mark.parametrize(
    ("sinks", "words", "freshness"),
    [
        ([sink()], "caught up", 0),
        ([sink(), sink("old", running=False)], "the sink old is stopped", 0),
        ([sink(lag=3, freshness_seconds=9), sink()], "the sink s is behind", 9),
        ([sink(lag=3, freshness_seconds=None)], "the sink s is behind", None),
        (None, "the sinks could not be read", None),
    ],
)
def test_only_running_sinks_without_lag_are_caught_up(sinks, words, freshness):
    report = make_report(Settings(), reading(5, 5), reading(5, 5), 1, 0, sinks)
    shown = "\n".join(describe(report))
    assert words in shown
    assert report["caught_up"] == ("caught up" in shown) == (words == "caught up")
    assert (report["lag"], report["seconds_to_catch_up"], report["freshness_seconds"]) == (0, 0, freshness)


def test_a_member_s_name_stays_text():
    status = reading(0, 1, members=[HOSTILE])
    assert_inert(
        "\n".join(
            describe(make_report(Settings(), status, status, 1, 0, [sink(name=HOSTILE, running=False)]))
        )
    )


def test_status_follows_a_backlog_to_its_end(cli, outside, names, broker, start_worker, tiny_model):
    outside.create(names.input, partitions=2)
    outside.send(names.input, [Message(b"%d" % n, b"text" if n else b"{") for n in range(30)])
    before = cli("status", *broker, *QUICK, "--json").json[0]
    assert (before["lag"], before["members"], before["dead_letters"]) == (30, [], 0)
    assert sum(part["lag"] for part in before["partitions"]) == 30

    worker = start_worker(*broker, "--model", tiny_model)
    worker.until(lambda: outside.uncommitted(names.input, names.group) == 0)
    after = cli("status", *broker, *QUICK, "--json").json[0]
    assert (after["lag"], len(after["members"]), after["dead_letters"]) == (0, 1, 1)
    assert "caught up" in cli("status", *broker, *QUICK).out


def test_a_watch_outlasts_the_broker_and_ends_quietly():
    with (
        RedisServer() as server,
        started("status", "--broker", server.url, "--watch", "--json", *QUICK) as watch,
    ):
        reports = map(json.loads, watch.stdout)
        assert next(reports)["lag"] == 0
        server.kill()
        assert any("error" in report for report in reports)
        server.start()
        assert any("lag" in report for report in reports)
        watch.send_signal(signal.SIGINT)
        assert (watch.wait(60), watch.stderr.read()) == (130, b"")


def test_the_wrong_input_is_not_reported_as_caught_up(cli, outside, names, broker, start_worker, tiny_model):
    outside.create(names.input)
    worker = start_worker(*broker, "--model", tiny_model)
    worker.until(lambda: cli("status", *broker, "--interval", 0.01, "--json").json[0]["members"])
    wrong = ["--broker", outside.url, "--output", names.output, "--input", f"{names.input}-typo"]
    ran = worker.until(lambda: (ran := cli("status", *wrong, "--interval", 0.01)).status and ran, timeout=20)
    assert (ran.status, f"Give --input {names.input}." in ran.err) == (2, True)
