"""A real backend with fault injection, and a started engine whose results a test can wait for."""

import threading

import numpy as np

from embedstream.config.settings import ModelSettings
from embedstream.engine.core import Engine
from embedstream.engine.jobs import Job
from embedstream.telemetry.metrics import REGISTRY


class Faulty:
    """Wraps a backend. After a pass, `fault(batch, vectors, safe)` may alter vectors, raise or block."""

    def __init__(self, real, **attributes):
        self.real = real
        self.fault = None
        self.passes = []  # (lengths, safe)
        self.reloads = 0
        self.running = []
        vars(self).update(attributes)

    def __getattr__(self, name):
        return getattr(self.real, name)

    def forward(self, batch):
        return self._run(self.real.forward, batch, safe=False)

    def forward_safe(self, batch):
        return self._run(self.real.forward_safe, batch, safe=True)

    def reload(self):
        assert not self.running
        self.reloads += 1

    def _run(self, forward, batch, safe):
        self.passes.append(([len(text.ids) for text in batch], safe))
        self.running.append(batch)
        try:
            vectors = np.array(forward(batch))
            if self.fault:
                self.fault(batch, vectors, safe)
            return vectors
        finally:
            self.running.remove(batch)


class EngineHarness:
    """Records every delivery of an engine, with no client in between."""

    def __init__(self, loaded, fault=None, backend=None, cache=None, **settings):
        self.model, self.real, fingerprint = loaded
        self.backend = Faulty(self.real, **{"fault": fault, "lanes": 2} | (backend or {}))
        self.engine = Engine(ModelSettings(**settings), self.model, self.backend, fingerprint)
        if cache:
            self.engine.use_cache(cache)
        self.warm_up_passes, self.backend.passes = self.backend.passes, []
        self.finished = []
        self.failures = []
        self._changed = threading.Condition()
        self._baseline = self._samples()
        self.engine.start(self._record)

    def submit(self, texts, prompt_name=None):
        jobs = [Job(text, prompt_name) for text in texts]
        self.engine.submit(jobs)
        return jobs

    def results(self, jobs):
        wanted = set(jobs)
        self.until(lambda: self.failures or wanted <= dict(self.finished).keys())
        assert not self.failures
        results = dict(self.finished)
        assert len(results) == len(self.finished), "a job finished twice"
        return [results[job] for job in jobs]

    def run(self, texts, prompt_name=None):
        return self.results(self.submit(texts, prompt_name))

    def until(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, timeout=120)

    def tokens(self, text, prompt_name=None):
        return self.model.tokenizer.encode([text], [self.model.prompt_for(prompt_name)])[0]

    def assert_right(self, texts, results, prompt_name=None):
        for text, (embedding,) in zip(texts, results, strict=True):
            alone = self.real.forward([self.tokens(text, prompt_name)])[0]
            np.testing.assert_allclose(embedding.vector, alone, atol=1e-4)

    def counted(self, name, *labels):
        """Returns how far a metric has risen since the engine started."""
        key = (f"embedstream_{name}", labels)
        return self._samples()[key] - self._baseline[key]

    def _samples(self):
        samples = (sample for family in REGISTRY.collect() for sample in family.samples)
        return {(sample.name, tuple(sample.labels.values())): sample.value for sample in samples}

    def _record(self, delivered):
        with self._changed:
            if isinstance(delivered, BaseException):
                self.failures.append(delivered)
            else:
                self.finished += delivered
            self._changed.notify_all()


def gauge(name):
    return REGISTRY.get_sample_value(f"embedstream_{name}")


def numbered(count):
    return [f"text number {n}" + " and more" * (n % 5) for n in range(count)]
