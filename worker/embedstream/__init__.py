"""Texts in from Kafka or Redis Streams, checked vectors out.

    from embedstream import Embedder
    with Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        vectors = embedder.embed(["a first text", "a second one"])

`decode_result(data)["vector"]` reads what a worker published.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from embedstream.errors import EmbedstreamError

__all__ = ["Embedder", "EmbedstreamError", "decode_result"]

if TYPE_CHECKING:
    from embedstream.embedder import Embedder
    from embedstream.messages.results import decode_result
else:
    # Every command imports this module, so NumPy and the rest wait until they are asked for.
    _HOMES = {"Embedder": "embedstream.embedder", "decode_result": "embedstream.messages.results"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'embedstream' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]
