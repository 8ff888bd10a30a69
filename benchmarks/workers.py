"""Runs a real worker process on a real broker, and times how fast it drains a backlog."""

import contextlib
import itertools
import re
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.links import link_to
from embedstream.engine.probes import PROBE_TEXTS
from tests.support.worker import EMBEDSTREAM, Worker

CONSTANT_MODEL = (sys.executable, "-m", "benchmarks.constant_worker")
RELAY = (sys.executable, "-m", "benchmarks.relay")
_START_SECONDS = 900  # a first start may download the model


class WholeWorker:
    def __init__(self, outside, model, *flags, launcher=EMBEDSTREAM, processes=1):
        self.link = link_to(outside)
        self._ids = map(str, itertools.count())
        self.link.send(self.numbered(PROBE_TEXTS[:1]))
        started = time.perf_counter()
        flags = flags if "--vector-cache" in flags else (*flags, "--vector-cache", "none")
        flags = [*self.link.flags, "--model", model, "--device", "cpu", "--log-format", "json", *flags]
        self._worker = Worker(*flags, "--processes", processes, launcher=launcher, metrics=True)
        self.process = self._worker.process
        try:
            self._worker.until(lambda: len(self._worker.events("started")) >= processes, _START_SECONDS)
            parent = psutil.Process(self.process.pid)
            self.processes = [parent, *(parent.children() if processes > 1 else ())]
            self.started = self._worker.started()
            self.start_seconds = self.link.receive(1)[0][0] - started
            self.link.send(self.numbered(PROBE_TEXTS[1:]))
            self.link.receive(len(PROBE_TEXTS) - 1)
        except BaseException:
            self.close()
            raise

    def numbered(self, texts):
        return [(next(self._ids), text) for text in texts]

    def model_tokens(self):
        """Returns how many tokens have gone through the model, without padding."""
        computed, padding = (f"embedstream_{kind}_tokens_total" for kind in ("computed", "padding"))
        return self._worker.metric(computed) - self._worker.metric(padding)

    def embed(self, texts):
        """Returns the seconds until the last vector of the backlog is in the output, and the vectors."""
        documents = self.numbered(texts)
        goal = self.link.published() + len(texts)
        seconds = self.drain(documents, lambda: goal - self.link.published())
        vectors = {str(result["id"]): result["vector"] for _, result in self.link.receive(len(texts))}
        return seconds, np.stack([vectors[name] for name, _ in documents])

    def drain(self, documents, count_left):
        """Times a backlog. The worker is suspended while it is sent, so that sending is not timed."""
        for process in self.processes:
            process.suspend()
        self.link.send(documents)
        started = time.perf_counter()
        for process in self.processes:
            process.resume()
        while (left := count_left()) > 0:
            if self.process.poll() is not None or time.perf_counter() - started > _START_SECONDS:
                raise SystemExit(f"The worker left {left} messages unprocessed:\n{self._worker.log[-3000:]}")
            # Polling takes CPU time too, so poll often only near the end.
            elapsed, done = time.perf_counter() - started, len(documents) - left
            time.sleep(min(max(elapsed * left / done / 3, 0.003), 0.1) if done > 0 else 0.02)
        return time.perf_counter() - started

    def close(self):
        self._worker.kill()
        self.link.close()


def peak_mib(pid):
    """Returns the peak resident memory, or None on a system without /proc."""
    with contextlib.suppress(OSError):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
    return None
