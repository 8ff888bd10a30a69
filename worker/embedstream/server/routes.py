"""The handler of each route, which turns a validated request into a reply."""

import base64
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import orjson
from starlette.requests import Request
from starlette.responses import Response

from embedstream.engine.jobs import Embedding, EngineInfo
from embedstream.errors import SettingsError, StoreError
from embedstream.messages.encode import pack
from embedstream.server.follower import ModelFollower
from embedstream.server.pair import Pair
from embedstream.server.requests import MAX_TEXTS, EmbedRequest, RequestError, SearchRequest, read_search
from embedstream.stores.base import Hit, ResultTooLarge
from embedstream.stores.conditions import MetadataFilter

_FINGERPRINT_HEADER = "x-embedstream-fingerprint"


class Routes:
    def __init__(self, followers: Sequence[ModelFollower], *, truncates: bool, max_requests: int) -> None:
        """The routes other than /search use the model of the first follower."""
        self._first = followers[0]
        self._collections = {each.name: each for each in followers if each.has_store}
        self._truncates, self._max_requests = truncates, max_requests
        self._started_at = int(time.time())

    async def openai(self, http: Request, request: EmbedRequest) -> Response:
        with _pair_of(self._first).in_use() as pair:
            _refuse_other_model(pair, request.model)
            info, embeddings = pair.queries.info, await self._embed(pair, http, request)
        vectors: list[Any] = [each.vector for each in embeddings]
        if request.as_base64:
            vectors = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        tokens = sum(each.tokens for each in embeddings)
        reply = {
            "object": "list",
            "data": [
                {"object": "embedding", "index": n, "embedding": each} for n, each in enumerate(vectors)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return _reply(
            info, orjson.dumps(reply | _model_fields(info), option=orjson.OPT_SERIALIZE_NUMPY), embeddings
        )

    async def tei(self, http: Request, request: EmbedRequest) -> Response:
        with _pair_of(self._first).in_use() as pair:
            info, embeddings = pair.queries.info, await self._embed(pair, http, request)
        vectors = np.stack([each.vector for each in embeddings])
        if request.normalize is not None:
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
            if not request.normalize and np.allclose(lengths, 1, atol=1e-5):
                raise RequestError(400, "normalize cannot be false: this model's vectors have length 1.")
            vectors = vectors / lengths if request.normalize else vectors
        return _reply(info, orjson.dumps(vectors, option=orjson.OPT_SERIALIZE_NUMPY), embeddings)

    def read_search(self, fields: dict[str, Any]) -> SearchRequest:
        if not self._collections:
            raise RequestError(404, "This server has no store to search. Start it with --store.")
        return read_search(fields)

    async def search(self, http: Request, request: SearchRequest) -> Response:
        with _pair_of(self._follower_of(request.collection)).in_use() as pair:
            assert pair.searches
            used = pair.query_prompt.current
            reply = await self._search(pair, http, request)
            # The search has read the collection's manifest, which may record a new prompt for queries. If the
            # prompt has changed, we search again with the new prompt.
            pair.query_prompt.follow(pair.searches.manifest)
            return reply if pair.query_prompt.current == used else await self._search(pair, http, request)

    def _follower_of(self, collection: str | None) -> ModelFollower:
        if collection is None and len(self._collections) == 1:
            return self._first
        if collection not in self._collections:
            status = 400 if collection is None else 404
            raise RequestError(status, f"collection must be one of these: {', '.join(self._collections)}.")
        return self._collections[collection]

    async def _search(self, pair: Pair, http: Request, request: SearchRequest) -> Response:
        assert pair.searches
        info, [query] = pair.queries.info, await self._embed(pair, http, request)
        where = [
            MetadataFilter.of(path, value, pair.metadata_fields) for path, value in request.where.items()
        ]

        def serialize(hits: list[Hit]) -> bytes:
            return pack({"results": [hit._asdict() for hit in hits]} | _model_fields(info), "json")

        try:
            body = await pair.searches.search(info, query.vector, request.top, where, serialize)
        except SettingsError as error:
            raise RequestError(409, str(error)) from None
        except StoreError as error:
            raise RequestError(413 if isinstance(error, ResultTooLarge) else 503, str(error)) from None
        return _reply(info, body, [query])

    def models(self) -> Response:
        """Returns OpenAI's list of models."""
        info = _pair_of(self._first).queries.info
        return _reply(info, orjson.dumps({"object": "list", "data": [self._openai_model(info)]}))

    def model(self) -> Response:
        """Answers GET /v1/models/NAME with the model that we serve, whatever NAME is."""
        info = _pair_of(self._first).queries.info
        return _reply(info, orjson.dumps(self._openai_model(info)))

    def _openai_model(self, info: EngineInfo) -> dict[str, Any]:
        name = _model_fields(info)["model"]
        return {"id": name, "object": "model", "created": self._started_at, "owned_by": "embedstream"}

    def info(self) -> Response:
        """Returns the model's description and the server's limits, in TEI's format."""
        pair = _pair_of(self._first)
        info, pooling = (
            pair.queries.info,
            "+".join(pair.queries.pooling_modes).replace("lasttoken", "last_token"),
        )
        reply = {
            "model_id": _model_fields(info)["model"],
            "model_dtype": info.dtype,
            "model_type": {"embedding": {"pooling": pooling}},
            "max_concurrent_requests": self._max_requests,
            "max_input_length": info.max_tokens,
            "max_batch_tokens": info.max_batch_tokens,
            "max_client_batch_size": MAX_TEXTS,
            "auto_truncate": self._truncates,
            "tokenization_workers": 1,
            "version": version("embedstream"),
            "dimensions": info.dimensions,
            "fingerprint": info.fingerprint,
            "collection": pair.searches and pair.searches.collection,
        }
        return _reply(info, orjson.dumps(reply))

    async def _embed(self, pair: Pair, http: Request, request: EmbedRequest) -> list[Embedding]:
        info = pair.queries.info
        if request.dimensions not in (None, info.dimensions):
            raise RequestError(
                400, f"dimensions must be {info.dimensions}, the length of the model's vectors."
            )
        if http.headers.get(_FINGERPRINT_HEADER, info.fingerprint) != info.fingerprint:
            raise RequestError(409, f"The server's model has another fingerprint: {info.fingerprint}.")
        if pair.lacks_prompt and request.prompt_name is None:
            raise RequestError(
                409,
                "The documents' prompt was too long to be recorded in the collection. Give a prompt_name, or "
                "use a server that has the worker's settings and no --store.",
            )
        prompt_name = pair.query_prompt.resolve(request.prompt_name)
        embeddings = await pair.queries.embed(request.texts, prompt_name, http.is_disconnected)
        if not (self._truncates if request.truncate is None else request.truncate):
            for index in (index for index, each in enumerate(embeddings) if each.truncated):
                raise RequestError(413, f"Text {index} has more than {info.max_tokens} tokens.")
        return embeddings


def _pair_of(follower: ModelFollower) -> Pair:
    if follower.pair is None:
        raise RequestError(503, f"The server has no model yet: it is {follower.not_ready}.")
    return follower.pair


def _refuse_other_model(pair: Pair, name: str | None) -> None:
    """Keeps a caller that asks for one model from getting another model's vectors after a switch.

    OpenAI's clients must send some name, so only a hub id or a path counts as asking for a model.
    """
    if pair.is_alias and name and "/" in name and name != (ours := _model_fields(pair.queries.info)["model"]):
        raise RequestError(
            409,
            f"This server follows an alias, whose model is now {ours}. To accept any model, give the "
            "alias's name in the field `model`.",
        )


def _model_fields(info: EngineInfo) -> dict[str, str]:
    name = info.model.encode(errors="replace").decode()  # a folder's name need not be UTF-8
    return {"model": name, "fingerprint": info.fingerprint}


def _reply(info: EngineInfo, body: bytes, embeddings: Sequence[Embedding] = ()) -> Response:
    headers = {
        _FINGERPRINT_HEADER: info.fingerprint,
        "x-embedstream-truncated": str(sum(each.truncated for each in embeddings)),
    }
    return Response(body, headers=headers, media_type="application/json")
