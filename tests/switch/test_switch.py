"""`embedstream switch` between two pipelines that real workers fill from one input."""

import asyncio
import itertools
import json
import random
import threading
from dataclasses import replace

import numpy as np
import pytest

from embedstream.messages.manifest import Manifest
from embedstream.stores.base import IndexState
from embedstream.stores.rows import Writes
from embedstream.switch.pipeline import Pipeline
from tests.support.outside import Message
from tests.support.worker import free_port, wait_until
from tests.verify.deployment import Deployment

LONG = "the quick brown fox. " * 6
CHUNKS = ("--overlong", "chunk", "--chunk-tokens", 12)
SHORT_ONLY = ("--max-tokens", 12, "--overlong", "reject")
on_redis = pytest.mark.parametrize("outside", ["redis"], indirect=True)
on_both = pytest.mark.parametrize(
    "outside", ["redis", pytest.param("kafka", marks=pytest.mark.long)], indirect=True
)


class Side(Deployment):
    """A worker, an output and a collection. Only the manifest tells `switch` the group and dead letters."""

    def __init__(self, site, suffix, flags):
        names = replace(site.names, output=f"{site.names.output}-{suffix}")
        super().__init__(
            site.outside, names, replace(site.store, collection=f"{site.alias}_{suffix}"), site.cli
        )
        self.site, self.name = site, self.store.collection
        own_names = ["--group", f"{names.output}-group", "--dead-letter", f"{names.output}-failed"]
        self.worker_flags = [
            "--broker",
            site.outside.url,
            "--model",
            site.model,
            *names.flags,
            *own_names,
            *flags,
        ]

    def work(self):
        worker = self.site.start_worker(*self.worker_flags, "--drain")
        assert worker.wait() == 0, worker.log

    def why_still_behind(self):
        self.work()
        self.drain()
        return self

    def keep_running(self):
        self.site.start_worker(*self.worker_flags).started()
        self.site.start_worker(*self.flags, command="sink").started()

    def switch(self, *flags, alias=None, wait=0):
        where = ["--broker", self.outside.url, *self.store.flags]
        return self.cli("switch", alias or self.site.alias, *where, "--wait", wait, *flags)


class Site:
    def __init__(self, outside, names, store, cli, start_worker, model):
        self.outside, self.names, self.store, self.cli = outside, names, store, cli
        self.start_worker, self.model, self.alias = start_worker, model, store.collection

    def send(self, partition=None, **texts):
        values = {
            name: text and json.dumps({"id": name, "text": text}).encode() for name, text in texts.items()
        }
        self.outside.send(
            self.names.input, [Message(name.encode(), value, (), partition) for name, value in values.items()]
        )

    def first(self, *flags):
        old = Side(self, "old", flags).why_still_behind()
        assert (old.switch().status, self.target) == (0, old.name)
        return old

    def second(self, *flags):
        return Side(self, "new", ("--dimensions", 8, *flags))

    @property
    def target(self):
        with self.store.ours() as ours:
            return ours.alias_target()


@pytest.fixture
def store(vector_set_store):
    return vector_set_store


@pytest.fixture
def site(outside, names, store, cli, start_worker, tiny_model):
    return Site(outside, names, store, cli, start_worker, tiny_model)


def listed(ran):
    """Returns the ids under each heading, by the heading's words after the collection's name."""
    assert ran.status == 1, ran.out + ran.err
    groups = [[*lines] for _, lines in itertools.groupby(ran.out.splitlines(), lambda line: line[0] == " ")]
    return {
        " ".join(before[-1].split()[1:3]): [each.strip() for each in ids]
        for before, ids in zip(groups[::2], groups[1::2], strict=False)
    }


@on_both
@pytest.mark.parametrize(
    "kind",
    [
        "postgres",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("vector_set", "qdrant", "qdrant_cluster")),
    ],
)
def test_a_switch_and_its_rollback_wait_for_the_worker_and_the_sink(request, site, kind):
    site.store = request.getfixturevalue(f"{kind}_store")
    site.send(a=LONG, b=LONG, c="Short.")
    old, new = site.first(*CHUNKS), site.second().why_still_behind()
    site.send(d=LONG, b=None)
    old.why_still_behind()
    assert listed(refused := new.switch()) == {"lacks 1": ["d"], "still has": ["b"]}
    assert "has yet to process 2 messages" in refused.out
    new.work()
    assert listed(refused := new.switch()) == {"lacks 1": ["d"], "still has": ["b"]}
    assert ("Start its sink" in refused.out, site.target) == (True, old.name)
    new.drain()
    assert (new.switch().status, site.target) == (0, new.name)
    assert "already points" in new.switch().out

    site.send(a="An edit, which changes no document's existence.")
    new.why_still_behind()
    old.work()
    assert (listed(old.switch()), site.target) == ({}, new.name)
    site.send(c=None, e="The pipeline that we leave has stopped, and sees neither change.")
    assert (old.why_still_behind().switch().status, site.target) == (0, old.name)


@on_both
@pytest.mark.parametrize(
    "tracking", [pytest.param((), marks=pytest.mark.long), ("--track-documents",)], ids=["stale", "withdrawn"]
)
def test_documents_that_only_the_new_model_fails_on_are_listed(site, tracking):
    site.send(edited="Short.", fixed=LONG, never=LONG, broken="Short.")
    new = site.second(*SHORT_ONLY, *tracking).why_still_behind()
    site.send(edited=LONG, fixed="Short.", broken={"not": "a text"})
    old = site.first()
    assert listed(refused := new.why_still_behind().switch()) == {"lacks the": ["edited", "never"]}
    assert f"--dead-letter {new.names.output}-failed" in refused.out
    accepted = new.switch("--allow-incomplete")
    assert (accepted.status, "  never" in accepted.out, site.target) == (0, True, new.name)
    assert new.verify().report["unresolved_dead_letters"] == 3
    # A document that the present model has withdrawn is not a delete that the other collection has missed.
    assert (old.switch().status, site.target) == (0, old.name)


@on_redis
def test_a_backfill_from_an_input_that_has_lost_documents_is_refused_until_they_are_sent_again(site):
    lost = {f"lost{number:02}": "A text." for number in range(23)}
    site.send(**lost)
    old, new = site.first(), site.second()
    site.outside.trim(site.names.input)
    site.send(kept="A text.")
    new.work()
    assert site.start_worker(*new.flags, "--drain", "--allow-incomplete", command="sink").wait() == 0
    old.why_still_behind()
    assert listed(refused := new.switch()) == {"lacks 23": [*[*lost][:20], "and 3 more"]}
    assert "had lost messages" in refused.out
    site.send(**lost)
    assert new.why_still_behind().switch().status == 0


@on_both
def test_a_rollback_is_refused_if_edits_left_the_input_while_its_worker_was_stopped(site):
    site.send(a="A text.")
    old, new = site.first(), site.second().why_still_behind()
    site.send(a="An edit.")
    assert new.why_still_behind().switch().status == 0
    site.outside.trim(site.names.input)
    assert "has no running worker" in old.switch().out
    site.send(b="A text.")
    assert "may hold outdated documents" in old.why_still_behind().switch().out
    assert site.target == new.name


@on_redis
def test_changes_that_arrive_between_the_steps_are_not_differences(site, monkeypatch):
    """Each collection is ahead of the other whenever `switch` looks at it."""
    site.send(kept="A text.", flapping="A text.")
    old, new = site.first(), site.second().why_still_behind()
    states, listing, looked_at = Pipeline.states, Pipeline.list_documents, []

    def publish(text):
        for side in (old, new):
            fingerprint, dimensions = (saved := side.checkpoint()).fingerprint, saved.dimensions
            side.fill({"flapping": text}, fingerprint=fingerprint, vector=np.ones(dimensions, np.float32))

    async def list_documents(self):
        async with turn:
            await asyncio.to_thread(publish, "A text." if self.name == old.name else None)
            await listing(self)

    async def look(self, ids):
        looked_at.append(self.name)
        await asyncio.to_thread(publish, "A text." if self.name == old.name else None)
        return await states(self, ids)

    turn = asyncio.Lock()
    monkeypatch.setattr(Pipeline, "list_documents", list_documents)
    monkeypatch.setattr(Pipeline, "states", look)
    ran = new.switch()
    assert (ran.status, looked_at.count(old.name)) == (0, 3), ran.out + ran.err


@pytest.mark.long
def test_switches_succeed_under_live_edits_and_deletes(site, postgres_store):
    site.store, chance, stop = postgres_store, random.Random(1), threading.Event()
    site.outside.create(site.names.input, partitions=3)
    site.send(**{f"d{number}": LONG for number in range(40)})
    old, new = site.first(*CHUNKS), site.second("--track-documents").why_still_behind()

    def edit():
        while not stop.wait(0.01):
            # On Kafka, the workers must forward a message that is not in its document's home partition.
            site.send(
                chance.randrange(3), **{f"d{chance.randrange(40)}": chance.choice([None, LONG, "Short."])}
            )

    old.keep_running()
    new.keep_running()
    (editor := threading.Thread(target=edit)).start()
    try:
        for side in (new, old) * 3:
            ran = side.switch(wait=120)
            assert (ran.status, site.target) == (0, side.name), ran.out + ran.err
    finally:
        stop.set()
        editor.join()


@on_redis
def test_mistakes_change_nothing_and_other_commands_know_an_alias(site, monkeypatch):
    site.send(a="A text.")
    old, new = site.first(), site.second()
    through_alias = ["--broker", site.outside.url, *site.store.flags]
    mistakes = {"No sink has filled": new.switch()}
    new.why_still_behind()
    mistakes |= {
        f"switch NAME --collection {old.name}": new.switch(alias=old.name),
        "is itself an alias": site.cli("switch", "chain", *through_alias),
        "must be a printable name": new.switch(alias="a\nb"),
        "must be 0 or more": new.switch(wait=-1),
        f"as in --collection {old.name}": site.cli("verify", "--repair", *through_alias),
    }
    assert [(ran.status, words in ran.err) for words, ran in mistakes.items()] == [(2, True)] * len(mistakes)
    [report] = site.cli("verify", "--json", *through_alias).json
    assert (report["stored_rows"], report["notes"], site.target) == (1, [], old.name)

    async def another_switch_comes_first(_):
        with new.store.ours() as ours:
            ours.point_alias(site.alias, old.name)

    third = Side(site, "third", ()).why_still_behind()
    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "has_workers", another_switch_comes_first)
        ran = third.switch()
    assert (ran.status, "has changed the alias" in ran.err, site.target) == (3, True, new.name)

    no_broker = ["switch", site.alias, "--broker", f"redis://127.0.0.1:{free_port()}", *old.store.flags]
    assert (site.cli(*no_broker).status, site.target) == (3, new.name)
    ran = site.cli(*no_broker, "--allow-incomplete")
    assert (ran.status, "has not been checked" in ran.out, site.target) == (0, True, old.name)


@on_redis
def test_a_switch_waits_for_the_index_of_a_large_collection(site, postgres_store, monkeypatch):
    site.store = postgres_store
    site.send(a="Short.")
    site.first()
    new = site.second().why_still_behind()
    monkeypatch.setattr("embedstream.switch.pipeline.MAX_UNINDEXED_DOCUMENTS", 0)
    with new.store.ours() as ours:
        wait_until(lambda: ours.build_index(8) is IndexState.READY)
        wait_until(lambda: ours.defer_index(10))
        assert ((refused := new.switch()).status, "no vector index yet" in refused.out) == (1, True)
        wait_until(lambda: ours.build_index(8) is IndexState.READY)
    assert (new.switch().status, site.target) == (0, new.name)


@on_redis
def test_an_alias_points_only_at_a_collection_that_records_its_model(site):
    site.send(a="A text.")
    old, new = site.first(), site.second().why_still_behind()
    without_record = replace(Manifest.decode(new.checkpoint().manifest), model_record="").encode()
    for manifest in ("", without_record):
        new.overwrite(Writes(), manifest=manifest)
        for refused in (new.switch(), new.switch(alias=f"{site.alias}_other")):
            assert (refused.status, "does not record its model" in refused.out) == (1, True)
    assert site.target == old.name
    new.drain()
    assert (new.switch().status, site.target) == (0, new.name)


@on_both
def test_a_switch_warns_if_the_sink_has_stopped(site, caplog):
    site.send(a="A text.")
    old, new = site.first(), site.second().why_still_behind()

    def warns(side):
        caplog.clear()
        ran = side.switch(wait=120)
        assert ran.status == 0, ran.out + ran.err
        return f"No sink is running for {side.name}" in ran.err + caplog.text

    assert site.start_worker(*new.flags, "--drain", command="sink").wait() == 0
    assert warns(new)
    site.start_worker(*old.flags, command="sink").started()
    status = ["status", "--broker", site.outside.url, *old.names.flags, "--interval", 0.01, "--json"]
    status += ["--group", f"{old.names.output}-group"]
    wait_until(lambda: any(sink["running"] for sink in site.cli(*status).json[0]["sinks"]))
    assert not warns(old)
