"""Send texts to a Redis stream: python redis_producer.py redis://localhost:6379 [STREAM]"""

import json
import sys

import redis

DOCUMENTS = {
    "doc-1": "The refund has not arrived yet.",
    "doc-2": "Let the dough rise in a warm place.",
    "doc-3": "This one is deleted again below.",
}


def main(url, stream="texts"):
    with redis.Redis.from_url(url) as client:
        for document_id, text in DOCUMENTS.items():
            client.xadd(stream, {"id": document_id, "text": text, "metadata": json.dumps({"tenant": 3})})
        client.xadd(stream, {"id": "doc-3", "deleted": "true"})


if __name__ == "__main__":
    main(*sys.argv[1:])
