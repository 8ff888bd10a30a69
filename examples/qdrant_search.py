"""Apply results to a Qdrant collection, then search it. Needs `pip install qdrant-client`.

embedstream tail --broker redis://localhost:6379 --from-start --no-follow --json \\
    | python qdrant_search.py "where is my refund?"
"""

import argparse
import sys
import uuid
from contextlib import closing

from qdrant_client import QdrantClient, models

from embedstream import Embedder, decode_result

COLLECTION = "documents"


def apply(client, result):
    """Upsert or delete by id. A chunk has an id of its own, so chunks need nothing more."""
    point_id = str(uuid.uuid5(uuid.NAMESPACE_OID, result["id"]))  # Qdrant takes only integers and UUIDs
    exists = client.collection_exists(COLLECTION)
    if result.get("deleted"):
        if exists:
            client.delete(COLLECTION, models.PointIdsList(points=[point_id]))
        return
    vector = result.pop("vector")
    if not exists:
        client.create_collection(COLLECTION, models.VectorParams(size=len(vector), distance="Cosine"))
    client.upsert(COLLECTION, [models.PointStruct(id=point_id, vector=vector.tolist(), payload=result)])


def search(client, query, model, limit):
    with Embedder(model) as embedder:
        vector = embedder.embed([query])[0]
        fingerprint = embedder.fingerprint
    for point in client.query_points(COLLECTION, vector.tolist(), limit=limit).points:
        if point.payload["fingerprint"] != fingerprint:
            sys.exit("These vectors come from another model or other settings. Give the worker's --model.")
        text = f" {point.payload['text'][:70]!r}" if "text" in point.payload else ""
        print(f"{point.score:.2f} {point.payload['id']!r}{text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("query")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="the worker's")
    parser.add_argument("--path", help="folder to keep the collection in (default: memory)")
    parser.add_argument("--limit", type=int, default=5)
    arguments = parser.parse_args()

    # For a server, QdrantClient(url=...) is the only change.
    with closing(QdrantClient(path=arguments.path) if arguments.path else QdrantClient(":memory:")) as client:
        for line in () if sys.stdin.isatty() else sys.stdin.buffer:
            apply(client, decode_result(line))
        if not client.collection_exists(COLLECTION):
            sys.exit("There are no vectors to search. Pipe in the output of `embedstream tail --json`.")
        search(client, arguments.query, arguments.model, arguments.limit)


if __name__ == "__main__":
    main()
