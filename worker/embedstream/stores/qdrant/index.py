"""Puts off a Qdrant collection's HNSW index during a first fill, as Qdrant's guide to bulk uploads advises.

With the HNSW parameter `m` set to 0, Qdrant builds no graph, and answers a search by reading every vector.
Once `m` is restored, Qdrant builds the graph in the background while writes go on.

The collection's metadata records our progress, so that the next sink can finish after a crash. The record is
`{"stage": "deferred", "m": 16}`, and its stage later becomes "building" and then "built". We write the record
before we set `m` to 0, and advance the record after we restore `m`. Only a collection that a sink has created
has the record, so we never change the index of the user's own collection.
"""

import logging

from qdrant_client import models

from embedstream.errors import StoreError
from embedstream.stores.base import IndexState
from embedstream.stores.qdrant.collection import Collection
from embedstream.stores.qdrant.connection import Forbidden

log = logging.getLogger(__name__)

KEY = "embedstream_index"
_STATES = {"deferred": IndexState.MISSING, "building": IndexState.BUILDING}
# Under steady writes, Qdrant may always be optimizing some segment, and the status is then never green.
_INDEXED_SHARE = 0.9


def state(collection: Collection) -> IndexState:
    """Returns the state as of the last `collection.load`."""
    return _STATES.get(collection.metadata.get(KEY, {}).get("stage"), IndexState.READY)


def defer(collection: Collection, max_rows: int, is_new: bool = False) -> bool:
    if collection.connection.is_folder or not (info := collection.load()):  # Local mode has no index.
        return False
    m = info.config.hnsw_config.m
    if not (m and (is_new or KEY in collection.metadata)) or (info.points_count or 0) > max_rows:
        return False
    try:
        _record(collection, "deferred", m)
    except Forbidden:
        return False
    collection.configure(hnsw_config=models.HnswConfigDiff(m=0))
    return True


def build(collection: Collection, store: str) -> IndexState:
    """Takes the next step, and returns the state. The caller should pause between calls."""
    if not (info := collection.load()) or state(collection) is IndexState.READY:
        return IndexState.READY
    m = collection.metadata[KEY]["m"]
    try:
        if state(collection) is IndexState.MISSING:
            log.info("Building the HNSW index of %s.", store)
            if not info.config.hnsw_config.m:  # Otherwise the user, or a sink that crashed, has set it.
                collection.configure(hnsw_config=models.HnswConfigDiff(m=m))
            _record(collection, "building", m)
            return IndexState.BUILDING
        if info.status == models.CollectionStatus.GREEN or _is_indexed(info):
            _record(collection, "built", m)
            return IndexState.READY
        if info.status == models.CollectionStatus.GREY:  # After a restart, the optimizers wait for an update.
            collection.configure(optimizers_config=models.OptimizersConfigDiff())
    except Forbidden:
        if info.config.hnsw_config.m:
            return IndexState.READY
        raise StoreError(
            f"This API key cannot turn on the HNSW index of {store}, so each search reads every vector.\n"
            f"Set the collection's hnsw_config.m to {m}, or give a key that manages the cluster."
        ) from None
    if info.status == models.CollectionStatus.RED:
        raise StoreError(f"Qdrant cannot build the HNSW index of {store}: {info.optimizer_status!s:.300}.")
    return IndexState.BUILDING


def _is_indexed(info: models.CollectionInfo) -> bool:
    return (info.indexed_vectors_count or 0) > _INDEXED_SHARE * (info.points_count or 0)


def _record(collection: Collection, stage: str, m: int) -> None:
    collection.configure(metadata={KEY: {"stage": stage, "m": m}})
