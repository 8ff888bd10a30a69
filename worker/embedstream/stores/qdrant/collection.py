"""Reads a Qdrant collection's configuration, and reads and writes points within the collection's limits."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from qdrant_client import models

from embedstream.errors import SettingsError, StoreError
from embedstream.stores.base import PAGE_BYTES, PAGE_ROWS, ResultTooLarge, incompatible_collection_error
from embedstream.stores.qdrant.connection import Connection, Forbidden
from embedstream.stores.qdrant.points import DELETED_AT, PointId

MAX_BATCH_ROWS = 512
_FIRST_PAGE_POINTS = 256
# Qdrant forbids most of these characters in a collection's name. The rest would break our requests, because
# qdrant-client puts the name into the URL without escaping them.
_FORBIDDEN_IN_NAMES = frozenset('<>:"/\\|?*%#')
# Qdrant's strict mode allows filters only on indexed fields. That rule does not apply to the filter of a
# conditional upsert.
_INDEXES = {"terms": models.PayloadSchemaType.KEYWORD, DELETED_AT: models.PayloadSchemaType.INTEGER}


class Collection:
    def __init__(self, url: str, name: str, description: str) -> None:
        if (
            not name.isprintable()
            or _FORBIDDEN_IN_NAMES & set(name)
            or name in (".", "..")
            or len(name.encode()) > 255
        ):
            raise SettingsError(
                "Qdrant does not allow that name for a collection. Give another --collection."
            )
        self.name, self._description = name, description
        self.connection = Connection(url, name, description)
        # `load` sets the remaining attributes.
        self.batch_rows = MAX_BATCH_ROWS
        self.metadata: dict[str, Any] = {}
        self.shards = self.replicas = 1
        self._vectors: Any = None
        self._indexed: set[str] = set()
        self._limits = models.StrictModeConfigOutput()

    def load(self) -> models.CollectionInfo | None:
        """Reads the configuration, or returns None if the collection does not exist."""
        with self.connection.client() as client:
            if not client.collection_exists(self.name):
                return None
            found = client.get_collection(self.name)
        config, params = found.config, found.config.params
        if params.sharding_method == models.ShardingMethod.CUSTOM:
            raise incompatible_collection_error(self._description, "its points need a shard key")
        self._vectors, self._indexed = params.vectors, set(found.payload_schema)
        self.metadata = dict(config.metadata or {})
        self.shards, self.replicas = params.shard_number or 1, params.replication_factor or 1
        strict = config.strict_mode_config
        self._limits = limits = strict if strict and strict.enabled else models.StrictModeConfigOutput()
        self.batch_rows = min(
            filter(None, [MAX_BATCH_ROWS, limits.upsert_max_batchsize, limits.write_rate_limit])
        )
        return found

    def configure(self, **changes: Any) -> None:
        """Changes the configuration. Qdrant merges a change of `metadata` into the existing keys."""
        with self.connection.client() as client:
            client.update_collection(self.name, **changes)
        self.metadata |= changes.get("metadata", {})

    def create(self, dimensions: int) -> None:
        shape = models.VectorParams(size=dimensions, distance=models.Distance.COSINE)
        try:
            with self.connection.client() as client:
                client.create_collection(self.name, shape)
        except Forbidden:
            raise StoreError(
                f"This API key cannot create {self._description}.\nCreate it with vectors of size "
                f"{dimensions} and the distance Cosine, or give a key that manages the cluster."
            ) from None

    def check_shape(self, dimensions: int | None) -> None:
        vectors, name = self._vectors, self._description
        if not isinstance(vectors, models.VectorParams) or vectors.multivector_config:
            raise incompatible_collection_error(name, "its points do not have one unnamed vector each")
        if vectors.distance != models.Distance.COSINE or vectors.datatype == models.Datatype.UINT8:
            raise incompatible_collection_error(
                name, "it does not hold float vectors with the distance Cosine"
            )
        if dimensions and vectors.size != dimensions:
            raise incompatible_collection_error(
                name, f"its vectors have {vectors.size} dimensions, and not {dimensions}"
            )

    def create_indexes(self) -> None:
        if self.connection.is_folder:  # Local mode has no payload indexes.
            return
        with self.connection.client() as client:
            for field in sorted(_INDEXES.keys() - self._indexed):
                client.create_payload_index(self.name, field, _INDEXES[field])
                self._indexed.add(field)

    def update(self, requests: Iterable[list[models.UpdateOperation]]) -> None:
        # If Qdrant's rate limit stops a request halfway, we send the whole request again. Its first
        # operations could then use up the limit on every attempt, and its last operation would never run. So
        # under a rate limit, each operation gets its own request.
        if self._limits.write_rate_limit:
            requests = [[operation] for request in requests for operation in request]
        for request in requests:
            self.connection.update(request)

    def retrieve(self, ids: Sequence[PointId], **options: Any) -> list[models.Record]:
        with self.connection.client() as client:
            return [
                point
                for start in range(0, len(ids), PAGE_ROWS)
                for point in client.retrieve(self.name, ids[start : start + PAGE_ROWS], **options)
            ]

    def scroll(self, max_points: int = PAGE_ROWS, **options: Any) -> Iterator[list[models.Record]]:
        """Yields pages in the order of the points' ids.

        Qdrant cannot limit a page by its bytes. So we abandon a response that is too large, and ask again for
        fewer points.
        """
        max_points = min(max_points, self._limits.max_query_limit or max_points)
        limit, offset = min(max_points, _FIRST_PAGE_POINTS), None
        while True:
            try:
                with self.connection.client(PAGE_BYTES if limit > 1 else None) as client:
                    points, offset = client.scroll(self.name, limit=limit, offset=offset, **options)
            except ResultTooLarge:
                limit = max(1, limit // 4)
                continue
            if self.connection.received_bytes < PAGE_BYTES // 3:
                limit = min(max_points, 2 * limit)
            yield points
            if offset is None:
                return
