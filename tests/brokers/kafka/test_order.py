"""A tracked output is right by key, wherever the versions of a document land in the input."""

import os

import pytest

from embedstream.brokers.kafka.attempts import MAX_CRASHES, Attempts
from embedstream.brokers.kafka.client import Commit, partition_of
from embedstream.errors import BrokerError, SettingsError
from embedstream.messages.placeholder import PLACEHOLDER
from embedstream.messages.records import Kind, Outcome
from tests.support.kafka_driver import counted
from tests.support.kafka_worker import CHUNKED, START_MS

LONG = " ".join(["the quick fox and the dog"] * 4)
LIBRDKAFKA = {"partitioner": "consistent_random"}
WHOLE = {"track_documents": True, "include_text": True}
NAMES = [f"d{n}" for n in range(24)]
# What happens to a third of the documents each: they are deleted, they shrink, or they are sent again.
SECOND = {name: (None, "the fox", LONG)[n % 3] for n, name in enumerate(NAMES)}
AFTER_SECOND = {name: text for name, text in SECOND.items() if text}


def message(name, text, timestamp, *partition, keyed=True):
    value = {"id": name, "text": text} if text else None if keyed else {"id": name, "deleted": True}
    return name if keyed else None, value, timestamp, *partition


def first(**how):
    return [message(name, LONG, 1, **how) for name in NAMES]


def second(**how):
    return [message(name, text, 2, **how) for name, text in SECOND.items()]


def with_home(home, homes, form="{}"):
    return next(str(n) for n in range(100) if partition_of(form.format(n).encode(), homes) == home)


def forward_only(record):
    """Forwards the records of partition 1 to partition 0, and holds them there."""
    record.forward_to = 0 if record.partition else None
    return Outcome(record, Kind.SKIPPED) if record.partition else None


@pytest.mark.parametrize("settings", [CHUNKED, WHOLE | {"skip_unchanged": True}], ids=["chunks", "skipping"])
async def test_two_partitioners(kafka, workers, delivery, settings):
    kafka.create(3)
    workers.send(first())
    workers.send(second(), **LIBRDKAFKA)
    before = counted("forwarded")
    worker = await workers.drain(**settings)
    assert await workers.texts() == AFTER_SECOND
    assert worker.tally.outcomes.total() == 48
    assert counted("forwarded") - before == len(await workers.settled(workers.forward)) > 8
    assert worker.counts.get("skipped", 0) == (0 if settings is CHUNKED else 8)

    # A deleted document that is sent again must not be skipped, and a restart must repeat nothing.
    workers.send([message(name, LONG, 3) for name in NAMES], **LIBRDKAFKA)
    assert (await workers.drain(**settings)).tally.outcomes.total() == 24
    assert await workers.texts() == dict.fromkeys(NAMES, LONG)


async def test_a_java_producer_is_never_forwarded(kafka, workers):
    kafka.create(3)
    workers.send([*first(), *second()])
    await workers.drain(**CHUNKED)
    assert await workers.texts() == AFTER_SECOND
    assert workers.forward not in kafka.outside.admin.list_topics(timeout=60).topics


async def test_documents_that_arrive_under_json_keys_are_edited_and_deleted_under_plain_keys(kafka, workers):
    kafka.create(3)
    workers.send([(f'{{"id":"{name}"}}', *rest) for name, *rest in first()])
    workers.send(second())
    await workers.drain(**CHUNKED)
    assert await workers.texts() == AFTER_SECOND


async def test_messages_without_keys_whose_newer_versions_arrive_first(kafka, workers, caplog):
    kafka.create(3)
    workers.send([(*each, n % 3) for n, each in enumerate(second(keyed=False))])
    await workers.drain(**CHUNKED)
    before = counted("superseded")
    workers.send([(*each, (n + 1) % 3) for n, each in enumerate(first(keyed=False))])
    workers.send([message("d1", None, 1, 0, keyed=False), message("d2", None, 1, 0, keyed=False)])
    await workers.drain(**CHUNKED)
    assert await workers.texts() == AFTER_SECOND
    assert counted("superseded") - before == 26
    assert caplog.text.count("is skipped, because a newer version") == 1


async def test_a_clock_that_goes_back_does_not_reorder_a_partition(kafka, workers):
    kafka.create(2)
    for timestamp, versions in ((9, dict.fromkeys(NAMES, "the dog")), (5, SECOND)):
        workers.send([message(name, text, timestamp, 1) for name, text in versions.items()])
    await workers.drain(**CHUNKED)
    assert await workers.texts() == AFTER_SECOND


async def test_a_skipped_version_still_defeats_an_older_one(kafka, workers):
    kafka.create(2)
    workers.send([message("d", "the fox", 1, 0), message("d", "the fox", 3, 0)])
    assert (await workers.drain(**WHOLE, skip_unchanged=True)).counts == {"embedded": 1, "skipped": 1}
    workers.send([message("d", "the dog", 2, 1)])
    await workers.drain(**WHOLE, skip_unchanged=True)
    assert await workers.texts() == {"d": "the fox"}


async def test_the_input_and_the_output_gain_partitions_under_a_running_worker(kafka, workers, delivery):
    kafka.create(2)
    workers.send(first())
    worker = await workers.start(**CHUNKED)
    for topic in (kafka.names.input, kafka.names.output, workers.state):
        kafka.outside.grow(topic, 5)
    workers.send(second())
    await worker.until(lambda: worker.tally.outcomes.total() == 48)
    await workers.stop()
    assert await workers.texts() == AFTER_SECOND

    # Another group places the keys as the first did, and publishes everything again in the right order.
    again = await workers.drain(**CHUNKED, group=f"{kafka.names.group}-2")
    assert again.counts["embedded"] >= len(AFTER_SECOND)
    assert await workers.texts() == AFTER_SECOND
    assert {each.partition for each in await kafka.read()} == {0, 1}


@pytest.mark.parametrize("skip_unchanged", [False, True])
async def test_an_added_partition_puts_another_worker_to_use(kafka, workers, skip_unchanged):
    settings = WHOLE | {"skip_unchanged": skip_unchanged, "pass_header": ("trace",)}
    workers.outside.create(kafka.names.input, 1)
    workers.send([message("same", "the fox", 1)])
    await workers.drain(**settings)
    kafka.outside.grow(kafka.names.input, 2)
    both = [await workers.start(**settings), await workers.start(**settings)]
    await both[0].until(lambda: sorted(each.owned for each in both) == [[0], [1]])
    at_home, added = sorted(both, key=lambda each: each.owned)
    workers.send([*(message(name, f"the {name}", 2, 1) for name in NAMES), message("same", "the fox", 2, 1)])
    await at_home.until(lambda: at_home.tally.outcomes.total() == 25)
    assert (at_home.embedded, added.embedded) == (0, 24 if skip_unchanged else 25)
    results = await workers.results()
    assert [
        (results[name]["text"], results[name]["source"], results[name]["timestamp"]) for name in NAMES
    ] == [(f"the {name}", f"{kafka.names.input}/1/{n}", START_MS + 2) for n, name in enumerate(NAMES)]


def event(row, operation, timestamp, partition, body, title="the fox"):
    after = {"id": int(row), "title": title, "body": body}
    return f'{{"id":{row}}}', {"op": operation, "before": None, "after": after}, timestamp, partition


DEBEZIUM = CHUNKED | {"input_format": "debezium", "text_field": ("title", "body")}


async def test_a_partial_event_does_not_overtake_the_backlog_of_its_home(kafka, workers):
    kafka.create(1)
    await workers.drain(**DEBEZIUM)
    kafka.outside.grow(kafka.names.input, 2)
    workers.send([event(row, "c", row, 0, "the dog") for row in range(60)])
    workers.send([event(row, "u", 100, 1, PLACEHOLDER) for row in reversed(range(60))])
    worker = await workers.drain(**DEBEZIUM, max_in_flight=8)
    assert worker.counts == {"embedded": 60, "skipped": 60}
    assert await workers.texts() == {str(row): "the fox the dog" for row in range(60)}


async def test_a_partial_event_that_overtakes_its_predecessor_ends_right(kafka, workers):
    kafka.create(2)
    workers.send([event(1, "c", 1, 0, "the old"), event(1, "u", 3, 0, PLACEHOLDER)])
    workers.send([event(2, "u", 3, 0, PLACEHOLDER), event(3, "u", 3, 0, PLACEHOLDER, title="changed")])
    await workers.drain(**DEBEZIUM)
    workers.send([event(row, "u", 2, 1, "the dog") for row in (1, 2, 3)])
    await workers.drain(**DEBEZIUM)
    assert await workers.texts() == {"1": "the fox the dog", "2": "the fox the dog"}


async def test_a_keyless_event_that_changes_an_id_deletes_the_old_id_at_its_own_home(kafka, workers):
    kafka.create(3)
    old, new = with_home(0, 3), with_home(1, 3)
    before, after = ({"id": int(row), "title": "the fox", "body": LONG} for row in (old, new))
    workers.send([(None, {"op": "c", "before": None, "after": before}, 1, 2)])
    workers.send([(None, {"op": "u", "before": before, "after": after}, 2, 2)])
    await workers.drain(**DEBEZIUM)
    assert await workers.texts() == {new: f"the fox {LONG}"}


async def test_a_forwarded_dead_letter_is_the_original_and_its_replay_restores_the_document(kafka, workers):
    kafka.create(2)
    name, newer = with_home(0, 2), with_home(0, 2, "x{}")
    workers.send(
        [message(each, text, 1, 1) for text in ("the fox", "! " * 600) for each in (name, f"x{newer}")]
    )
    await workers.drain(**WHOLE, overlong="reject")
    assert await workers.texts() == {}
    letters = await kafka.dead_letters(2)
    originals = kafka.outside.read(kafka.names.input)[2:]
    assert [(each.key, each.value) for each in letters] == [(each.key, each.value) for each in originals]
    assert [letters[0].header(each) for each in (b"dlq.source", b"dlq.timestamp", b"dlq.withdrawn")] == [
        f"{kafka.names.input}/1/2".encode(),
        b"%d" % (START_MS + 1),
        b"true",
    ]

    workers.send([message(f"x{newer}", "the dog", 0, 1)])

    async def replay_all(admin):
        return await admin.replay(
            [each async for page in admin.read(kafka.names.dead_letter) for each in page]
        )

    assert await workers.admin(replay_all) == 2
    await workers.settled(kafka.names.input)
    await workers.drain(**WHOLE)
    assert await workers.texts() == {name: ("! " * 600).strip(), f"x{newer}": "the dog"}


@pytest.mark.parametrize("limit", [None, "20000"], ids=["created", "as small as the input"])
async def test_a_message_at_the_size_limit_is_forwarded(kafka, workers, limit):
    kafka.create(2, max_message_bytes=20_000)
    if limit:
        kafka.outside.create(workers.forward, 2, {"max.message.bytes": limit})
    name = with_home(0, 2)
    workers.send([(name, {"text": "the fox", "unused": os.urandom(9940).hex()}, 1, 1)])
    await workers.drain(**WHOLE)
    assert await workers.texts() == {name: "the fox"}


async def test_a_forwarding_topic_that_cannot_be_used_stops_the_worker_and_loses_nothing(kafka, workers):
    kafka.create(2)
    kafka.outside.create(workers.forward, 1)
    workers.send([message(name, "the fox", 1, 1) for name in NAMES])
    with pytest.raises(BrokerError, match="at least 2 partition"):
        await workers.drain(**WHOLE)
    await workers.stop()
    kafka.outside.grow(workers.forward, 2)
    await workers.drain(**WHOLE)
    assert await workers.texts() == dict.fromkeys(NAMES, "the fox")


async def test_lag_status_and_drain_count_forwarded_messages(kafka, workers):
    kafka.create(1)
    await workers.drain(**WHOLE)
    kafka.outside.grow(kafka.names.input, 2)
    workers.send([message(name, "the fox", 1, 1) for name in NAMES])

    driver = await kafka.start(forward_only, track_documents=True, delivery="at-least-once")
    await driver.holds(24)
    await driver.commits(24)
    await driver.broker._monitor.measure()
    assert (driver.broker.lag, await driver.broker.drained()) == (24, False)
    lags = {each.name: each.lag for each in (await workers.admin(lambda admin: admin.status())).progress}
    assert lags == {f"{kafka.names.input}/0": 0, f"{kafka.names.input}/1": 0, f"{workers.forward}/0": 24}
    waiting = await workers.admin(lambda admin: admin.backlog.in_input(kafka.names.input, kafka.names.group))
    assert [each.source for each in waiting] == [f"{kafka.names.input}/1/0"]
    await driver.stop()

    # Resetting the group's offsets, which clears their metadata, neither loses nor repeats these messages.
    for total in (24, 0):
        await workers.set_commits({0: Commit(0, ""), 1: Commit(24, "")})
        assert (await workers.drain(**WHOLE)).tally.outcomes.total() == total
    assert await workers.texts() == dict.fromkeys(NAMES, "the fox")


async def test_a_rewound_group_publishes_everything_again(kafka, workers):
    kafka.create(3)
    workers.send(first())
    workers.send(second(), **LIBRDKAFKA)
    await workers.drain(**CHUNKED)
    published = len(await workers.settled(kafka.names.output))
    await workers.set_commits(dict.fromkeys(range(3), Commit(0, "")))
    assert (await workers.drain(**CHUNKED)).tally.outcomes.total() == 48
    assert await workers.texts() == AFTER_SECOND
    assert len(await kafka.read()) >= published + len(await workers.results())


async def test_a_recreated_input_is_not_blocked_by_old_offsets_or_timestamps(kafka, workers):
    kafka.create(2)
    workers.send([message(name, LONG, 9, 0) for name in NAMES])
    await workers.drain(**CHUNKED)
    kafka.outside.delete(kafka.names.input)
    kafka.create(2)
    workers.send([(*each, n % 2) for n, each in enumerate(second())])
    await workers.drain(**CHUNKED)
    assert await workers.texts() == AFTER_SECOND


@pytest.mark.parametrize("key", ["id", "tenant"])
async def test_a_poison_message_withdraws_its_document_at_its_home(kafka, workers, key):
    kafka.create(2)
    name, tenant = with_home(0, 2), "tenant-" + with_home(0, 2, "tenant-{}")
    workers.send([message(name, LONG, 1, 0), message(tenant, "the dog", 1, 0)])
    await workers.drain(**CHUNKED)
    _, *poison = message(name, "the poison", 2, 1)
    workers.send([(name if key == "id" else tenant, *poison), message("after", "the fox", 3, 1)])
    crashes = Attempts("dead", held=True, window=1, until=2, running=True, deaths=MAX_CRASHES - 1)
    await workers.set_commits({1: Commit(0, crashes.encode())})
    await workers.drain(**CHUNKED)
    assert await workers.texts() == {"after": "the fox", tenant: "the dog"}
    (letter,) = await kafka.dead_letters(1)
    assert (letter.header(b"dlq.reason"), letter.header(b"dlq.withdrawn")) == (b"crashed_worker", b"true")


async def test_crashes_count_against_the_forwarded_message_that_caused_them(kafka, workers):
    kafka.create(2)
    name, other = with_home(0, 2), "x" + with_home(0, 2, "x{}")
    workers.send([message(name, "the poison", 5, 1)])

    driver = await kafka.start(forward_only, track_documents=True)
    await driver.holds(1)
    await driver.stop()
    workers.send([message(other, "the fox", 1, 0)])  # This is older, and would normally come first.
    crashes = Attempts("dead", True, 1, until=9, running=True, deaths=MAX_CRASHES - 1, from_forward=True)
    await workers.set_commits({0: Commit(0, crashes.encode())})
    await workers.drain(**WHOLE)
    assert await workers.texts() == {other: "the fox"}
    (letter,) = await kafka.dead_letters(1)
    assert letter.header(b"dlq.source") == f"{kafka.names.input}/1/0".encode()


async def test_a_stop_at_a_message_is_never_counted_as_a_crash(kafka, workers):
    workers.outside.create(kafka.names.input, 1)
    workers.send([(None, {"op": "t", "before": None, "after": None, "source": {"table": "t"}}, 1)])
    await workers.set_commits({0: Commit(0, Attempts("dead", held=True, window=64, until=1).encode())})
    for _ in range(MAX_CRASHES + 1):
        with pytest.raises(SettingsError, match="cannot go past"):
            await workers.drain(**DEBEZIUM)
        await workers.stop()
    assert [(each.held, each.deaths) for each in await kafka.crash_records()] == [(False, 0)]
    assert await workers.settled(kafka.names.dead_letter) == []
