"""The vector cache's folder and Redis."""

import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import redis

from embedstream.config.parts import CacheSettings
from embedstream.config.settings import Settings
from embedstream.demo.server import PrivateRedis
from embedstream.engine.cache import external
from embedstream.engine.cache.external import EXPIRY_SECONDS, ExternalCache
from embedstream.engine.cache.folder import FolderStorage
from embedstream.engine.cache.redis import INDEX, RedisStorage
from embedstream.engine.cache.vectors import check_cache
from embedstream.errors import SettingsError
from tests.support.redis_server import RedisServer
from tests.support.worker import free_port, wait_until

MIB = 1 << 20


def entries(start, count=200):
    return {b"%32d" % number: b"%1552d" % number for number in range(start, start + count)}


def checked(place):
    return check_cache(Settings(vector_cache=str(place)).part(CacheSettings))


@pytest.fixture(scope="module")
def server():
    with PrivateRedis() as server:
        yield server


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.url, protocol=2) as client:
        client.config_set("maxmemory", 0)
        client.flushall()
        yield client


@pytest.fixture(params=["folder", "redis"])
def place(request, tmp_path):
    """Gives a function that opens a store of 1 MiB, and a function that measures the space that it takes."""
    if request.param == "folder":
        files = lambda: filter(os.path.isfile, tmp_path.rglob("*"))  # noqa: E731
        return lambda: closing(FolderStorage(str(tmp_path), MIB)), lambda: sum(map(os.path.getsize, files()))
    url, client = request.getfixturevalue("server").url, request.getfixturevalue("client")
    return lambda: closing(RedisStorage(url, MIB)), lambda: sum(map(client.memory_usage, client.keys()))


def test_a_store_keeps_its_newest_entries_within_its_limit(place):
    open_store, size = place
    with open_store() as writer, open_store() as reader:
        for start in range(0, 2000, 200):
            writer.put(entries(start))
            assert size() <= MIB
        assert size() > MIB / 2
        assert reader.get(list(entries(0) | entries(1800))) == entries(1800)
        writer.put(entries(5000, 2000))  # more than fits
        assert size() <= MIB


def test_expired_entries_are_removed(place, monkeypatch, request):
    (open_store, size), now = place, time.time()
    with open_store() as store:
        store.put(entries(0))
        if "redis" in request.node.name:
            client = request.getfixturevalue("client")
            assert all(0 < client.ttl(key) <= EXPIRY_SECONDS for key in client.keys())  # noqa: SIM118
            return
        monkeypatch.setattr(time, "time", lambda: now + EXPIRY_SECONDS + 60)
        assert store.get(list(entries(0))) == {}
        store.put({})
        assert size() < 100_000


def test_several_writers_can_share_a_store(place):
    open_store, _ = place

    def write(first):
        with open_store() as store:
            for start in range(first, first + 100, 10):
                for _ in range(60):  # A lock may time out on a busy machine.
                    with suppress(sqlite3.OperationalError):
                        store.put(entries(start, 10))
                        break

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, 400, 100)))
    with open_store() as store:
        assert store.get(list(entries(0, 400))) == entries(0, 400)


@pytest.mark.parametrize("damage", ["overwritten", "truncated", "deleted", "another table"])
def test_a_damaged_database_is_replaced(tmp_path, damage):
    with closing(FolderStorage(str(tmp_path), MIB)) as store:
        store.put(entries(0))
        [path] = tmp_path.glob("*/*")
        if damage == "overwritten":
            path.write_bytes(b"?" * 100_000)
        elif damage == "truncated":
            os.truncate(path, 70_000)
        elif damage == "deleted":
            path.unlink()
            path.parent.rmdir()
        else:
            with closing(sqlite3.connect(path)) as database:
                database.executescript("DROP TABLE entries; CREATE TABLE entries (other)")
        with suppress(sqlite3.DatabaseError):
            store.put(entries(200))
        store.put(entries(400))
    with closing(FolderStorage(str(tmp_path), MIB)) as store:
        assert store.get(list(entries(400))) == entries(400)


def test_the_database_is_private_even_in_an_open_folder(tmp_path):
    tmp_path.chmod(0o777)
    with closing(FolderStorage(str(tmp_path), MIB)) as store:
        store.put(entries(0, 1))
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o600]


def test_a_link_in_place_of_the_private_folder_is_not_followed(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / f"vectors-{os.getuid()}").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OSError, match="not a folder that belongs to this user"):
        FolderStorage(str(tmp_path), MIB).put(entries(0, 1))
    assert not list((tmp_path / "elsewhere").iterdir())
    assert not checked(tmp_path)[0]


def test_the_cache_leaves_room_in_redis_and_shrinks_as_other_data_grows(server, client):
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 8 * MIB)
    with closing(RedisStorage(server.url, 512 * MIB)) as store:
        for start in range(0, 6000, 200):
            store.put(entries(start))
        full = client.zcard(INDEX)
        assert 500 < full < 4 * MIB / 1552
        for number in range(110):  # 7 MiB, which fits only if the cache gives way
            client.xadd("texts", {"text": bytes(60_000)})
            if number % 10 == 0:
                store.put({})
    assert client.dbsize() < full / 2
    assert client.xlen("texts") == 110


def test_a_frozen_or_restarted_redis_gives_misses_until_it_answers_again(monkeypatch):
    monkeypatch.setattr(external, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(external, "LOOKUP_TIMEOUT", 0.2)
    stored = entries(0, 3)
    with RedisServer() as server, closing(ExternalCache(RedisStorage(server.url, MIB))) as cache:
        wait_until(lambda: cache.put(stored) or cache.get(list(stored)) == stored)
        with server.frozen():
            assert cache.get(list(stored)) == {}
        server.restart()
        wait_until(lambda: cache.get(list(stored)) == stored)


def test_an_error_from_redis_quotes_no_entry(server, client):
    client.execute_command("ACL SETUSER reader on >hunter2 ~* +@all -set")
    store = RedisStorage(server.url.replace("://", "://reader:hunter2@"), MIB)
    with closing(store), pytest.raises(OSError, match="no permissions") as raised:
        store.put({b"key": b"a vector"})
    assert "a vector" not in str(raised.value)


def test_check_describes_each_kind_of_cache_and_changes_nothing(tmp_path, server, client):
    assert checked("memory") == (True, "up to 64 MiB in memory")
    assert checked(server.url) == (True, f"up to 512 MiB at {server.url}")
    assert checked(tmp_path / "new" / "cache")[0]
    assert (list(tmp_path.iterdir()), client.dbsize()) == ([], 0)
    (tmp_path / "file").touch()
    assert not checked(tmp_path / "file")[0]
    is_usable, line = checked(f"redis://:hunter2@127.0.0.1:{free_port()}")
    assert not is_usable
    assert "hunter2" not in line
    with pytest.raises(SettingsError, match="--vector-cache must look like"):
        checked(f"{server.url}/vectors")


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ({}, "none"),
        ({"overlong": "chunk"}, "memory"),
        ({"skip_unchanged": True, "vector_cache": "none"}, "none"),
        ({"vector_cache": "memory"}, "memory"),
        ({"vector_cache": "cache"}, "folder"),
        ({"vector_cache": "/mnt/a b:c=d@e"}, "folder"),
        ({"vector_cache": "rediss://host/2"}, "redis"),
    ],
)
def test_the_setting_chooses_the_kind_of_cache(given, kind):
    assert Settings(**given).vector_cache_kind == kind


@pytest.mark.parametrize("value", ["", "off", "Memory", "host:6379", "redis:/:hunter2@host", "s3://hunter2"])
def test_a_mistyped_value_does_not_become_a_folder(value):
    with pytest.raises(SettingsError, match="--vector-cache must be") as raised:
        Settings(vector_cache=value)
    assert "hunter2" not in str(raised.value)


def test_the_password_of_the_cache_is_a_secret():
    settings = Settings(vector_cache="redis://:hunter%32@host")
    assert "hunter2" in settings.secrets
    assert "hunter" not in repr(settings) + repr(settings.part(CacheSettings))
