"""A collection that a release's sink filled is put back in a real store, and today's code goes on with it."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest

from embedstream.config.settings import StoreSettings
from embedstream.stores import make_store
from embedstream.stores.conditions import MetadataFilter
from tests.release import indexing, recordings
from tests.release.commands import run_here
from tests.release.results import index_of
from tests.release.stores import messages_in, store_of, with_identities
from tests.release.stories import SMALL_VECTORS, TIDES, Names
from tests.support.results import deletion

pytestmark = pytest.mark.parametrize("release", recordings.releases_with("redis-into-postgres"))


@pytest.fixture
def name(outside, collection_copier):
    return f"{outside.kind}-into-{collection_copier.kind}"


def search(copier, names):
    flags = ["--store", copier.url, "--output", names.output, *SMALL_VECTORS]
    return run_here("search", TIDES, "--json", "--top", 100, *flags).json


def by_id(hits):
    """Hits with equal scores may come in any order, and a later release may add fields."""
    return {hit["id"]: [hit["text"], hit["metadata"]] for hit in hits}


def test_the_collection_is_searched_and_the_sink_resumes_from_its_checkpoint(
    release, name, outside, collection_copier, start_worker
):
    recorded, names = recordings.load(release, name), Names(f"{release}-{name}")
    collection, results = indexing.collection_of(names), messages_in(recorded["output"])
    identities = store_of(outside).restore({names.output: recorded["output"]})
    collection_copier.restore(collection, with_identities(recorded["collection"], identities))

    hits = search(collection_copier, names)
    assert by_id(hits) == by_id(recorded["hits"])
    assert [hit["score"] for hit in hits] == pytest.approx(
        [hit["score"] for hit in recorded["hits"]], abs=1e-4
    )

    indexed = index_of(results)
    nul = "\ufffd" if collection_copier.kind == "postgres" else "\0"  # PostgreSQL cannot store NUL.
    assert {hit["id"]: hit["document_id"] for hit in hits}.items() <= {
        (row_id.replace("\0", nul), row.get("document_id", row_id).replace("\0", nul))
        for row_id, row in indexed.items()
    }

    nearest = np.float32(indexed[hits[0]["id"]]["vector"])
    settings = StoreSettings(store=collection_copier.url, collection=collection)
    with contextlib.closing(make_store(settings)) as store:
        for where, ids in recorded["filtered hits"].items():
            found = store.search(nearest, 100, [MetadataFilter.parse(where, ["metadata"])])
            assert sorted(hit.id for hit in found) == sorted(ids), where

    assert indexing.sink(start_worker, outside, names, collection_copier) == (0, 0)
    removed, edited = (
        next(each for each in results if each.key.startswith(key)) for key in (b"nul", b"tides")
    )
    later = [
        replace(deletion(removed.key.decode(), outside.kind), partition=removed.partition),
        replace(edited, value=edited.value.replace(b'"fr"', b'"de"'), headers=()),
    ]
    outside.send(names.output, later)
    assert indexing.sink(start_worker, outside, names, collection_copier) == (1, 1)
    kept = [hit for hit in hits if not hit["id"].startswith("nul")]
    assert len(kept) == len(hits) - 1
    next(hit for hit in kept if hit["id"].startswith("tides"))["metadata"]["lang"] = "de"
    assert by_id(search(collection_copier, names)) == by_id(kept)


def test_the_same_results_give_the_same_keys_fields_and_term_hashes(
    release, name, outside, collection_copier, start_worker
):
    recorded, names = recordings.load(release, name), Names.fresh()
    store_of(outside).restore({names.output: recorded["output"]})
    indexing.sink(start_worker, outside, names, collection_copier)
    rows = collection_copier.rows(indexing.collection_of(names))
    if collection_copier.kind == "qdrant":  # the checkpoint has moved from the metadata to a point
        assert rows.pop("ffffffff-ffff-ffff-ffff-000000000000")["vector"] == {}
        rows = {key: row for key, row in rows.items() if "deleted_at" not in row["fields"]}
        for row in rows.values():  # A point now also has these two fields.
            del row["fields"]["version"], row["fields"]["fence"]
    if collection_copier.kind == "redis":  # A few payloads now also end with a stamp.
        for row in rows.values():
            row["fields"] = re.sub(r',"stamp":"[^"]*"}$', "}", row["fields"])
    assert rows == {
        key: row | {"vector": pytest.approx(row["vector"], abs=1e-6)}
        for key, row in recorded["collection"]["rows"].items()
    }
