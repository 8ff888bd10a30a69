"""The engine: jobs go in, and checked vectors come out. Callers use it through `engine.client`."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, cast

from embedstream.config.settings import ModelSettings
from embedstream.engine.backend import Backend
from embedstream.engine.backlog import MAX_ACTIVE_DOCUMENTS
from embedstream.engine.cache.entries import namespace_of
from embedstream.engine.cache.pieces import PieceCache
from embedstream.engine.cache.vectors import VectorCache
from embedstream.engine.cores import usable_cores
from embedstream.engine.guard import Guard
from embedstream.engine.jobs import Delivery, EngineInfo, J, Job
from embedstream.engine.lanes import Lanes
from embedstream.engine.preprocessor import Preprocessor
from embedstream.engine.probes import KNOWN_GOOD, PROBE_TEXTS
from embedstream.engine.warm_up import warm_up
from embedstream.model import Model


class Engine(Generic[J]):
    """Delivers exactly one result for each submitted job, unless the job is discarded or the engine stops.

    The results can come in any order.
    """

    def __init__(
        self,
        settings: ModelSettings,
        model: Model,
        backend: Backend,
        fingerprint: str,
        lanes: Lanes | None = None,
        urgent: bool = False,
    ) -> None:
        """Blocks until the model has embedded a known-good text and has been warmed up."""
        self.prompt_for, self.pooling_modes = model.prompt_for, model.head.modes
        self._loaded = model, backend, fingerprint
        self._may_run_own_code = settings.trust_remote_code
        preprocessor = Preprocessor(model, settings)
        if lanes is None:
            probe = preprocessor.encode(KNOWN_GOOD)
            guard = Guard(backend, probe, settings.max_batch_tokens or backend.default_batch_tokens)
            warm_up(backend, guard, probe, filler=preprocessor.encode(max(PROBE_TEXTS, key=len)))
            # The other backends size their thread pools and their GPU memory for a fixed number of lanes.
            lanes = Lanes(guard, backend.lanes, allows_spare=backend.name == "native")
        shape = (model.name, fingerprint, backend.dimensions, model.max_tokens)
        runtime = (backend.name, backend.device, backend.dtype, backend.lanes)
        # `computation` is empty for ONNX. A graph defines the model's whole computation, so config.json has
        # no effect on the graph's vectors.
        computation = "" if backend.name == "onnx" else model.computation
        prompts = (model.prompt_for(None), model.query_prompt)
        origin = (model.source, model.revision)
        self.info = EngineInfo(
            *shape, *runtime, lanes.guard.budget, backend.missing, computation, *prompts, *origin
        )

        # Given a list of whole texts, the tokenizers library uses all the cores by itself, so one thread of
        # ours is enough. But a document is cut one chunk at a time, so chunking needs several threads of our
        # own to use several cores.
        tokenizers = min(usable_cores(settings), MAX_ACTIVE_DOCUMENTS) if settings.overlong == "chunk" else 1
        self._lanes, self._caller = lanes, lanes.new_caller(preprocessor, tokenizers, urgent)

    def sibling(self, settings: ModelSettings, *, urgent: bool = False) -> "Engine[Any]":
        """Returns another engine that shares this engine's model and lanes, for a second stream.

        The two engines take turns on the lanes, unless one is `urgent` and goes first. They stop together.
        Only their chunking settings may differ.
        """
        return Engine(settings, *self._loaded, self._lanes, urgent)

    def use_query_prompt(self, prompt: str | None) -> None:
        """Replaces the prompt named "query" for later jobs. None restores the model's own prompt."""
        self._loaded[0].use_query_prompt(prompt)

    def use_cache(self, cache: VectorCache) -> None:
        """Makes this engine, but not its siblings, use the cache. Call this before `start`."""
        probe = self._caller.preprocessor.encode(KNOWN_GOOD) if self._may_run_own_code else None
        self._caller.cache = PieceCache(cache, namespace_of(*self._loaded, probe), self.info.dimensions)
        self._caller.backlog.lanes_may_tokenize = not cache.external

    @property
    def has_cache(self) -> bool:
        return self._caller.cache is not None

    def start(self, deliver: Callable[[Delivery[J]], None]) -> None:
        """Starts the threads, which call `deliver` with each group of finished jobs.

        If the engine fails, `deliver` is called once with the exception. Only the clients in client.py call
        this method.
        """
        self._lanes.start(self._caller, deliver)

    def submit(self, jobs: Sequence[J]) -> None:
        with self._lanes.changing_backlog():
            self._caller.backlog.submit(jobs)

    def discard(self, unwanted: Callable[[J], bool]) -> None:
        """Drops waiting jobs. A job that is being tokenized or run at this moment may still finish."""
        with self._lanes.changing_backlog():
            self._caller.backlog.discard(cast(Callable[[Job], bool], unwanted))

    def busy_seconds(self) -> float:
        """Returns how long the oldest running forward pass has taken so far, or 0 if none is running."""
        return self._lanes.guard.busy_seconds()

    def close(self) -> None:
        """Stops the threads and drops all unfinished work. A forward pass that hangs is abandoned."""
        self._lanes.close()
