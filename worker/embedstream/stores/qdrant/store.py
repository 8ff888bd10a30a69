"""A store in a Qdrant collection. checkpoint.py explains how the checkpoint is saved.

Qdrant has no transactions. A write sends the rows first and updates the checkpoint last, so a crash in
between only repeats work. But the rows cannot be made conditional on the checkpoint, and a write can arrive
late: its sink may have frozen and been replaced, or its request may have timed out and been repeated. Fencing
keeps such a write from replacing newer rows:

1. Before its first write, a writer makes a claim by compare-and-set on the checkpoint. The claim has a fence,
   a number that is higher than that of every earlier claim. If another writer has made a claim since then,
   the writer claims again. It also claims again whenever it is not sure that its own last write succeeded.
2. Each point records the fence under which it was written, and each upsert is conditional: Qdrant skips a
   point that has a higher fence.
3. A conditional upsert always inserts a point that is absent. A late write could thus bring back a deleted
   row. So a delete does not remove the point, but leaves a marker (see points.py).

A late write can still change a point that no newer writer has written. That is harmless: the point is only
ahead of the checkpoint, and the sink that has taken over will read and apply the same results later.
"""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson
from qdrant_client import models

from embedstream.config.settings import StoreSettings
from embedstream.engine.jobs import Vectors
from embedstream.messages.versions import DELETE_MARKER_SECONDS
from embedstream.stores.aliases import refuse_chain
from embedstream.stores.base import (
    SWEEP_SECONDS,
    Checkpoint,
    Hit,
    IndexState,
    ResultTooLarge,
    StoreUnavailable,
    foreign_collection_error,
)
from embedstream.stores.conditions import MetadataFilter
from embedstream.stores.payloads import hit_of
from embedstream.stores.qdrant import aliases, index, points
from embedstream.stores.qdrant import checkpoint as checkpoints
from embedstream.stores.qdrant.checkpoint import CheckpointCopies, Claim
from embedstream.stores.qdrant.collection import Collection
from embedstream.stores.qdrant.connection import Forbidden, NotFound
from embedstream.stores.rows import IndexRow, StoredRow, Writes

log = logging.getLogger(__name__)

CONFIG_CACHE_SECONDS = 5  # how long we rely on a collection's configuration after reading it
REPLICA_CHECK_SECONDS = 30  # how often a writer compares the replicas
REPLICA_LAG_SECONDS = 2.0  # how long another writer's update may take to reach every replica
_HIT_FIELDS = ["id", "document_id", "text", "metadata"]
_HAS_VECTOR = models.Filter(must=[models.HasVectorCondition(has_vector="")])


class QdrantStore:
    def __init__(self, settings: StoreSettings) -> None:
        self.name = f"the collection {settings.collection} at {settings.store_address}"
        self._collection = Collection(settings.store, settings.collection, self.name)
        self._settings, self.batch_rows = settings, self._collection.batch_rows
        self._config_loaded_at = self._next_sweep_at = -math.inf
        self._next_replica_check_at = math.inf  # A reader never checks. `prepare` starts the checks.
        self._may_label = True
        self._claim: Claim | None = None  # our claim, if the last write under it is known to have succeeded
        # The highest fence on any point that we have read. After a restore, a point can have a higher fence
        # than the checkpoint, and Qdrant would silently skip our upserts of that point.
        self._highest_fence = 0

    def checkpoint(self) -> Checkpoint | None:
        return copies.checkpoint if (copies := self._read()) else None

    def prepare(self) -> None:
        self._config_loaded_at = self._next_replica_check_at = -math.inf
        if not (copies := self._read()):
            return
        checkpoint = copies.checkpoint
        had_format_1 = checkpoints.has_format_1_checkpoint(self._collection.metadata)
        is_labeled = self._label(checkpoint)
        self._collection.create_indexes()
        if not copies.terms:
            # Earlier releases kept the position in the collection's metadata (format 1). Restoring a snapshot
            # does not reset the metadata, so a position that stays there could later be ahead of the restored
            # rows. `_label` has just tried to replace that position with the label, which has no offsets. If
            # `_label` succeeded, the position is gone from the metadata and cannot mislead a later sink, so
            # we resume from the position that we read. If our API key may not change the metadata, we
            # distrust the position and apply the whole output again.
            if had_format_1 and not is_labeled:
                checkpoint = checkpoint.at_start()
            if not checkpoint.position.positions and not self.is_empty():
                log.warning(
                    "The position of %s is unknown. The output is applied again from its start.", self.name
                )
            self._write_copies(checkpoint, copies.claim)

    def is_empty(self, ignoring: Sequence[str] = ()) -> bool:
        ignored = {str(points.key_of(row_id)) for row_id in ignoring}
        pages = self._collection.scroll(len(ignored) + 1, scroll_filter=_HAS_VECTOR, with_payload=False)
        return all(str(point.id) in ignored for page in pages for point in page)

    def create(self, checkpoint: Checkpoint) -> None:
        if not self._load_config():
            self._collection.create(checkpoint.dimensions)
            index.defer(self._collection, max_rows=0, is_new=True)
        if not self._read():
            self._collection.check_shape(checkpoint.dimensions)
            self._collection.create_indexes()
            self._write_copies(checkpoint, Claim())
            self._label(checkpoint)

    def index_state(self, dimensions: int) -> IndexState:
        return index.state(self._collection)

    def defer_index(self, max_rows: int) -> bool:
        return index.defer(self._collection, max_rows)

    def build_index(self, dimensions: int) -> IndexState:
        with contextlib.closing(QdrantStore(self._settings)) as other:
            return index.build(other._collection, self.name)

    def check_can_write(self, dimensions: int) -> None:
        if self._load_config():
            self._collection.check_shape(dimensions)
            # No point has this id, so the delete only shows whether the API key may write.
            absent = models.PointIdsList(points=[f"{checkpoints.ID_PREFIX}{'f' * 12}"])
            self._collection.update([[models.DeleteOperation(delete=absent)]])

    def encode_ahead(self, rows: Iterable[IndexRow]) -> None:
        """Does nothing. `write` encodes each row."""

    def write(self, writes: Writes, before: Checkpoint, after: Checkpoint) -> bool:
        copies = self._read()
        if not copies or not copies.terms or copies.checkpoint.version_token != before.version_token:
            return False
        if before.filled and self.is_empty():
            return False
        claim, self._claim = self._claim, None
        is_at_start = not before.position.positions
        if claim is None or claim != copies.claim or claim.fence < self._highest_fence or is_at_start:
            claim = copies.claim.next(self._highest_fence, forget_versions=is_at_start)
            self._collection.update([[copies.compare_and_set(before, claim, len(self._copy_ids))]])
            if not (copies := self._read_if_saved(before, claim)):
                return False
        unfenced = models.Filter(
            must_not=[models.FieldCondition(key=points.FENCE, range=models.Range(gt=claim.fence))]
        )
        batches = points.split_into_requests(self._points_of(writes, claim.fence), self.batch_rows)
        requests = [[_upsert(batch, unfenced)] for batch in batches] or [[]]
        requests[-1].append(copies.compare_and_set(after, claim, len(self._copy_ids)))
        self._collection.update(requests)
        if not self._read_if_saved(after, claim):
            return False
        self._claim = claim
        # The label of a new collection cannot say yet when the output began. If the copies were lost then,
        # the sink could not tell that the output still holds its deletes, and would stop.
        if after.position.began_ms != before.position.began_ms:
            self._label(after)
        if time.monotonic() >= self._next_sweep_at and not self._sweep():
            self._next_sweep_at = time.monotonic() + SWEEP_SECONDS
        return True

    def versions(self, ids: Sequence[str], *, of_edited_rows: bool = False) -> dict[str, str]:
        if (since := self._versions_since()) is None:
            return {}
        keys = [points.key_of(row_id) for row_id in ids]
        found = self._collection.retrieve(keys, with_payload=[points.VERSION, points.FENCE])
        self._highest_fence = max([self._highest_fence, *map(points.fence_of, found)])
        by_key = {str(point.id): points.version_of(point, since) for point in found}
        return {
            row_id: saved for row_id, key in zip(ids, keys, strict=True) if (saved := by_key.get(str(key)))
        }

    def scan_versions(self, *, of_edited_rows: bool = False) -> Iterator[dict[str, str]]:
        if (since := self._versions_since()) is not None:
            for page in self._collection.scroll(with_payload=["id", points.VERSION, points.FENCE]):
                yield {
                    points.id_of(point): saved for point in page if (saved := points.version_of(point, since))
                }

    def scan(self) -> Iterator[list[StoredRow]]:
        if self._load_config():
            yield from map(points.stored_rows, self._collection.scroll(with_vectors=True))

    def fetch(self, ids: Sequence[str]) -> list[StoredRow]:
        keys = list(dict.fromkeys(map(points.key_of, ids)))
        return points.stored_rows(self._collection.retrieve(keys, with_vectors=True))

    def document_ids(self, prefix: str = "") -> Iterator[list[str]]:
        # Qdrant cannot filter by a prefix without a text index, so we read every point's document id.
        for page in self._collection.scroll(with_payload=["document_id"]):
            ids = (points.document_id_of(point) for point in page)
            yield list(dict.fromkeys(each for each in ids if each is not None and each.startswith(prefix)))

    def metadata(self, ids: Sequence[str]) -> Iterator[tuple[str, Any]]:
        keys = list(dict.fromkeys(map(points.key_of, ids)))
        for point in self._collection.retrieve(keys, with_payload=["document_id", "metadata"]):
            if (document_id := points.document_id_of(point)) is not None:
                yield document_id, (point.payload or {}).get("metadata")

    def as_stored(self, row: IndexRow) -> StoredRow:
        return points.as_stored(row)

    def stored_id(self, row_id: str) -> str:
        return points.stored_id(row_id)

    def search(
        self, vector: Vectors, top: int, where: Sequence[MetadataFilter], max_bytes: int | None = None
    ) -> list[Hit]:
        filters: list[Any] = [
            models.FieldCondition(key="terms", match=models.MatchAny(any=c.terms)) for c in where
        ]
        with self._collection.connection.client(max_bytes) as client:
            found = client.query_points(
                self._collection.name,
                vector.tolist(),
                query_filter=models.Filter(must=filters) if filters else None,
                limit=top,
                with_payload=_HIT_FIELDS,
            ).points
        if self._collection.connection.is_folder and max_bytes is not None:
            _check_size(found, max_bytes)
        return [hit_of(point.payload or {}, point.score) for point in found]

    def alias_target(self) -> str | None:
        return aliases.read(self._collection.connection, self._collection.name)

    def point_alias(self, alias: str, expected: str | None) -> bool:
        refuse_chain(self)
        return aliases.point(self._collection.connection, alias, expected)

    def close(self) -> None:
        self._collection.connection.close()
        self._config_loaded_at = -math.inf

    @property
    def _copy_ids(self) -> list[str]:
        return checkpoints.copy_ids(self._collection.shards)

    def _points_of(self, writes: Writes, fence: int) -> Iterator[points.SizedPoint]:
        rows = [points.row_point(row, writes.versions.get(row.id), fence) for row in writes.rows]
        # If a point's payload has lost its id, `verify` sees an extra point to delete and a missing row to
        # write, although both are the same point. Writing the row restores the id and fixes both. So we skip
        # the delete if the point has its id again, or gets it in this write.
        unnamed = [row_id for row_id in writes.deletes if points.is_named_by_point(row_id)]
        found = self._collection.retrieve(list(map(points.key_of, unnamed)), with_payload=["id"])
        mended = {point.id for point in found if points.id_of(point) not in unnamed}
        mended.update(point.id for point, _ in rows)
        markers = (points.marker(row_id, writes.versions.get(row_id), fence) for row_id in writes.deletes)
        yield from (marker for marker in markers if marker[0].id not in mended)
        yield from rows

    def _sweep(self) -> bool:
        """Removes one batch of expired markers, and returns whether there may be more."""
        before = models.Range(lt=time.time() - DELETE_MARKER_SECONDS)
        expired = models.FieldCondition(key=points.DELETED_AT, range=before)
        options = {"scroll_filter": models.Filter(must=[expired]), "with_payload": False}
        if ids := [point.id for point in next(self._collection.scroll(self.batch_rows, **options))]:
            # The filter is checked again, because another writer may have replaced a marker with a row.
            chosen = models.Filter(must=[models.HasIdCondition(has_id=ids), expired])
            self._collection.update([[models.DeleteOperation(delete=models.FilterSelector(filter=chosen))]])
        return bool(ids)

    def _versions_since(self) -> int | None:
        """Returns the lowest fence whose versions we trust, or None if the collection has no versions."""
        if self._claim:
            return self._claim.versions_since
        return copies.claim.versions_since if (copies := self._read()) else None

    def _read(self) -> CheckpointCopies | None:
        """Reads the checkpoint's copies, or falls back to the metadata. Returns None for a new collection.

        This takes one request if the cached configuration is fresh and no copy is missing.
        """
        if time.monotonic() - self._config_loaded_at < CONFIG_CACHE_SECONDS:
            with contextlib.suppress(NotFound):
                if (copies := self._read_copies()) and copies.terms:
                    return copies
        if not self._load_config():
            return None
        self._collection.check_shape(None)
        copies = self._read_copies()
        if copies and copies.terms and self._replicas_differ(copies):
            return CheckpointCopies(copies.checkpoint.at_start(), copies.claim)
        if not copies and (checkpoint := checkpoints.from_metadata(self._collection.metadata, self.name)):
            copies = CheckpointCopies(checkpoint)
        # Another sink may have created the copies and its first rows since we read the copies.
        if not copies and not self.is_empty() and not (copies := self._read_copies()):
            raise foreign_collection_error(self.name)
        self._collection.check_shape(copies.checkpoint.dimensions if copies else None)
        self._config_loaded_at = time.monotonic()
        return copies

    def _read_if_saved(self, checkpoint: Checkpoint, claim: Claim) -> CheckpointCopies | None:
        copies = self._read()
        is_saved = copies and copies.terms and (copies.checkpoint, copies.claim) == (checkpoint, claim)
        return copies if is_saved else None

    def _read_copies(self, **options: Any) -> CheckpointCopies | None:
        found = self._collection.retrieve(self._copy_ids, with_payload=checkpoints.PAYLOAD_FIELDS, **options)
        payloads = [point.payload or {} for point in found]
        return checkpoints.from_copies(payloads, len(self._copy_ids), self.name) if found else None

    def _replicas_differ(self, copies: CheckpointCopies) -> bool:
        """Returns whether any replica's checkpoint copies differ from `copies`.

        They can differ after only one replica has been restored.

        A read with the consistency "all" returns only the points that are equal on all replicas. Such a read
        fails while a replica is down, and we then try again later.
        """
        if self._collection.replicas == 1 or time.monotonic() < self._next_replica_check_at:
            return False
        with contextlib.suppress(StoreUnavailable):
            for wait_seconds in (0, REPLICA_LAG_SECONDS):
                time.sleep(wait_seconds)
                agreed = self._read_copies(consistency=models.ReadConsistencyType.ALL)
                # Stop if the replicas agree, or if the copies have changed because another sink is writing.
                if (agreed and agreed.terms) or self._read_copies() != copies:
                    break
            else:
                return True
        self._next_replica_check_at = time.monotonic() + REPLICA_CHECK_SECONDS
        return False

    def _write_copies(self, checkpoint: Checkpoint, claim: Claim) -> None:
        """Writes all checkpoint copies. Their claim has no owner, so the next writer makes a new claim."""
        if not checkpoint.position.positions:  # The lost copies may have had a higher fence than `claim`.
            for page in self._collection.scroll(with_payload=[points.FENCE]):
                claim = claim._replace(fence=max([claim.fence, *map(points.fence_of, page)]))
        copies = checkpoints.new_copies(checkpoint, claim._replace(owner=""), self._copy_ids)
        batches = points.split_into_requests(((point, 0) for point in copies), self.batch_rows)
        self._collection.update([_upsert(batch)] for batch in batches)

    def _label(self, checkpoint: Checkpoint) -> bool:
        """Writes the label (see checkpoint.py) if needed, and returns whether the collection has the label.

        Qdrant can refuse the write if our API key has access only to this collection. We then stop trying.
        """
        collection, label = self._collection, checkpoint.at_start().encode()
        if self._may_label and collection.metadata.get(checkpoints.KEY) != label:
            try:
                collection.configure(metadata={checkpoints.KEY: label})
            except Forbidden:
                self._may_label = False
        return collection.metadata.get(checkpoints.KEY) == label

    def _load_config(self) -> bool:
        self._config_loaded_at = -math.inf
        exists = self._collection.load() is not None
        self.batch_rows = self._collection.batch_rows
        return exists


def _upsert(
    batch: list[models.PointStruct], condition: models.Filter | None = None
) -> models.UpdateOperation:
    return models.UpsertOperation(upsert=models.PointsList(points=batch, update_filter=condition))


def _check_size(found: list[models.ScoredPoint], max_bytes: int) -> None:
    """Applies the size limit to a search of a local folder (qdrant:///folder).

    With a folder, qdrant-client runs the search in this process, so there is no HTTP response to measure. All
    points are in memory anyway, so measuring them after the search is soon enough.
    """
    size = 0
    for point in found:
        if (size := size + len(orjson.dumps(point.payload))) > max_bytes:
            raise ResultTooLarge(max_bytes)
