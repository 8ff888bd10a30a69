"""Texts a second: the worker beside its peers and the limit, in interleaved rounds, every vector checked."""

import contextlib
from collections import defaultdict

import numpy as np

from benchmarks.corpus import WORKLOADS, deal
from benchmarks.limit import ProductRate, operations
from benchmarks.names import INT8, KAFKA, LIMIT, REDIS, TORCH
from benchmarks.peers import REFERENCE, USUAL_LOOP, Peer, describe_for_peers
from benchmarks.workers import WholeWorker
from embedstream.engine.backends import load_backend
from embedstream.engine.backends.onnx_backend import cosines
from embedstream.model import load_model
from embedstream.settings import ModelSettings

# The most texts in a round. A further model is taken to be several times as large as the first.
_FIRST_MODEL_TEXTS = {"mixed": 400, "queries": 240, "passages": 48}
_FURTHER_MODEL_TEXTS = {"mixed": 48, "queries": 64, "passages": 10}
_FURTHER_MODEL_ROUNDS = 3
_ONLY_ON_THE_MIX = (USUAL_LOOP, TORCH)
# A shared machine's speed drifts within seconds, so those whose ratios matter most take adjacent turns.
_FIRST_TURNS = (KAFKA, REDIS, "fastembed", INT8, "Infinity, ONNX")
_MOST_RELATIVE_ERROR = 1e-3


def measure(bench):
    product_rate = ProductRate(bench.cores)
    results = {"library": product_rate.library, "models": {}}
    for index, name in enumerate(bench.models):
        with contextlib.ExitStack() as stack:
            contest = Contest(bench, name, index == 0, product_rate, stack)
            results["models"][name] = {workload: contest.run(workload) for workload in WORKLOADS}
            results.setdefault("versions", {peer.name: peer.version for peer in contest.peers})
    return results


class Contest:
    """One model's contenders, all loaded, and idle but for the one whose turn it is."""

    def __init__(self, bench, name, first, product_rate, stack):
        self._bench, self._product_rate = bench, product_rate
        self._model = load_model(ModelSettings(model=name))
        self._rounds = bench.rounds if first else min(bench.rounds, _FURTHER_MODEL_ROUNDS)
        self._most_texts = _FIRST_MODEL_TEXTS if first else _FURTHER_MODEL_TEXTS

        def keep(contender):
            return stack.enter_context(contextlib.closing(contender))

        bench.say(f"Starting the contenders for {name}")
        described = describe_for_peers(self._model)
        self.peers = [keep(Peer(peer, described)) for peer in bench.peers if first or peer != USUAL_LOOP]
        self._workers = {REDIS: keep(WholeWorker(bench.redis, name))}
        if first and bench.kafka:
            self._workers[KAFKA] = keep(WholeWorker(bench.kafka, name))
        self._workers[INT8] = keep(WholeWorker(bench.redis, name, "--dtype", "int8"))
        if first:
            self._workers[TORCH] = keep(WholeWorker(bench.redis, name, "--backend", "torch"))
        self._int8 = load_backend(ModelSettings(model=name, dtype="int8"))[1] if first else None
        for peer in self.peers:
            peer.embed(["Waits until it has loaded."])

    def run(self, workload):
        bench = self._bench
        parts = deal(bench.corpus[workload], self._rounds, bench.scaled(self._most_texts[workload]))
        everyone = self._workers | {peer.name: peer for peer in self.peers}
        names = [name for name in everyone if workload == "mixed" or name not in _ONLY_ON_THE_MIX]
        turns = [name for name in dict.fromkeys([*_FIRST_TURNS, *names]) if name in names]
        for peer in self.peers:
            if peer.name in names:
                peer.tune(parts[0])
                bench.say(f"{workload}: {peer.name} is fastest at size {peer.size}")

        rates, vectors, product_rates = {name: [] for name in [*names, LIMIT]}, defaultdict(list), []
        tokens_before = self._workers[REDIS].tokens()
        for number, texts in enumerate(parts):
            for name in reversed(turns) if number % 2 else turns:
                seconds, found = everyone[name].embed(texts)
                rates[name].append(len(texts) / seconds)
                vectors[name].append(found)
                if name == REDIS:
                    product_rates.append(self._product_rate.measure())
            rates[LIMIT].append(len(texts) * product_rates[-1] / operations(self._model, texts))
            bench.say(f"{workload}: " + "; ".join(f"{name} {each[-1]:.0f}" for name, each in rates.items()))
        computed, padding = self._workers[REDIS].tokens() - tokens_before

        joined = {name: np.concatenate(each) for name, each in vectors.items()}
        return {
            "texts": len(parts[0]),
            "mean_tokens": (computed - padding) / len(joined[REDIS]),
            "rates": rates,
            "product_rates": product_rates,
            "sizes": {peer.name: peer.size for peer in self.peers if peer.name in names},
            "padding": padding / computed,
            "errors": _check(joined),
            "int8": self._int8_accuracy(parts[0], joined),
        }

    def _int8_accuracy(self, texts, vectors):
        close = cosines(vectors[INT8], vectors[REDIS])
        accuracy = {"mean": float(close.mean()), "worst": float(close.min())}
        if self._int8:
            batch = self._model.tokenizer.encode(texts, [self._model.prompt_for(None)] * len(texts))
            alone = np.concatenate([self._int8.forward([tokens]) for tokens in batch])
            accuracy["alone"] = float(cosines(alone, vectors[INT8][: len(texts)]).min())
        return accuracy


def _check(vectors):
    """Each float32 contender's worst relative error. A rate with wrong vectors would mean nothing."""
    reference, errors = vectors[REFERENCE], {}
    for name in vectors.keys() - {INT8, REFERENCE}:
        off = np.linalg.norm(vectors[name] - reference, axis=1) / np.linalg.norm(reference, axis=1)
        errors[name] = float(off.max())
        if not errors[name] <= _MOST_RELATIVE_ERROR:
            raise SystemExit(
                f"The vectors of {name} are off from those of {REFERENCE} by {errors[name]:.1e}."
            )
    return errors
