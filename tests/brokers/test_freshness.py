"""Freshness and the sinks' heartbeats, on both brokers."""

import asyncio
import contextlib
import time

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedstream.brokers import freshness, make_backlog, make_feed
from embedstream.brokers.admin import Waiting
from embedstream.brokers.feed import SINK_GROUP_PREFIX, Position
from embedstream.brokers.freshness import Ages, export_freshness
from embedstream.config.parts import ConnectionSettings
from embedstream.config.settings import Settings
from embedstream.errors import BrokerError
from embedstream.messages.dead_letters import REPLAY_TIMESTAMP
from embedstream.messages.origin import origin_timestamp
from embedstream.messages.records import Record
from embedstream.messages.versions import TIMESTAMP_HEADER
from embedstream.telemetry import metrics
from tests.faults import commands
from tests.support.outside import Message
from tests.support.redis_driver import connected, until
from tests.support.results import result
from tests.support.server import Server

SINK = f"{SINK_GROUP_PREFIX}test"


def stamped(timestamp, deleted=False):
    return orjson.dumps(
        {"id": "a", "timestamp": timestamp} | ({"deleted": True} if deleted else {"vector": [1]})
    )


@pytest.mark.parametrize(
    ("value", "header", "expected"),
    [
        (stamped(40), None, 40),
        (stamped(40, deleted=True), None, 40),
        (None, b"40", 40),
        (result("a").value, None, 100),  # as 0.1.0 wrote it
        *[(stamped(wrong), None, 100) for wrong in (-1, 0, 101, "40", True, 1.5, [])],
        *[(None, wrong, 100) for wrong in (None, b"", b"soon", b"9" * 5000)],
        (b"not a result", None, 100),
    ],
)
def test_a_result_is_as_old_as_its_input_and_at_least_as_old_as_its_publication(value, header, expected):
    assert origin_timestamp(Record("v/0/0", b"a", value, [(TIMESTAMP_HEADER, header)], 1, 100)) == expected


@given(st.integers(-1, 2**62), st.integers(0, 10**6))
def test_a_waiting_record_grows_older_whatever_its_timestamp(timestamp_ms, seconds):
    ages, now, waiting = Ages(), 2_000_000, [Waiting("t/0/0", timestamp_ms)]
    ages.update(waiting, now)
    first = ages.oldest(now)
    assert first == (max(0, now - timestamp_ms / 1000) if timestamp_ms > 0 else 0)
    ages.update(waiting, now + seconds)
    assert ages.oldest(now + seconds) == pytest.approx(first + seconds)
    ages.update([], now + seconds)
    assert ages.oldest(now + seconds) == 0


@pytest.fixture
def connection(outside):
    return Settings(broker=outside.url).part(ConnectionSettings)


@pytest.fixture
async def backlog(connection, names):
    yield (backlog := make_backlog(connection, names.output))
    await backlog.close()


async def read(feed, count):
    while count:
        count -= len((page := await feed.read(count, 1 << 20)).records)
    return page.position


async def test_the_backlog_follows_a_sinks_position_and_heartbeat(outside, names, connection, backlog):
    assert (await backlog.in_output(SINK), await backlog.sinks()) == ([], {})
    outside.create(names.output)
    outside.send(names.output, [Message(b"a", stamped(timestamp)) for timestamp in (1000, 2000)])
    assert [each.timestamp_ms for each in await backlog.in_output(SINK)] == [1000]

    async with connected(make_feed(connection, names.output, SINK)) as feed:
        feed.seek(Position())
        await feed.report_position(position := await read(feed, 1))
        while not await backlog.sinks():  # Kafka may still be electing the group's coordinator.
            await feed.report_position(position)
        assert [each.timestamp_ms for each in await backlog.in_output(SINK)] == [2000]
        await feed.report_position(position := await read(feed, 1))
        assert (await backlog.in_output(SINK), await backlog.sinks()) == ([], {SINK: True})
        with pytest.MonkeyPatch.context() as patch:  # A sink that is killed falls silent.
            patch.setattr(f"embedstream.brokers.{outside.kind}.backlog.SINK_SILENT_SECONDS", -1)
            assert await backlog.sinks() == {SINK: False}
        await feed.report_position(position, stopping=True)
    assert await backlog.sinks() == {SINK: False}


@pytest.mark.parametrize("outside", ["redis"], indirect=True)
async def test_a_pending_entry_waits_and_a_replay_keeps_its_age(outside, names, backlog):
    outside.client.xadd(names.input, {"text": "a", REPLAY_TIMESTAMP: "1000"}, "5000-0")
    outside.client.xadd(names.input, {"text": "b"}, "6000-1")
    outside.client.xgroup_create(names.input, names.group, "0")
    outside.client.xreadgroup(names.group, "crashed", {names.input: ">"})
    for entry_id, timestamp_ms in [("5000-0", 1000), ("6000-1", 6000)]:
        assert await backlog.in_input(names.input, names.group) == [
            (f"{names.input}/{entry_id}", timestamp_ms)
        ]
        outside.client.xack(names.input, names.group, entry_id)
    assert await backlog.in_input(names.input, names.group) == []


@pytest.mark.parametrize("outside", ["kafka"], indirect=True)
async def test_aborted_records_and_markers_do_not_wait(outside, names, backlog):
    outside.create(names.output)
    producer = outside.producer(transactional_id=names.output)
    producer.init_transactions()
    for timestamp, end, expected in [
        (1, producer.abort_transaction, []),
        (2, producer.commit_transaction, [2]),
    ]:
        producer.begin_transaction()
        outside.send(names.output, [Message(b"a", stamped(timestamp))], producer)
        assert await backlog.in_output(SINK) == []
        end()
        async with asyncio.timeout(60):  # Kafka writes the marker after it has answered the producer.
            while True:
                if [each.timestamp_ms for each in await backlog.in_output(SINK)] == expected:
                    break
                await asyncio.sleep(0.05)


@pytest.mark.parametrize("outside", ["redis"], indirect=True)
async def test_the_gauge_outlasts_failed_measurements(backlog, monkeypatch):
    monkeypatch.setattr(freshness, "MEASURE_SECONDS", 0.01)
    waiting = [Waiting("t/0/0", int(time.time() * 1000) - 3_600_000)]

    async def refused():
        raise BrokerError("No permission.")

    async def found():
        return waiting

    def gauge():
        return metrics.REGISTRY.get_sample_value("embedstream_freshness_seconds")

    exporting = asyncio.create_task(export_freshness(backlog, refused, found))
    await until(lambda: gauge() >= 3600)
    waiting.clear()
    await until(lambda: gauge() == 0)
    assert exporting.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await exporting


@pytest.mark.parametrize("outside", ["redis", pytest.param("kafka", marks=pytest.mark.long)], indirect=True)
def test_a_worker_and_a_sink_each_show_that_the_other_is_dead(
    outside, names, postgres_store, start_worker, tiny_model
):
    where = ["--broker", outside.url, *names.flags]
    sink_flags = ["--broker", outside.url, "--output", names.output, *postgres_store.flags]
    gauge, hour_ago = "embedstream_freshness_seconds", b"%d" % (time.time() * 1000 - 3_600_000)

    def send(name):
        outside.send(names.input, [Message(name, b"a text", [(REPLAY_TIMESTAMP, hour_ago)])])

    outside.create(names.input)
    send(b"first")
    assert start_worker(*where, "--model", tiny_model, "--drain").wait() == 0
    send(b"second")
    sink = start_worker(*sink_flags, command="sink", metrics=True)
    sink.until(lambda: sink.metric("embedstream_end_to_end_seconds_sum") >= 3600)
    sink.until(lambda: sink.metric(gauge) >= 3600 and commands.status(*where)["sinks"])
    status = commands.status(*where)
    assert (status["freshness_seconds"] >= 3600, status["sinks"][0]["running"]) == (True, True)
    assert sink.terminate() == 0

    assert start_worker(*where, "--model", tiny_model, "--drain").wait() == 0
    worker = start_worker(*where, "--model", tiny_model, metrics=True)
    worker.until(lambda: worker.metric(gauge) >= 3600)
    status = commands.status(*where)
    assert (status["lag"], status["caught_up"], status["sinks"][0]["running"]) == (0, False, False)
    assert status["freshness_seconds"] == status["sinks"][0]["freshness_seconds"] >= 3600

    sink = start_worker(*sink_flags, command="sink")
    sink.until(lambda: commands.status(*where)["caught_up"])
    assert commands.status(*where)["freshness_seconds"] == 0


@pytest.mark.parametrize("outside", ["redis"], indirect=True)
def test_up_exports_the_freshness_without_a_metrics_port(outside, names, postgres_store, tiny_model):
    outside.client.xadd(names.input, {"text": "a"}, "5000-0")
    outside.client.xgroup_create(names.output, SINK, "0", mkstream=True)  # a sink that has stopped
    where = ["--broker", outside.url, *names.flags, *postgres_store.flags]
    with Server("--model", tiny_model, *where, command="up") as up:
        up.until(lambda: up.metric("embedstream_freshness_seconds", role="worker") > 10**9)
        up.until(lambda: up.metric("embedstream_end_to_end_seconds_sum", role="sink") > 10**9)
