"""Decides which of one caller's pieces need the model.

A piece is looked up twice. A tokenizer thread looks everywhere, before the piece joins the batcher. A lane
looks again in memory just before the forward pass, since an equal piece may have been embedded meanwhile, as
happens after two quick edits of one document. If an equal piece is in a forward pass right now, the piece
shares that pass's verdict.
"""

import threading
from collections.abc import Sequence

from embedstream.engine.cache.entries import key_of
from embedstream.engine.cache.vectors import VectorCache
from embedstream.engine.jobs import Vectors
from embedstream.engine.pieces import Piece
from embedstream.errors import BadMessage
from embedstream.telemetry import metrics

Results = list[tuple[Piece, Vectors | BadMessage]]


class PieceCache:
    def __init__(self, cache: VectorCache, namespace: bytes, dimensions: int) -> None:
        self._cache, self._namespace, self._dimensions = cache, namespace, dimensions
        self._lock = threading.Lock()
        self._running: dict[bytes, list[Piece]] = {}  # for each key in a forward pass, the pieces that wait

    def look_up(self, pieces: Sequence[Piece]) -> Results:
        """Gives the pieces their keys, and returns the hits. This call may wait for the external storage."""
        for piece in pieces:
            if not piece.job.is_query:
                piece.key = key_of(self._namespace, piece.tokens)
        return self._hits(pieces, may_wait=True)

    def claim(self, batch: Sequence[Piece]) -> tuple[list[Piece], Results]:
        """Returns the pieces that the lane must embed and pass to `finish`, and the hits."""
        with self._lock:
            hits = self._hits(batch, may_wait=False)
            misses = shared = 0
            for piece in batch:
                if not piece.key or piece.is_cached:
                    continue
                if piece.key in self._running:
                    self._running[piece.key].append(piece)
                    piece.is_cached, shared = True, shared + 1
                else:
                    self._running[piece.key], misses = [], misses + 1
        metrics.CACHE_MISSES.inc(misses)
        if shared:
            metrics.CACHE_HITS.inc(shared)
        return [piece for piece in batch if not piece.is_cached], hits

    def finish(self, results: Results) -> Results:
        """Caches the vectors of claimed pieces. Returns the results of the pieces that waited for them."""
        keyed = {piece.key: verdict for piece, verdict in results if piece.key}
        self._cache.put({key: each for key, each in keyed.items() if not isinstance(each, BadMessage)})
        with self._lock:
            return [(piece, verdict) for key, verdict in keyed.items() for piece in self._running.pop(key)]

    def _hits(self, pieces: Sequence[Piece], may_wait: bool) -> Results:
        keys = [piece.key for piece in pieces if piece.key]
        if not (vectors := self._cache.get(keys, self._dimensions, may_wait=may_wait)):
            return []
        hits: Results = [(piece, vectors[piece.key]) for piece in pieces if piece.key in vectors]
        for piece, _ in hits:
            piece.is_cached = True
        metrics.CACHE_HITS.inc(len(hits))
        return hits
