"""Every store lists its documents, and names the document of each hit."""

import pytest

from tests.stores.test_contract import AWKWARD, put, store  # noqa: F401
from tests.support.results import deletion, result, vector_of

pytestmark = pytest.mark.xdist_group("stores")


def listed(ours, prefix=""):
    return {document_id for page in ours.document_ids(prefix) for document_id in page}


def test_documents_are_listed_by_prefix_and_named_in_hits(store):  # noqa: F811
    chunked = ["docs/a.md", "docs/é#1", "docs/" + "long/" * 500, "docs-old/a.md", AWKWARD]
    whole = ["docs/whole#0", "docs", "doc_/b", "Docs/b"]
    many = [f"many/{number}" for number in range(600)]
    with store.ours() as ours:
        put(ours, *(result(name, name, {"path": name}, chunked=True) for name in chunked))
        put(ours, *(result(name, name) for name in [*whole, "docs/gone"]))
        put(ours, deletion("docs/gone"))
        hits = ours.search(vector_of("q"), 20, [])
        expected = {f"{name}#0": name for name in chunked} | {name: name for name in whole}
        assert {hit.id: hit.document_id for hit in hits} == expected
        put(ours, *(result(name, name) for name in many))
        for prefix in ["", "docs/", "doc_/", "docs/a.md#", "%", "many/", AWKWARD[:-1]]:
            assert listed(ours, prefix) == {
                name for name in chunked + whole + many if name.startswith(prefix)
            }
        found = ours.metadata([*expected, "docs/gone", "absent"])
        assert dict(found) == {name: {"path": name} for name in chunked} | dict.fromkeys(whole)
