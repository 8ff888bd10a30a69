"""Measures what the vector cache saves when long documents are edited, and what it costs on new text."""

import contextlib
import html
import itertools
import random
import tempfile
import time

from benchmarks.corpus import split_evenly
from benchmarks.workers import CONSTANT_MODEL, WholeWorker
from embedstream.engine.cache.external import WRITE_SECONDS
from embedstream.engine.cache.redis import PREFIX

FORMS = ("plain paragraphs", "one unbroken paragraph", "Markdown", "HTML")
EDITS = ("one word", "a paragraph at the top", "only the metadata")
# Each document has its own title, so that documents with the same paragraphs share no vector.
_FLAGS = ("--overlong", "chunk", "--chunk-prefix-field", "title")
_PARAGRAPHS = 140  # about 120 chunks
_PARAGRAPHS_PER_SECTION = 8
_DOCUMENTS_PER_FORM = 5
_STREAM_EDITS, _STREAM_ROUNDS = EDITS[:2] * 2, 3  # A change of metadata would flatter the cache.
_NEW_TEXTS, _NEW_TEXT_ROUNDS = 100, 4  # for each of the benchmark's rounds
_NUMBERS = itertools.count()


class LongDocument:
    def __init__(self, bench, form):
        self.name, self._form = f"Document {next(_NUMBERS)}", form
        self._random, self._version = random.Random(self.name), 0
        passages = bench.corpus["passages"]
        shuffled = self._random.sample(passages, len(passages))
        count = min(bench.scaled(_PARAGRAPHS), len(shuffled) - 1)
        self._spare = itertools.cycle(shuffled[count:])
        # Each paragraph has the heading that comes before it, if any.
        self._paragraphs = [
            ("" if index % _PARAGRAPHS_PER_SECTION else " ".join(text.split()[:4]), text)
            for index, text in enumerate(shuffled[:count])
        ]

    def edited(self, edit):
        """Edits the document, and returns its message."""
        self._version += 1
        if edit == "a paragraph at the top":
            self._paragraphs.insert(0, ("", next(self._spare)))
        elif edit == "one word":
            heading, text = self._paragraphs[index := self._random.randrange(len(self._paragraphs))]
            words = text.split(" ")
            words[self._random.randrange(len(words))] = f"revision{self._version}"
            self._paragraphs[index] = heading, " ".join(words)
        return self.message()

    def message(self):
        if self._form == "Markdown":
            parts = [f"## {heading}\n\n" * bool(heading) + text for heading, text in self._paragraphs]
        elif self._form == "HTML":
            escaped = (map(html.escape, paragraph) for paragraph in self._paragraphs)
            parts = [f"<h2>{heading}</h2>" * bool(heading) + f"<p>{text}</p>" for heading, text in escaped]
        else:
            parts = [text for _, text in self._paragraphs]
        text = (" " if self._form == "one unbroken paragraph" else "\n\n").join(parts)
        markup = self._form.lower() if self._form in ("Markdown", "HTML") else None
        fields = {"title": self.name, "text_markup": markup, "metadata": {"version": self._version}}
        return self.name, {"text": text, **fields}


def measure(bench):
    found = {"rates": {}, "new_text": {}}
    for outside in bench.brokers:
        with _workers(bench, outside, bench.launcher) as workers:
            if outside is bench.redis:
                found["shares"] = {form: _shares(bench, workers["memory"], form) for form in FORMS}
            found["rates"][outside.kind] = _edit_rates(bench, workers["memory"], workers["none"])
            found["new_text"][outside.kind] = _new_text_rates(bench, workers)
            if outside is bench.redis:
                found["cpu_seconds"] = _cpu_seconds(workers["none"], bench.corpus["mixed"][::4], "whole")
    # The machine's noise can hide a cost of a few percent. Without the model, the cache's work stands out.
    with _workers(bench, bench.redis, CONSTANT_MODEL) as workers:
        found["stubbed_cpu_seconds"] = seconds = {name: [] for name in workers}
        for number, name in itertools.product(range(min(bench.rounds, _STREAM_ROUNDS)), workers):
            seconds[name].append(_cpu_seconds(workers[name], bench.corpus["mixed"], number))
    return found


@contextlib.contextmanager
def _workers(bench, outside, launcher):
    """Starts a worker for each kind of cache. The broker does not affect what an external cache costs."""
    with contextlib.ExitStack() as stack:
        caches, workers = {"none": "none", "memory": "memory"}, {}
        if outside is bench.redis:
            caches |= {"a folder": stack.enter_context(tempfile.TemporaryDirectory()), "Redis": outside.url}
            stack.callback(_empty_redis_cache, outside.client)
        for name, cache in caches.items():
            worker = WholeWorker(outside, bench.model, *_FLAGS, "--vector-cache", cache, launcher=launcher)
            workers[name] = stack.enter_context(contextlib.closing(worker))
        yield workers


def _empty_redis_cache(client):
    if keys := client.keys(PREFIX + b"*"):
        client.delete(*keys)


def _cpu_seconds(worker, texts, label):
    """Returns the worker's CPU time for each text, including its background writes to the cache."""
    (process,) = worker.processes
    before = sum(process.cpu_times()[:2])
    _seconds(worker, worker.numbered(f"{label} {text}" for text in texts))
    time.sleep(2 * WRITE_SECONDS)
    return (sum(process.cpu_times()[:2]) - before) / len(texts)


def _seconds(worker, messages):
    return worker.drain(messages, worker.link.uncommitted)


def _shares(bench, worker, form):
    """Returns, for each edit, the tokens that went through the model, as a share of the document's."""

    def computed(message):
        before = worker.model_tokens()
        _seconds(worker, [message])
        return worker.model_tokens() - before

    shares = {edit: [] for edit in EDITS}
    for _ in range(min(bench.rounds, _DOCUMENTS_PER_FORM)):
        document = LongDocument(bench, form)
        if not (whole := computed(document.message())):
            raise SystemExit(f"The worker did not embed a new document in {form}.")
        for edit in EDITS:
            shares[edit].append(computed(document.edited(edit)) / whole)
    bench.say(f"Edits, {form}: " + ", ".join(f"{edit} {max(each):.1%}" for edit, each in shares.items()))
    return shares


def _edit_rates(bench, cached, uncached):
    documents, rates = [LongDocument(bench, form) for form in FORMS], {"memory": [], "none": []}
    _seconds(cached, [document.message() for document in documents])
    for _ in range(min(bench.rounds, _STREAM_ROUNDS)):
        messages = [document.edited(edit) for edit in _STREAM_EDITS for document in documents]
        for name, worker in (("memory", cached), ("none", uncached)):
            rates[name].append(len(messages) / _seconds(worker, messages))
        bench.say(f"Edits per second: {rates['memory'][-1]:.1f} against {rates['none'][-1]:.1f}")
    return rates


def _new_text_rates(bench, workers):
    """The difference is small, so there are many short rounds, in which the workers alternate in order."""
    rates, order = {name: [] for name in workers}, list(workers)
    for texts in split_evenly(
        bench.corpus["mixed"], _NEW_TEXT_ROUNDS * bench.rounds, bench.scaled(_NEW_TEXTS)
    ):
        for name in order:
            rates[name].append(len(texts) / _seconds(workers[name], workers[name].numbered(texts)))
        order.reverse()
        bench.say(
            "New texts per second: " + ", ".join(f"{name} {each[-1]:.0f}" for name, each in rates.items())
        )
    return rates
