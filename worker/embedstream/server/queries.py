"""Embeds the texts of HTTP requests. All requests share one engine, and so share its batches.

A large request is submitted to the engine in slices, one at a time. So a short query waits for at most one
slice of each large request. Also, if a client disconnects, the work on its request stops soon afterwards.
"""

from collections.abc import Awaitable, Callable

from embedstream.engine.client import AsyncClient
from embedstream.engine.core import Engine
from embedstream.engine.jobs import Embedding, Embeddings, Job
from embedstream.errors import BadMessage, Reason
from embedstream.server.requests import RequestError
from embedstream.telemetry import metrics

# A slice holds enough texts to give each lane about this many full batches.
BATCHES_PER_SLICE = 2
_CHARACTERS_PER_TOKEN = 4


class Queries:
    def __init__(self, engine: Engine[Job]) -> None:
        self.info, self.busy_seconds = engine.info, engine.busy_seconds
        self.pooling_modes = engine.pooling_modes
        self._client, self.close = AsyncClient(engine), engine.close
        self.failed = self._client.failed  # a future that raises the error that has stopped the engine

    async def embed(
        self, texts: list[str], prompt_name: str | None, is_disconnected: Callable[[], Awaitable[bool]]
    ) -> list[Embedding]:
        try:
            self._client.engine.prompt_for(prompt_name)
        except BadMessage as error:
            raise RequestError(400, f"prompt_name: {error.detail}.") from None
        embeddings: list[Embedding] = []
        while (start := len(embeddings)) < len(texts):
            if start and await is_disconnected():
                raise RequestError(499, "The client has disconnected.")
            part = texts[start : self._end_of_slice(texts, start)]
            for index, result in enumerate(await self._embed_slice(part, prompt_name), start):
                if isinstance(result, BadMessage):
                    status = 413 if result.reason is Reason.TOO_LONG else 422
                    raise RequestError(status, f"Text {index}: {result.detail}")
                embeddings += result
        metrics.TOKENS.inc(sum(each.tokens for each in embeddings))
        metrics.TRUNCATIONS.inc(sum(each.truncated for each in embeddings))
        return embeddings

    def _end_of_slice(self, texts: list[str], start: int) -> int:
        """Returns the end index of the slice that begins at `start`. Token counts are estimated."""
        tokens_left = BATCHES_PER_SLICE * self.info.lanes * self.info.max_batch_tokens
        for index in range(start, len(texts)):
            tokens_left -= min(2 + len(texts[index]) // _CHARACTERS_PER_TOKEN, self.info.max_tokens)
            if tokens_left <= 0:
                return index + 1
        return len(texts)

    async def _embed_slice(self, texts: list[str], prompt_name: str | None) -> list[Embeddings]:
        try:
            return await self._client.embed(texts, prompt_name)
        except BaseException as error:  # a panic in the tokenizer's Rust code is not an Exception
            if self.failed.done() and error is self.failed.exception():
                raise RequestError(503, "The model has failed, and the server is stopping.") from None
            raise
