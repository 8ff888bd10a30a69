"""Deployments in which a document's versions take different paths. The newest version must win in each."""

import contextlib
import dataclasses
import signal
import time

import pytest

from tests.faults import commands
from tests.faults.brokers import PARTITIONS, TimedMessage
from tests.faults.worker_pool import WatchedWorker
from tests.support.worker import wait_until

on_kafka = pytest.mark.parametrize("faulty_broker", ["kafka"], indirect=True)
on_redis = pytest.mark.parametrize("faulty_broker", ["redis"], indirect=True)
pytestmark = pytest.mark.long


def later(deployment, numbers, **options):
    """Returns a second version of each document: in turn a delete, an update and a shorter update."""
    time.sleep(0.002)  # Versions in different partitions need different timestamps.
    return [
        deployment.upsert(number, number % 3, **options)
        if number % 3
        else deployment.delete(number, **options)
        for number in numbers
    ]


@contextlib.contextmanager
def slow_workers(deployment, count, *flags):
    """Runs workers until they have committed what the block sends. They need 20 ms for each text."""
    flags = [*deployment.worker_flags, *flags]
    workers = [WatchedWorker(flags, {"FAULT_TEXT_SECONDS": "0.02"}) for _ in range(count)]
    try:
        for worker in workers:
            worker.started()
        yield workers
        workers[0].until(lambda: not commands.status(*deployment.where)["lag"])
        assert [worker.terminate() for worker in workers] == [0] * count, workers[0].log
    finally:
        for worker in workers:
            worker.kill()


@on_redis
@pytest.mark.parametrize("processes", [1, 2])
def test_a_delete_follows_its_insert_by_5_ms_on_two_redis_workers(deployment, processes):
    with slow_workers(deployment, 2 // processes, "--processes", processes):
        client, names = deployment.outside.client, deployment.names
        wait_until(lambda: client.exists(names.input))  # A worker creates the stream just after it starts.
        wait_until(lambda: len(client.xinfo_consumers(names.input, names.group)) >= 2)
        deployment.send([deployment.upsert(1000)])
        for number in range(150):  # 100 deletes and 50 updates
            deployment.send([deployment.upsert(number)])
            time.sleep(0.005)
            deployment.send([deployment.delete(number) if number % 3 else deployment.upsert(number, 1)])
            time.sleep(0.02)
    deployment.assert_right()


@on_kafka
def test_documents_are_loaded_by_send_and_changed_through_confluent_kafka(deployment):
    deployment.outside.create(deployment.names.input, PARTITIONS)
    lines = "".join(deployment.upsert(number, 3).value.decode() + "\n" for number in range(120))
    commands.run("send", "-", *deployment.where, stdin=lines)
    confluent = deployment.outside.producer(partitioner="consistent_random")  # its default
    deployment.outside.send(deployment.names.input, later(deployment, range(120)), confluent)  # 40 deletes
    deployment.work()
    deployment.assert_right()


@on_kafka
def test_messages_have_an_id_and_no_key(deployment):
    deployment.outside.create(deployment.names.input, PARTITIONS)
    deployment.send([deployment.upsert(number, 3, keyed=False) for number in range(120)])
    deployment.send(later(deployment, range(120), keyed=False))  # 40 deletes
    deployment.work()
    deployment.assert_right()


@on_kafka
def test_an_unchanged_document_returns_after_another_partition_has_deleted_it(deployment):
    deployment.outside.create(deployment.names.input, PARTITIONS)
    inserts = [dataclasses.replace(deployment.upsert(number), partition=0) for number in range(40)]
    documents = dict(deployment.documents)
    deletes = [dataclasses.replace(deployment.delete(number), partition=1) for number in range(40)]
    for messages in (inserts, deletes, inserts):
        deployment.send(messages)
        deployment.work()
    deployment.documents = documents
    deployment.assert_right()


@on_kafka
def test_the_input_gains_partitions_under_a_backlog(deployment):
    deployment.outside.create(deployment.names.input, 2)
    with slow_workers(deployment, 1) as [worker]:
        worker.process.send_signal(signal.SIGSTOP)
        deployment.send([deployment.upsert(number) for number in range(600)])
        deployment.broker.add_partitions(deployment.names.input, 2)
        changes = later(deployment, range(600))  # 200 deletes
        deployment.outside.send(deployment.names.input, changes, deployment.outside.producer())
        worker.process.send_signal(signal.SIGCONT)
    deployment.assert_right()


@on_kafka
def test_the_output_gains_a_partition_and_the_store_is_filled_again(deployment):
    deployment.outside.create(deployment.names.input, 2)
    deployment.send([deployment.upsert(number) for number in range(600)])
    deployment.work()
    deployment.broker.add_partitions(deployment.names.output, 1)
    deployment.send(later(deployment, range(600)))  # 200 deletes
    deployment.work()
    deployment.assert_right()


@on_kafka
def test_a_clock_that_goes_back_does_not_reorder_a_partition(deployment):
    deployment.outside.create(deployment.names.input, PARTITIONS)
    now = int(time.time() * 1000)
    inserts = [deployment.upsert(number, 3) for number in range(60)]
    for messages, timestamp in ((inserts, now), (later(deployment, range(60)), now - 60_000)):
        # Partition 0 is the home of only some of the documents, so a tracked worker forwards the others.
        deployment.send([TimedMessage(each.key, each.value, (), 0, timestamp) for each in messages])
    deployment.work()
    deployment.assert_right()
