"""Each store as its users see it, through its own client, so that one test can run on all."""

import contextlib
import json
import os
import subprocess
import uuid
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import psycopg
import pytest
import redis
from psycopg import sql

from embedstream.config.settings import StoreSettings
from embedstream.stores import make_store
from tests.support.kafka_cluster import require
from tests.support.postgres_server import STORES, PostgresServer
from tests.support.qdrant_stand_in import QdrantStandIn
from tests.support.redis_server import RedisServer

QDRANT_SERVER = os.environ.get("TEST_QDRANT")  # such as qdrant://127.0.0.1:6333
KINDS = ["postgres", "vector_set", "qdrant", *["qdrant_server"] * bool(QDRANT_SERVER)]


def redis_8(config=()):
    require(program := str(STORES / "bin" / "redis-server"))
    return RedisServer(config, program=program)


@dataclass
class StoreOutside:
    """A store as its own client sees it. `ours` opens the same store through embedstream.

    `rows` returns each id's document_id, chunk, text, metadata and vector. It is empty with no collection.
    """

    url: str
    collection: str

    @property
    def flags(self):
        return ["--store", self.url, "--collection", self.collection]

    def ours(self):
        return contextlib.closing(make_store(StoreSettings(store=self.url, collection=self.collection)))


class PostgresOutside(StoreOutside):
    kind = "postgres"

    def run(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(sql.SQL(statement).format(sql.Identifier(self.collection)))
            return cursor.fetchall() if cursor.description else None

    def dump(self, *flags):
        return subprocess.check_output([STORES / "bin" / "pg_dump", "--format=custom", *flags, self.url])

    def restore(self, dump, *flags, single_transaction=True):
        mode = "--single-transaction" if single_transaction else "--exit-on-error"
        command = [STORES / "bin" / "pg_restore", mode, "--dbname", self.url, *flags]
        subprocess.run(command, input=dump, check=True)

    def rows(self):
        with contextlib.suppress(psycopg.errors.UndefinedTable):
            found = self.run("SELECT id, document_id, chunk, text, metadata::text, embedding::text FROM {}")
            return {
                name: _row(document_id, chunk, text, _exactly(metadata or "null"), json.loads(vector))
                for name, document_id, chunk, text, metadata, vector in found
            }
        return {}

    def vector_indexes(self):
        """Returns whether each HNSW index of the table is valid."""
        found = self.run(
            "SELECT indisvalid FROM pg_index WHERE indrelid = to_regclass('{}') "
            "AND pg_get_indexdef(indexrelid) ~ 'USING hnsw'"
        )
        return [is_valid for (is_valid,) in found]

    @contextlib.contextmanager
    def delaying_builds(self):
        """Holds an old snapshot, for which a concurrent index build waits before it ends."""
        with psycopg.connect(self.url) as connection:
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute("SELECT 1")
            yield

    def empty(self):
        self.run("TRUNCATE {}")

    def remove(self):
        self.run("DROP TABLE {}")

    def fill_by_hand(self):
        self.run("CREATE EXTENSION IF NOT EXISTS vector")
        columns = (
            "id text PRIMARY KEY, document_id text, chunk int, text text, metadata jsonb, embedding vector(4)"
        )
        self.run(
            f"CREATE TABLE {{0}} ({columns}); INSERT INTO {{0}} (id, embedding) VALUES ('x', '[1,0,0,0]')"
        )

    def make_another_shape(self):
        self.run("CREATE TABLE {} (id bigint PRIMARY KEY, content text)")


class VectorSetOutside(StoreOutside):
    kind = "redis"

    def run(self, *command):
        with redis.Redis.from_url(self.url, protocol=2) as client:
            return client.execute_command(*command)

    def rows(self):
        script = """local found = {}
        for _, name in ipairs(redis.call('VRANDMEMBER', KEYS[1], 1000000000)) do
          found[#found + 1] = {name, redis.call('VGETATTR', KEYS[1], name), redis.call('VEMB', KEYS[1], name)}
        end
        return found"""
        found = self.run("EVAL", script, 1, self.collection)
        return {
            name.decode(): _from(_exactly(payload), list(map(float, vector)))
            for name, payload, vector in found
        }

    def empty(self):
        self.run("DEL", self.collection)

    def remove(self):
        self.run("DEL", self.collection, f"{self.collection}.bookmark", f"{self.collection}.versions")

    def fill_by_hand(self):
        self.run("VADD", self.collection, "VALUES", 4, 1, 0, 0, 0, "x")

    def make_another_shape(self):
        self.run("XADD", self.collection, "*", "text", "A stream")


class QdrantOutside(StoreOutside):
    kind = "qdrant"

    def client(self):
        from qdrant_client import QdrantClient

        if self.url.startswith("qdrant:///"):
            return contextlib.closing(QdrantClient(path=self.url.removeprefix("qdrant://")))
        return contextlib.closing(
            QdrantClient(self.url.replace("qdrant", "http", 1), check_compatibility=False)
        )

    def rows(self):
        with self.client() as client:
            if not client.collection_exists(self.collection):
                return {}
            points, _ = client.scroll(self.collection, limit=1_000_000, with_vectors=True)
        return {
            point.payload["id"]: _from(_exactly(json.dumps(point.payload)), point.vector)
            for point in points
            if point.vector  # The others are the checkpoint and the markers of deletes.
        }

    def empty(self):
        from qdrant_client import models

        with self.client() as client:
            client.delete(self.collection, models.Filter())

    def remove(self):
        with self.client() as client:
            client.delete_collection(self.collection)

    def fill_by_hand(self):
        from qdrant_client import models

        with self.client() as client:
            client.create_collection(self.collection, models.VectorParams(size=4, distance="Cosine"))
            client.upsert(self.collection, [models.PointStruct(id=1, vector=[1, 0, 0, 0])])

    def make_another_shape(self):
        from qdrant_client import models

        with self.client() as client:
            client.create_collection(self.collection, models.VectorParams(size=4, distance="Euclid"))


def _exactly(text):
    return json.loads(text, parse_float=Decimal)


def _from(payload, vector):
    return _row(*(payload[name] for name in ("document_id", "chunk", "text", "metadata")), vector)


def _row(document_id, chunk, text, metadata, vector):
    about = {"document_id": document_id, "chunk": chunk, "text": text, "metadata": metadata}
    return about | {"vector": np.array(vector, np.float32)}


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def redis_8_server():
    with redis_8() as server:
        yield server


@pytest.fixture
def collection():
    return f"rows_{uuid.uuid4().hex[:8]}"


@pytest.fixture
def postgres_store(postgres_server, collection):
    return PostgresOutside(postgres_server.url, collection)


@pytest.fixture
def vector_set_store(redis_8_server, collection):
    return VectorSetOutside(redis_8_server.url, collection)


@pytest.fixture
def qdrant_store(tmp_path, collection):
    return QdrantOutside(f"qdrant://{tmp_path}/qdrant", collection)


@pytest.fixture
def qdrant_stand_in():
    with QdrantStandIn() as server:
        yield server


@pytest.fixture
def qdrant_cluster_store(qdrant_stand_in, collection):
    return QdrantOutside(qdrant_stand_in.url, collection)


@pytest.fixture
def qdrant_server_store(collection):
    yield (store := QdrantOutside(QDRANT_SERVER, collection))
    store.remove()


@pytest.fixture(params=KINDS)
def store(request):
    return request.getfixturevalue(f"{request.param}_store")
