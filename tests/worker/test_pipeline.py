"""The pipeline in this process: a real engine, and the broker in memory."""

import asyncio
import json
import threading

import numpy as np
import pytest

from embedstream import decode_result
from embedstream.backends import load_backend
from embedstream.brokers.in_flight import InFlight
from embedstream.config.parts import PipelineSettings, StreamSettings
from embedstream.config.settings import ModelSettings, Settings
from embedstream.documents.digests import Digester
from embedstream.documents.markup import extract
from embedstream.engine.core import Engine
from embedstream.errors import EmbedstreamError, EngineError
from embedstream.messages.debezium import ChangeEvents
from embedstream.messages.decode import Decoder
from embedstream.messages.encode import Encoder
from embedstream.messages.placeholder import PLACEHOLDER
from embedstream.messages.records import Kind
from embedstream.messages.types import Document
from embedstream.telemetry.metrics import REGISTRY
from embedstream.telemetry.tally import Tally
from embedstream.worker.pipeline import Pipeline
from tests.faults.source import apply_by_key
from tests.support import schemas
from tests.support.engine import Faulty, numbered
from tests.support.memory_broker import MemoryBroker, MemoryOutside
from tests.support.outside import Message
from tests.support.registry import NOT_FOUND, StandIn


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_backend(ModelSettings(model=str(tiny_model), device="cpu"))


class Running:
    def __init__(self, loaded, outside, **changes):
        settings = Settings(**changes)
        model, backend, fingerprint = loaded
        self.outside, self.backend, self.tally = outside, Faulty(backend), Tally()
        self.engine = Engine(settings.part(ModelSettings), model, self.backend, fingerprint)
        self.backend.passes.clear()  # those of the warm-up
        self.in_flight = InFlight(settings.max_in_flight, settings.max_in_flight_bytes)
        self.broker = MemoryBroker(outside, settings.part(StreamSettings), self.in_flight)
        self.pipeline = Pipeline(
            settings.part(PipelineSettings), self.broker, self.in_flight, self.engine, self.tally
        )
        self.task = asyncio.create_task(self.pipeline.run())

    @property
    def embedded(self):
        """How many texts went through the model."""
        return sum(len(lengths) for lengths, _ in self.backend.passes)

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                assert not self.task.done(), self.task.result()
                await asyncio.wait([self.task], timeout=0.005)

    async def take(self, *messages):
        """Sends (key, value) pairs and waits. Returns the published keys, with a minus before a delete."""
        before = len(self.outside.read("vectors"))
        self.outside.send("texts", [as_message(*each) for each in messages])
        await self.until(lambda: not self.broker.lag)
        assert (self.in_flight.count, self.in_flight.bytes, self.pipeline.costs_in_engine) == (0, 0, {})
        return ["-" * (not each.value) + each.key.decode() for each in self.outside.read("vectors")[before:]]

    @property
    def dead_letters(self):
        found = self.outside.read("vectors.dlq")
        return [(each.header(b"dlq.id"), each.header(b"dlq.reason").decode()) for each in found]


def as_message(key, value, headers=()):
    return Message(
        key and key.encode(), json.dumps(value).encode() if isinstance(value, dict) else value, headers
    )


@pytest.fixture
async def start(model):
    outside, started = MemoryOutside(), []

    def make(**changes):
        started.append(Running(model, outside, **changes))
        return started[-1]

    yield make
    for running in started:
        running.task.cancel()
        await asyncio.gather(running.task, return_exceptions=True)
        running.engine.close()


@pytest.fixture
def held():
    """A fault for `Faulty` that holds every pass until `held.go_on` is set."""

    def hold(*_):
        hold.reached.set()
        hold.go_on.wait(60)

    hold.reached, hold.go_on = threading.Event(), threading.Event()
    yield hold
    hold.go_on.set()


async def test_each_text_gets_its_own_vector_in_order_whatever_the_batches(start, model):
    running, texts = start(max_in_flight=50, max_batch_tokens=64), numbered(300)
    keys = await running.take(*[(str(n), text.encode()) for n, text in enumerate(texts)])
    assert keys == [str(n) for n in range(300)]
    found = [decode_result(each.value)["vector"] for each in running.outside.read("vectors")]
    alone = [model[1].forward([tokens])[0] for tokens in model[0].tokenizer.encode(texts, [""] * 300)]
    np.testing.assert_allclose(found, alone, atol=1e-5)


async def test_every_kind_of_message_ends_in_one_outcome_and_a_dead_letter_has_its_id(start):
    running = start()
    keys = await running.take(
        ("text", b"words"),
        ("key", {"id": "own", "text": 7}),
        ("gone", None),
        ("broken", b"{"),
        (None, {"text": " "}),
        ("theirs", b"words", [(b"dlq.replay.group", b"another")]),
        ("ours", b"words", [(b"dlq.replay.group", b"embedstream.vectors")]),
        ("prompt", {"text": "words", "prompt_name": "none"}),
    )
    assert keys == ["text", "-gone", "ours"]
    assert running.dead_letters == [
        (b"own", "malformed"),
        (b"broken", "malformed"),
        (b"texts/0/4", "empty_text"),
        (b"prompt", "unknown_prompt"),
    ]
    assert running.tally.outcomes == {Kind.EMBEDDED: 2, Kind.DELETED: 1, Kind.SKIPPED: 1, Kind.DEAD_LETTER: 4}


async def test_only_the_named_headers_pass_and_never_one_of_ours(start):
    running = start(pass_header=("trace", "id"))
    headers = [(b"trace", b"1"), (b"private", b"2"), (b"id", b"3")]
    await running.take(("a", b"words", headers), ("a", None, headers))
    assert [each.headers for each in running.outside.read("vectors")] == [headers[:1]] * 2


async def test_an_unchanged_version_is_spared_the_model_even_while_the_first_is_in_flight(start):
    running = start(skip_unchanged=True)
    same, other = ("a", b"same"), ("a", b"other")
    assert await running.take(same, same, other, same, ("a", None), same, same) == ["a", "a", "a", "-a", "a"]
    assert await running.take(same) == []
    assert (running.embedded, running.tally.outcomes[Kind.SKIPPED]) == (4, 3)


async def test_a_skip_that_relied_on_a_version_that_failed_is_embedded_after_all(start, monkeypatch):
    encode, failures = Encoder.encode, [ValueError()]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return encode(*arguments)

    monkeypatch.setattr(Encoder, "encode", fail_once)
    running = start(skip_unchanged=True)
    assert await running.take(("a", b"same"), ("a", b"same")) == ["a"]
    assert (running.dead_letters, running.embedded) == ([(b"a", "malformed")], 2)


async def test_a_document_that_shrinks_or_goes_loses_its_chunks(start):
    running = start(overlong="chunk", chunk_tokens=12)
    assert await running.take(("a", b"the quick brown fox. " * 6)) == ["a#0", "a#1", "a#2"]
    assert await running.take(("a", b"the dog")) == ["a#0", "-a#1", "-a#2"]
    assert await running.take(("a", {"text": None})) == ["-a#0"]


async def test_a_document_that_was_cut_without_anchors_stays_whole_and_is_replaced_whole(start, monkeypatch):
    def rows():
        found = apply_by_key(running.outside.read("vectors"))
        return [found[f"a#{number}"]["text"] for number in range(len(found))]

    running = start(overlong="chunk", chunk_tokens=64, skip_unchanged=True)
    text = " ".join(str(number * 7919) for number in range(600))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("embedstream.documents.chunker.find_anchors", lambda *_: iter(()))
        await running.take(("a", {"text": text}))
    old = rows()
    assert await running.take(("a", {"text": text})) == []
    await running.take(("a", {"text": text, "metadata": 1}))
    assert rows() != old
    assert "".join(rows()) == text
    await running.take(("a", {"text": text[:900]}))
    assert "".join(rows()) == text[:900]


async def test_an_event_that_lacks_a_column_is_skipped_only_if_the_others_are_unchanged(start):
    def update(title, body):
        return '{"id":7}', {"op": "u", "after": {"id": 7, "title": title, "body": body}}

    running = start(input_format="debezium", text_field=("title", "body"))
    assert await running.take(update("T", "large"), update("T", PLACEHOLDER), update("U", PLACEHOLDER)) == [
        "7",
        "-7",
    ]
    assert (running.dead_letters, running.embedded) == ([(b"7", "unsupported_event")], 1)


async def test_chunks_of_markup_count_the_extracted_text_and_carry_their_headings(start, model):
    running = start(overlong="chunk", chunk_tokens=20, markup="html", chunk_prefix_field="title")
    body = (
        "<h1>The fox</h1><p>The fox is quick and brown.</p><h2>The dog</h2><p>The dog is not. It is new.</p>"
    )
    assert await running.take(("a", {"title": "the <b>text</b>", "text": body})) == ["a#0", "a#1"]
    results = [json.loads(each.value) for each in running.outside.read("vectors")]
    assert [(each["text"], each["start"], each["headings"]) for each in results] == [
        ("The fox\n\nThe fox is quick and brown.\n\n", 0, ["The fox"]),
        ("The dog\n\nThe dog is not. It is new.", 38, ["The fox", "The dog"]),
    ]
    for result in results:
        schemas.check("result", result)
        [tokens] = model[0].tokenizer.encode([f"the text\n\n{result['text']}"], [""])
        np.testing.assert_allclose(result["vector"], model[1].forward([tokens])[0], atol=1e-5)
        assert (result["tokens"], list(result)[-1]) == (len(tokens.ids), "metadata")


@pytest.mark.parametrize("output_format", ["json", "msgpack"])
async def test_a_whole_result_carries_all_of_its_text_when_asked(start, output_format):
    running = start(include_text=True, markup="markdown", output_format=output_format)
    await running.take(("a", {"text": "*the* " * 500, "metadata": [1]}))
    result = decode_result(running.outside.read("vectors")[0].value)
    assert (result["text"], result["truncated"]) == (("the " * 500).strip(), True)
    assert ("headings" not in result, [*result.items()][-1]) == (True, ("metadata", [1]))


async def test_markup_with_no_text_acts_as_a_blank_text_does(start):
    running, blank = start(markup="html", overlong="chunk", skip_unchanged=True), b"<p> <img src=x></p>"
    versions = [("a", b"<p>words"), ("a", blank), ("a", blank), ("a", b"<p>words"), (None, blank)]
    assert await running.take(*versions) == ["a#0", "-a#0", "a#0"]
    assert running.dead_letters == [(b"texts/0/4", "empty_text")]


async def test_markup_is_read_away_from_the_event_loop_and_its_limits_cost_one_message(start, monkeypatch):
    threads = set()

    def noting(*arguments):
        threads.add(threading.current_thread())
        return extract(*arguments)

    monkeypatch.setattr("embedstream.engine.preprocessor.extract", noting)
    running = start(markup="html")
    assert await running.take(("a", b"<div>" * 2000), ("b", b"<br>"), ("c", b"<p>words")) == ["c"]
    assert running.dead_letters == [(b"a", "too_large"), (b"b", "empty_text")]
    assert threads
    assert threading.current_thread() not in threads


async def test_a_markup_reader_that_fails_on_any_text_dead_letters_no_message(start, monkeypatch):
    monkeypatch.setattr("embedstream.engine.preprocessor.extract", lambda *_: 1 / 0)
    running = start(markup="auto")
    running.outside.send("texts", [as_message("a", b"words")])
    with pytest.RaisesGroup(EngineError):
        await running.task
    assert (running.broker.lag, running.dead_letters) == (1, [])


async def test_a_row_s_prefix_counts_as_a_text_column_does_and_its_live_state_does_not(start):
    def update(title, state):
        return '{"id":7}', {"op": "u", "after": {"id": 7, "title": title, "text": "# words", "state": state}}

    flags = {"chunk_prefix_field": "title", "delete_when": ("state=gone",), "markup": "auto"}
    running = start(input_format="debezium", skip_unchanged=True, **flags)
    assert await running.take(update("T", "new"), update("T", "old"), update(PLACEHOLDER, PLACEHOLDER)) == [
        "7"
    ]
    assert await running.take(update("U", "old"), update(PLACEHOLDER, "gone")) == ["7", "-7"]
    assert await running.take(update(PLACEHOLDER, "old"), update("U", "old")) == ["-7", "7"]
    assert running.dead_letters == [(b"7", "unsupported_event")]


@pytest.mark.parametrize(
    "setting",
    [{"markup": "html"}, {"chunk_prefix_field": "title"}, {"delete_when": ("a=1",)}, {"include_text": True}],
)
def test_each_document_setting_changes_the_digest(setting):
    digesters = (Digester(Settings(**each).part(PipelineSettings), "9f", 128) for each in ({}, setting))
    assert len({digester.digest(Document("a", "words"), "", b"null") for digester in digesters}) == 2


async def test_a_new_prefix_is_a_change_and_a_wrong_one_a_dead_letter(start):
    running = start(skip_unchanged=True, chunk_prefix_field="title")
    titles = ["T", "T", "U " * 100_000, None, 7, PLACEHOLDER]
    keys = await running.take(*[("a", {"text": "words", "title": each}) for each in titles])
    assert keys == ["a", "a", "a", "-a"]  # Of the two dead letters, only the second withdraws the document.
    assert running.dead_letters == [(b"a", "malformed"), (b"a", "unsupported_event")]


async def test_work_that_the_broker_drops_is_done_again_and_comes_out_once(start, held):
    running = start(skip_unchanged=True, max_batch_tokens=16)
    running.backend.fault = held
    running.outside.send("texts", [as_message(str(n), b"the same words") for n in range(100)])
    await running.until(held.reached.is_set)
    running.broker.rebalance()
    held.go_on.set()
    await running.take()
    assert [each.key for each in running.outside.read("vectors")] == [b"%d" % n for n in range(100)]
    assert running.embedded < 200  # what had not reached a lane was discarded


@pytest.mark.parametrize("overlong", ["truncate", "chunk"])
async def test_records_that_are_dropped_between_two_slices_of_encoding_come_out_once(
    start, monkeypatch, overlong
):
    encode_slice, rebalances = Pipeline._encode_slice, []

    def encode_and_rebalance(self, embedded):
        outcomes = encode_slice(self, embedded)
        if embedded and not rebalances:
            rebalances.append(running.broker.rebalance())
        return outcomes

    monkeypatch.setattr("embedstream.worker.pipeline.ENCODE_SLICE", 1)
    monkeypatch.setattr(Pipeline, "_encode_slice", encode_and_rebalance)
    running = start(overlong=overlong)
    published = await running.take(*[(str(n), b"some words") for n in range(100)])
    assert rebalances
    assert [key.removesuffix("#0") for key in published] == [str(n) for n in range(100)]


async def test_a_model_that_breaks_stops_the_pipeline_and_dead_letters_no_message(start):
    running = start()
    running.backend.fault = lambda batch, vectors, safe: vectors.fill(np.nan)
    running.outside.send("texts", [as_message("a", b"words")])
    with pytest.RaisesGroup(EngineError):
        await running.task
    assert (running.broker.lag, running.dead_letters) == (1, [])


@pytest.mark.parametrize(
    ("owner", "name", "settings"),
    [
        (Encoder, "encode", {}),
        (Encoder, "pack_metadata", {"output_format": "msgpack"}),
        (Decoder, "_read_document", {"id_field": "doc.key", "key_format": "integer"}),
        (Digester, "digest", {"overlong": "chunk"}),
        (ChangeEvents, "_document", {"input_format": "debezium"}),
    ],
)
async def test_a_bug_in_our_code_that_any_message_meets_stops_the_worker(
    start, monkeypatch, caplog, owner, name, settings
):
    monkeypatch.setattr(owner, name, lambda *_, **__: {}[" ".join(["private", "words"]).upper()])
    running, row = start(**settings), {"doc": {"key": 7}, "text": "words"}
    running.outside.send("texts", [as_message("7777", row | {"op": "c", "after": row})] * 5)
    with pytest.RaisesGroup(pytest.RaisesExc(EmbedstreamError, match="known-good")):
        await running.task
    assert (running.broker.lag, running.dead_letters) == (5, [])
    assert all(words in caplog.text for words in ("Traceback", "KeyError", "<lambda>"))
    assert "PRIVATE" not in caplog.text


async def test_a_bug_in_our_code_on_some_messages_is_logged_once_and_costs_only_those(
    start, monkeypatch, caplog
):
    pack_metadata = Encoder.pack_metadata
    monkeypatch.setattr(
        Encoder, "pack_metadata", lambda self, each: 1 / 0 if each.id == "x" else pack_metadata(self, each)
    )
    running = start()
    assert await running.take(("x", b"words"), ("a", b"words"), ("x", b"words")) == ["a"]
    assert (running.dead_letters, caplog.text.count("Traceback")) == ([(b"x", "malformed")] * 2, 1)


async def test_keys_that_do_not_name_their_ids_are_counted_and_warned_of_once(start, caplog):
    before = REGISTRY.get_sample_value("embedstream_untied_keys_total")
    messages = [(key, {"id": "a", "text": "words"}) for key in ("tenant", "a", '"a"', None, "other")]
    assert await start().take(*messages) == ["a"] * 5
    assert REGISTRY.get_sample_value("embedstream_untied_keys_total") == before + 2
    assert caplog.text.count("tombstones cannot delete") == 1


async def test_results_that_cannot_be_published_stop_the_fetching(start, monkeypatch):
    running = start(overlong="chunk", chunk_tokens=12, max_in_flight_bytes=1 << 20)
    monkeypatch.setattr(running.broker, "complete", (completed := []).extend)
    document = {"text": "the quick brown fox. " * 100, "metadata": "m" * 20_000}
    running.outside.send("texts", [as_message(str(n), document) for n in range(200)])
    await running.until(
        lambda: completed and len(completed) == running.in_flight.count and not running.in_flight.capacity
    )
    results = [outcome.published_bytes for outcome in completed]
    assert running.in_flight.bytes == sum(results) + sum(outcome.record.size for outcome in completed)
    assert len(results) <= 13  # what one fetch can take
    assert results[0] > 1_000_000


async def test_a_header_that_each_chunk_would_repeat_counts_towards_the_limit(start, monkeypatch):
    monkeypatch.setattr("embedstream.messages.records.MAX_RESULT_BYTES", 100_000)
    running, text = start(overlong="chunk", chunk_tokens=12), b"the quick brown fox. " * 6
    assert await running.take(
        ("a", text, [(b"baggage", bytes(40_000))]), ("b", b"the", [(b"baggage", bytes(40_000))])
    ) == ["b#0"]
    assert running.dead_letters == [(b"a", "too_large")]


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr("embedstream.registry.loader.MAX_RETRY_SECONDS", 0.01)
    monkeypatch.setattr("embedstream.registry.loader.RECHECK_DELAY_SECONDS", 0.01)
    with StandIn() as server:
        yield server


def framed(number):
    return b"\0" + number.to_bytes(4) + b"\x0awords"


async def test_an_unavailable_registry_is_waited_for_through_a_rebalance(start, registry):
    running, errors = start(schema_registry=registry.url), "embedstream_registry_errors_total"
    registry.add("string"), registry.add({"type": "string"})
    assert await running.take(("a", framed(1))) == ["a"]
    before, registry.fault = REGISTRY.get_sample_value(errors), lambda *_: (503, {})
    assert await running.take(("known", framed(1)), ("plain", b"words")) == ["known", "plain"]

    taking = asyncio.create_task(running.take(("b", framed(2)), ("c", framed(1))))
    await running.until(lambda: running.pipeline.waiting_for == "Schema Registry")
    running.broker.rebalance()
    await running.until(lambda: running.in_flight.count == 2 and running.pipeline.waiting_for)
    assert REGISTRY.get_sample_value(errors) >= before + 2
    registry.fault = None
    assert await taking == ["b", "c"]
    assert (running.pipeline.waiting_for, running.dead_letters, running.embedded) == (None, [], 5)


async def test_an_unknown_id_and_a_broken_body_are_dead_letters_but_a_lagging_replica_makes_none(
    start, registry
):
    running, answers = start(schema_registry=registry.url), iter([NOT_FOUND])
    registry.add("string")
    registry.fault = lambda *_: next(answers, None)
    assert await running.take(("a", framed(1)), ("unknown", framed(9)), ("cut", framed(1)[:-1])) == ["a"]
    assert running.dead_letters == [(b"unknown", "malformed"), (b"cut", "malformed")]


@pytest.mark.parametrize(
    ("path", "subject", "count", "words"),
    [
        ("/wrong", "texts-value", 1, "404 Not Found"),
        ("", None, 1, "the registry that your producers use"),
        ("", "another-value", 10, "the registry that your producers use"),
    ],
    ids=["wrong-path", "empty", "another-cluster-s"],
)
async def test_a_wrong_registry_stops_the_worker_and_dead_letters_nothing(
    start, registry, path, subject, count, words
):
    if subject:
        registry.add("string", subject=subject)
    running = start(schema_registry=registry.url + path)
    running.outside.send("texts", [as_message("a", framed(9))] * count)
    with pytest.raises(ExceptionGroup) as caught:
        await asyncio.wait_for(running.task, 60)
    assert caught.group_contains(EmbedstreamError, match=words)
    assert (running.dead_letters, running.broker.lag) == ([], count)


@pytest.mark.parametrize(("subject", "count"), [("texts-value", 30), ("another-value", 9)])
async def test_unknown_ids_at_the_start_do_not_block_the_right_registry(start, registry, subject, count):
    registry.add("string", subject=subject)
    running = start(schema_registry=registry.url)
    assert await running.take(*[("a", framed(9))] * count) == []
    assert await running.take(("b", framed(1)), *[("a", framed(9))] * 30) == ["b"]
    assert len(running.dead_letters) == count + 30


async def test_a_reader_of_ours_that_fails_on_any_body_dead_letters_no_message(start, registry, monkeypatch):
    registry.add("string")
    running = start(schema_registry=registry.url)
    assert await running.take(("first", framed(1))) == ["first"]  # a reader tests itself when it is built
    monkeypatch.setattr("embedstream.registry.budget.Budget.spend", lambda *_: 1 / 0)
    running.outside.send("texts", [as_message("a", framed(1))])
    with pytest.raises(ExceptionGroup) as caught:
        await asyncio.wait_for(running.task, 60)
    assert caught.group_contains(EmbedstreamError, match="known-good")
    assert running.dead_letters == []


async def test_a_message_s_own_markup_overrides_the_worker_s_and_counts_as_a_change(start):
    running, text = start(include_text=True, skip_unchanged=True), "<p>*the*</p>\n\n*fox*"
    versions = [("a", {"text": text, "text_markup": each}) for each in (None, "html", "html", "markdown")]
    await running.take(*versions)
    texts = [json.loads(each.value)["text"] for each in running.outside.read("vectors")]
    assert texts == [text, "*the*\n\n*fox*", "*the*\n\nfox"]


@pytest.mark.parametrize("output_format", ["json", "msgpack"])
async def test_half_of_an_emoji_is_embedded_and_published_as_the_replacement_character(start, output_format):
    running = start(overlong="chunk", output_format=output_format)
    assert await running.take(("a", {"text": "the fox \ud83d", "metadata": "\ude00"})) == ["a#0"]
    result = decode_result(running.outside.read("vectors")[0].value)
    assert (result["text"], result["metadata"]) == ("the fox \ufffd", "\ufffd")


async def test_an_id_under_another_name_is_warned_of_once(start, caplog):
    keys = await start().take(*[(None, {"_id": n, "text": "words"}) for n in range(3)])
    assert (keys[0], caplog.text.count("give --id-field _id.")) == ("texts/0/0", 1)
