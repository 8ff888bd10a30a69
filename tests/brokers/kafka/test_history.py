"""What a worker remembers across a deleted output, a mirrored cluster and an upgrade."""

import json
import time

import pytest
from confluent_kafka.admin import ConfigResource

from embedstream.brokers.kafka import monitor, partition, state_log
from embedstream.brokers.kafka.client import Commit, Producer, Topics, partition_of
from embedstream.brokers.kafka.state import decode_value
from embedstream.brokers.kafka.state_info import INFO_KEY
from embedstream.messages.versions import DELETE_MARKER_SECONDS
from tests.release.commands import run_here
from tests.support.kafka_driver import applied, chunked
from tests.support.outside import Message

SKIPPING = {"skip_unchanged": True, "include_text": True}
NAMES = [f"d{n}" for n in range(8)]
COMPACT = {"cleanup.policy": "compact"}


def documents(names=NAMES):
    return [(name, {"text": "the fox"}, 1) for name in names]


async def manifests(workers, **settings):
    return await workers.admin(lambda admin: admin.stored_manifests(search=True), **settings)


async def incomplete(workers, **settings):
    return {bool(each.incomplete) for each in await manifests(workers, **settings)}


async def test_a_deleted_group_and_output_are_rebuilt_in_full(kafka, workers, delivery):
    kafka.create(2)
    workers.send(documents())
    await workers.drain(**SKIPPING)
    kafka.outside.delete(kafka.names.output)
    kafka.outside.delete_group(kafka.names.group)
    assert await manifests(workers) == []
    assert (await workers.drain(**SKIPPING)).counts == {"embedded": 8}
    assert await incomplete(workers) == {False}
    workers.send(documents())
    assert (await workers.drain(**SKIPPING)).counts == {"skipped": 8}


async def test_a_group_that_goes_on_after_its_output_was_deleted_skips_nothing_on_any_start(kafka, workers):
    kafka.create(2)
    workers.send(documents())
    await workers.drain(**SKIPPING)
    kafka.outside.delete(kafka.names.output)
    await workers.drain(**SKIPPING)
    for names in (NAMES[:2], NAMES[2:]):
        workers.send(documents(names))
        assert (await workers.drain(**SKIPPING)).counts == {"embedded": len(names)}
        assert await incomplete(workers) == {True}
    await workers.drain(**SKIPPING, group=f"{kafka.names.group}-2")
    assert await incomplete(workers) == {False}


@pytest.mark.parametrize("settings", [SKIPPING, {}], ids=["tracked", "untracked"])
async def test_an_output_that_is_recreated_under_a_running_worker(kafka, workers, settings):
    kafka.create(2)
    workers.send(documents())
    worker = await workers.start(**settings)
    await worker.until(lambda: worker.counts == {"embedded": 8})
    # The event loop is blocked meanwhile, so the messages arrive before the worker's next lookup.
    kafka.outside.delete(kafka.names.output)
    kafka.outside.create(kafka.names.output, 3, COMPACT)
    workers.send(documents())
    time.sleep(2 * monitor.FRESH_SECONDS)  # noqa: ASYNC251 (the worker trusts a lookup that is more recent)
    await worker.until(lambda: worker.tally.outcomes.total() == 16)
    assert sorted(await workers.results()) == NAMES
    await workers.stop()
    assert {(each.incomplete, each.partitions) for each in await manifests(workers)} == {
        ("output_replaced", 3)
    }
    await workers.drain(**settings, group=f"{kafka.names.group}-2")
    assert await incomplete(workers) == {False}


@pytest.mark.parametrize(
    ("settings", "kind"),
    [(SKIPPING, "output"), ({}, "output"), ({}, "dead_letter")],
    ids=["tracked", "untracked", "dead letters"],
)
async def test_a_write_to_a_partition_that_a_recreated_topic_lacks_is_planned_again(
    kafka, workers, settings, kind, monkeypatch
):
    name = kafka.names.output + ".dlq" * (kind == "dead_letter")
    config, write, recreated = COMPACT if kind == "output" else {}, Producer.write, []
    kafka.create(2)
    kafka.outside.create(name, 8, config)

    async def recreate_and_write(producer, writes):
        if not recreated and any(topic.name == name and number for topic, number in writes):
            kafka.outside.delete(name)
            kafka.outside.create(name, 1, config)
            recreated.append(True)
        await write(producer, writes)

    worker = await workers.start(**settings)
    monkeypatch.setattr(Producer, "write", recreate_and_write)
    workers.send([(each, {"text": "the fox" if kind == "output" else " "}, 1) for each in NAMES])
    await worker.until(lambda: worker.tally.outcomes.total() == 8)
    assert recreated
    assert {each.key.decode() for each in kafka.outside.read(name)} == set(NAMES)


async def test_a_mirrored_cluster_keeps_its_digests_unless_it_lacks_the_output(kafka, workers):
    async def move_to_another_cluster():
        """Makes the stored identities those of another cluster."""
        *_, info = (each for each in await workers.settled(workers.state) if each.key == INFO_KEY)
        moved = json.loads(info.value[1:]) | {"output": "00000000.0123456789abcdef"}
        kafka.outside.send(workers.state, [Message(INFO_KEY, b"\x02" + json.dumps(moved).encode())])
        await workers.set_commits({0: Commit(0, "")})

    kafka.create(1)
    workers.send(documents())
    await workers.drain(**SKIPPING)
    await move_to_another_cluster()
    assert (await workers.drain(**SKIPPING)).counts == {"skipped": 8}
    await move_to_another_cluster()
    kafka.outside.delete(kafka.names.output)
    assert (await workers.drain(**SKIPPING)).counts == {"embedded": 8}


async def test_a_tracked_output_keeps_its_manifest_without_its_group(kafka, workers):
    prompt = '"\u00e9' * 240  # JSON within JSON escapes this to five times its length
    kafka.create(2)
    workers.send(documents())
    await workers.drain(**SKIPPING, query_prompt=prompt)
    (in_commits,) = await manifests(workers)
    kafka.outside.delete_group(kafka.names.group)
    assert await manifests(workers) == [in_commits]
    assert (in_commits.query_prompt, in_commits.partitions, in_commits.tracked) == (prompt, 2, True)


async def test_an_untracked_output_that_grows_keeps_each_key_in_its_partition(kafka, workers):
    kafka.create(2)
    workers.send(documents())
    await workers.drain()
    kafka.outside.grow(kafka.names.output, 7)
    await workers.drain(group=f"{kafka.names.group}-2")
    found = await kafka.read(16)
    assert all(each.partition == partition_of(each.key, 2) for each in found)
    async with kafka.cluster() as cluster:
        input_id = (await Topics(cluster).find(kafka.names.input)).id.hex()[:16].encode()
    assert {each.header(b"embedstream.input-id") for each in found} == {input_id}


def config_of(kafka, topic, *names):
    (described,) = kafka.outside.admin.describe_configs([ConfigResource("topic", topic)]).values()
    return [described.result()[name].value for name in names]


async def test_the_topics_of_tracked_documents_keep_their_history(kafka, workers):
    await workers.admin(lambda admin: admin.send([("d", b"the fox")]), track_documents=True)
    await kafka.start(track_documents=True, input=f"{kafka.names.input}-2")
    for name in (kafka.names.input, f"{kafka.names.input}-2"):
        assert config_of(kafka, name, "retention.ms", "retention.bytes", "cleanup.policy") == [
            "-1",
            "-1",
            "delete",
        ]
    assert config_of(kafka, kafka.names.output, "delete.retention.ms") == ["31622400000"]


@pytest.mark.parametrize(("given", "kept"), [({}, "31622400000"), ({"delete.retention.ms": "5"}, "5")])
async def test_only_the_default_lifetime_of_tombstones_is_raised(kafka, caplog, given, kept):
    kafka.outside.create(kafka.names.output, config=COMPACT | given)
    driver = await kafka.start(track_documents=True)
    await driver.until(lambda: config_of(kafka, kafka.names.output, "delete.retention.ms") == [kept])
    assert ("--add-config delete.retention.ms" in caplog.text) == bool(given)


async def test_the_marker_of_a_delete_leaves_the_topic_after_thirty_days(kafka, workers, monkeypatch):
    kafka.send([Message(b"gone", b"1"), Message(b"gone", None), Message(b"kept", b"1")])
    await (driver := await kafka.start(chunked, track_documents=True)).commits(3)
    later = int(1000 * (time.time() + DELETE_MARKER_SECONDS + 60))
    monkeypatch.setattr(partition, "now_ms", lambda: later)
    kafka.send([Message(b"recent", None)])
    await driver.commits(4)
    stored = applied(each for each in await workers.settled(workers.state) if each.headers)
    assert {name: decode_value(value, 0)[1] for name, value in stored.items()} == {"kept": 1, "recent": None}


def format_1(name, chunks, index):
    """The state that a release stored for a document of the `chunked` driver."""
    return Message(name, b"\x01" + chunks.to_bytes(4) + (b"%d" % chunks).ljust(16), partition=index)


def released(kafka, workers, states, partitions):
    """Stores what a release would have, if each document had landed in the given partition."""
    kafka.outside.create(kafka.names.output, 1, COMPACT)
    kafka.outside.create(workers.state, partitions, COMPACT)
    chunks = [Message(b"%b#%d" % (name, n), b"old") for name, count, _ in states for n in range(count)]
    kafka.outside.send(kafka.names.output, chunks)
    kafka.outside.send(workers.state, [format_1(*each) for each in states])


@pytest.mark.parametrize("state_partitions", [2, 4], ids=["only the input has grown", "both have grown"])
async def test_released_state_is_found_wherever_it_lies(kafka, workers, state_partitions):
    def away(name):
        return (partition_of(name, state_partitions) + 1) % state_partitions

    at_home = [(name, 2, partition_of(name, state_partitions)) for name in (b"same", b"twice")]
    elsewhere = [(name, 4, away(name)) for name in (b"twice", b"shrinks", b"gone")]
    kafka.create(4)
    released(kafka, workers, at_home + elsewhere, state_partitions)
    versions = {b"same": b"2", b"twice": b"2", b"shrinks": b"1", b"gone": None}
    kafka.send(
        [
            Message(name, value, partition=partition_of(name, state_partitions))
            for name, value in versions.items()
        ]
    )
    await (await kafka.start(chunked, skip_unchanged=True)).commits(4)
    assert applied(await workers.settled(kafka.names.output)) == {
        "same#0": b"old", "same#1": b"old", "twice#0": b"2", "twice#1": b"2", "shrinks#0": b"1",
    }  # fmt: skip


@pytest.mark.parametrize("written", [False, True], ids=["empty", "written by the release"])
async def test_released_state_does_not_outlive_its_output(kafka, workers, written):
    kafka.create(1)
    kafka.outside.create(workers.state, 1, COMPACT)
    producer = kafka.outside.producer()
    for each in (format_1(b"first", 1, 0), format_1(b"later", 1, 0)):
        producer.produce(workers.state, each.value, each.key, timestamp=int(1000 * (time.time() - 60)))
    assert producer.flush(60) == 0
    if written:
        kafka.outside.send(kafka.names.output, [Message(b"new#0", b"old")])
        kafka.outside.send(workers.state, [format_1(b"new", 1, 0)])
    for names in ([b"first", b"new"], [b"later"]):
        kafka.send([Message(name, b"1") for name in names])
        await (driver := await kafka.start(chunked, skip_unchanged=True)).commits(len(names))
        await driver.stop()
    assert applied(await workers.settled(kafka.names.output)) == {
        "first#0": b"1", "later#0": b"1", "new#0": b"old" if written else b"1",
    }  # fmt: skip


async def test_no_document_is_processed_while_an_earlier_release_holds_a_partition(
    kafka, workers, monkeypatch, caplog
):
    """The earlier release is a worker that commits no `homes`, and whose state we write by hand."""
    monkeypatch.setattr(state_log, "_WARN_SECONDS", 0)
    kafka.create(2)
    released(kafka, workers, [(b"other", 1, 0)], 2)
    old = await kafka.start(None)
    await old.until(lambda: old.owned == [0, 1])
    new = await kafka.start(chunked, track_documents=True)
    await new.until(lambda: len(old.owned) == 1 and "Stop any worker of an earlier release" in caplog.text)
    (theirs,) = old.owned
    name = next(each for each in map(str.encode, NAMES) if partition_of(each, 2) != theirs)
    kafka.send([Message(name, None)])
    kafka.outside.send(kafka.names.output, [Message(name + b"#0", b"old")])
    kafka.outside.send(workers.state, [format_1(name, 1, theirs)])
    await old.stop()
    await new.commits(1)
    assert applied(await workers.settled(kafka.names.output)) == {"other#0": b"old"}


@pytest.mark.parametrize(("config", "retention"), [('overlong = "chunk"', "-1"), ("", "604800000")])
def test_send_creates_an_input_that_never_expires_if_documents_are_tracked(
    kafka, tmp_path, config, retention
):
    (tmp_path / "config.toml").write_text(config)
    (tmp_path / "texts.txt").write_text("the fox\n")
    flags = ["--broker", kafka.outside.url, *kafka.names.flags, "--config", str(tmp_path / "config.toml")]
    assert run_here("send", str(tmp_path / "texts.txt"), *flags).status == 0
    assert config_of(kafka, kafka.names.input, "retention.ms") == [retention]
