"""Start-up time and peak memory, of fresh processes with the model already downloaded."""

import contextlib
import re
import tempfile
import time
from pathlib import Path

from benchmarks.names import INT8, REDIS, TORCH
from benchmarks.peers import USUAL_LOOP, Peer, describe_for_peers
from benchmarks.workers import WholeWorker
from embedstream.model import load_model
from embedstream.settings import ModelSettings

_TEXTS = 100


def measure(bench):
    name, texts = bench.models[0], bench.corpus["mixed"][: bench.scaled(_TEXTS)]
    results = {}

    def note(label, contender, seconds):
        contender.embed(texts)
        results[label] = {"start_seconds": seconds, "peak_mib": _peak_mib(contender.process.pid)}
        bench.say(f"{label}: {results[label]}")

    with tempfile.TemporaryDirectory() as cache:
        workers = {
            f"{REDIS}, first start": [],
            REDIS: [],
            f"{INT8}, first start after that": ["--dtype", "int8"],
            INT8: ["--dtype", "int8"],
            TORCH: ["--backend", "torch"],
        }
        for label, flags in workers.items():
            with contextlib.closing(WholeWorker(bench.redis, name, "--cache-dir", cache, *flags)) as worker:
                note(label, worker, worker.start_seconds)

    described = describe_for_peers(load_model(ModelSettings(model=name)))
    for label in bench.peers:
        if label != USUAL_LOOP:
            started = time.perf_counter()
            with contextlib.closing(Peer(label, described)) as peer:
                peer.embed(texts[:1])
                note(label, peer, time.perf_counter() - started)
    return results


def _peak_mib(pid):
    """Resident. None where there is no /proc."""
    with contextlib.suppress(OSError):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
    return None
