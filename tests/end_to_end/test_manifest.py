"""The manifest ties an output to one kind of vector, and tracked documents to one input.

Both rules must hold even after retention has removed every result.
"""

import asyncio
import json

import pytest

from embedstream.brokers import make_broker
from embedstream.brokers.in_flight import InFlight
from embedstream.config.parts import broker_parts
from embedstream.config.settings import Settings
from embedstream.errors import SettingsError
from embedstream.messages.manifest import Manifest, abbreviate
from embedstream.messages.records import Kind, Outcome
from tests.release.commands import run_here
from tests.release.stores import KafkaStore
from tests.release.stories import Names
from tests.support.outside import Message
from tests.support.worker import wait_until

OTHER = ("--dimensions", "4")


def send(outside, name, *keys):
    outside.send(name, [Message(key.encode(), b"words") for key in keys])


def test_the_fingerprint_outlasts_the_results(outside, names, drain, tiny_model):
    outside.create(names.input)
    drain(*OTHER)  # this worker publishes nothing, so it does not tie the output to its fingerprint
    send(outside, names.input, "a")
    drain()
    outside.trim(names.output)
    for flags in (OTHER, (*OTHER, "--group", "another")):
        assert "fingerprint" in drain(*flags, status=2).log
    checked = run_here("check", "--broker", outside.url, *names.flags, "--model", str(tiny_model), *OTHER)
    assert (checked.status, "fingerprint" in checked.out) == (2, True)
    send(outside, names.input, "b")
    drain(*OTHER, "--allow-mixed-output")
    outside.trim(names.output)
    drain(*OTHER)


def test_a_drain_with_no_waiting_input_still_records_its_settings(outside, names, drain):
    send(outside, names.input, "a")
    drain()
    drain("--prompt", "passage: ", "--allow-mixed-output")
    assert "the prompt 'passage: '" in drain(status=2).log


def test_an_output_that_is_deleted_can_be_rebuilt_by_a_new_group(outside, names, drain):
    send(outside, names.input, "a")
    drain()
    outside.delete(names.output)
    if outside.kind == "redis":  # as if the key had expired
        drain(*OTHER, status=2)
    drain(*OTHER, "--group", "rebuild")
    assert [len(json.loads(each.value)["vector"]) for each in outside.read(names.output)] == [4]


def test_a_second_input_to_a_tracked_output_is_refused(outside, names, drain):
    second = f"{names.input}-second"
    send(outside, names.input, "a")
    send(outside, second, "a")
    drain("--track-documents")
    if outside.kind == "redis":
        outside.trim(names.output)
    assert f"of the input {names.input}, not" in drain("--track-documents", "--input", second, status=2).log
    assert outside.uncommitted(second, names.group) == 1
    drain("--track-documents", "--input", second, "--allow-mixed-output")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(OTHER, "fingerprint"), (("--track-documents",), "of the input")],
    ids=["fingerprint", "input"],
)
def test_a_worker_that_waits_on_an_empty_output_is_not_joined_by_an_incompatible_worker(
    outside, names, start_worker, tiny_model, flags, expected
):
    def start(name, *flags):
        route = ("--input", f"{names.input}-{name}", "--output", names.output, "--group", names.input + name)
        return start_worker("--broker", outside.url, "--model", tiny_model, *route, *flags)

    first, second = workers = start("a", "--track-documents"), start("b", *flags)
    wait_until(lambda: all(each.events("started") or each.process.poll() for each in workers))
    for name in "ab":
        send(outside, f"{names.input}-{name}", name)
    wait_until(lambda: 2 in (first.process.poll(), second.process.poll()), 60, lambda: first.log + second.log)
    assert expected in first.log + second.log
    assert len(outside.read(names.output)) <= 1


@pytest.mark.parametrize("outside", ["kafka"], indirect=True)
def test_a_trial_that_wrote_nothing_does_not_let_its_model_in_later(
    outside, names, drain, start_worker, tiny_model
):
    outside.create(names.input)
    flags = (*OTHER, "--group", f"trial-{names.input}")
    trial = start_worker("--broker", outside.url, "--model", tiny_model, *names.flags, *flags)
    trial.until(lambda: "Assigned" in trial.log)
    assert trial.terminate() == 0
    send(outside, names.input, "a")
    drain()
    outside.trim(names.output)
    assert "fingerprint" in drain(*flags, status=2).log


@pytest.mark.parametrize("outside", ["kafka"], indirect=True)
def test_a_state_topic_that_was_deleted_between_runs_is_noticed(outside, names, drain):
    send(outside, names.input, "a")
    drain("--track-documents")
    outside.delete(f"{names.output}.state")
    send(outside, names.input, "b")
    assert "the document state is lost" in drain("--track-documents", status=1).log


def test_the_manifest_is_stored_as_the_manual_says(outside, drain, tiny_model):
    names = Names.fresh()
    send(outside, names.input, "a")
    flags = ("--input", names.input, "--output", names.output, "--overlong", "chunk")
    fingerprint = drain(*flags, "--query-prompt", "find: ").events("started")[0]["fingerprint"]
    if outside.kind == "redis":
        [entry] = outside.read(f"{names.output}.space")
        assert entry.header(b"v") == b"2"
        stored = json.loads(entry.header(b"space"))
    else:
        metadata = json.loads(KafkaStore(outside).released_commits(names)[0]["metadata"])
        assert (metadata["v"], len(metadata["input"]), len(metadata["output"])) == (1, 25, 25)
        stored = json.loads(metadata["space"])
        assert stored.pop("partitions") >= 1
    assert "hidden_act=gelu" in stored.pop("computation")
    assert json.loads(stored.pop("model_record")) == {"model": str(tiny_model), "max_tokens": 128}
    assert stored == {
        "fingerprint": fingerprint,
        "chunked": True,
        "input": names.input,
        "group": names.group,
        "dead_letter": f"{names.output}.dlq",
        "tracked": True,
        "model": abbreviate(str(tiny_model)),
        "prompt": "",
        "query_prompt": "find: ",
        "id_field": "id",
        "key_format": "auto",
    }


async def test_at_most_one_of_two_workers_with_different_manifests_publishes(outside, names):
    outside.create(names.input, partitions=4)
    settings = Settings(broker=outside.url, input=names.input, output=names.output, session_timeout=5)

    class Listener:
        committed = dropped = staticmethod(len)

    async def work(broker, manifest):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(broker.run())
            while True:
                outputs = [("id", manifest.fingerprint.encode())]
                broker.complete([Outcome(record, Kind.EMBEDDED, outputs) for record in await broker.fetch()])
                await asyncio.sleep(0.01)

    brokers = {}
    for manifest in (Manifest("aaaa", False), Manifest("bbbb", False)):
        in_flight = InFlight(2, 1 << 20)
        in_flight.listener = Listener()
        brokers[manifest] = broker = make_broker(*broker_parts(settings), in_flight)
        await broker.connect()
        assert await broker.stored_manifests(search=True) == []
        await broker.set_manifest(manifest, established=False)
    send(outside, names.input, *map(str, range(400)))
    tasks = [asyncio.create_task(work(broker, manifest)) for manifest, broker in brokers.items()]
    done, _ = await asyncio.wait(tasks, timeout=60, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for broker in brokers.values():
        await broker.close()
    with pytest.RaisesGroup(pytest.RaisesExc(SettingsError, match="Another worker")):
        done.pop().result()
    assert len({each.value for each in outside.read(names.output)}) <= 1
