import asyncio
import contextlib

import pytest

from embedstream.brokers.admin import Progress
from embedstream.brokers.redis.admin import RedisAdmin
from embedstream.config.parts import broker_parts
from embedstream.errors import BadMessage, Reason
from embedstream.messages.records import Outcome
from tests.support.redis_driver import embedded, until


@pytest.fixture
async def admin(env):
    admin = RedisAdmin(*broker_parts(env.settings()))
    await admin.connect()
    yield admin
    await admin.close()


async def read(admin, name, **options):
    return [record async for page in admin.read(name, **options) for record in page]


def ids(records):
    return [record.header(b"id").decode() for record in records]


async def test_check_passes_a_fresh_server_and_changes_nothing(env, admin):
    findings = await admin.check()
    assert [(found.subject, found.ok) for found in findings] == [
        ("broker", True),
        ("topics", True),
        ("permissions", True),
    ]
    assert "appendonly is off" in findings[0].detail
    assert env.client.keys() == []


async def test_status_counts_unread_and_pending_entries_and_live_members(env, admin):
    assert (await admin.status()).progress == [Progress(env.names.input, 0, 0, 0)]
    env.add_numbered(10)
    assert (await admin.status()).progress == [Progress(env.names.input, 10, 0, 10)]

    worker = await env.start(max_in_flight=4)
    good, bad, *_ = await worker.fetch(4)
    await worker.commit([embedded(good), Outcome.dead_letter(bad, BadMessage(Reason.MALFORMED, ""))])
    status = await admin.status()
    assert (status.progress, status.dead_letters) == ([Progress(env.names.input, 8, 2, 10)], 1)
    assert len(status.members) == 1
    await worker.close()
    assert (await admin.status()).members == []


async def test_the_backlog_starts_at_the_oldest_pending_entry_although_later_ones_are_committed(env, admin):
    assert await admin.backlog_spans() == {}
    env.add_numbered(3)
    worker = await env.start(max_in_flight=4)
    first, *later = await worker.fetch(3)
    before = await admin.backlog_spans()
    await worker.commit([embedded(each) for each in later])
    assert (await admin.backlog_spans(), list(before)) == (before, [env.names.input])
    await worker.commit([embedded(first)])
    assert await admin.backlog_spans() == {}
    await worker.close()


async def test_what_is_sent_is_read_back_in_order(env, admin):
    assert await read(admin, env.names.input) == await read(admin, env.names.input, last=3) == []
    assert await admin.send([(str(n), b"value") for n in range(2500)]) == []
    assert ids(await read(admin, env.names.input)) == [str(n) for n in range(2500)]
    assert ids(await read(admin, env.names.input, last=7)) == [str(n) for n in range(2493, 2500)]
    assert len(await read(admin, env.names.input, last=9999)) == 2500
    assert await read(admin, env.names.input, last=0) == []

    await admin.send([(None, b"\xff")])
    assert (await read(admin, env.names.input, last=1))[0].headers == [(b"data", b"\xff")]


async def test_a_connection_that_the_server_closed_while_idle_is_replaced(env, admin):
    await admin.send([("a", b"one")])
    await asyncio.to_thread(env.client.client_kill_filter, _type="normal", skipme=True)
    await admin.send([("b", b"two")])
    assert ids(await read(admin, env.names.input)) == ["a", "b"]


async def test_following_sees_a_stream_that_appears_later(env, admin):
    seen = []

    async def follow():
        async for page in admin.read(env.names.input, follow=True):
            seen.extend(ids(page))

    following = asyncio.create_task(follow())
    await asyncio.sleep(0)
    for count, texts in ((3, ("a:", "b:", "c:")), (4, ("d:",))):
        env.add(*texts)
        await until(lambda count=count: len(seen) >= count)
    following.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await following
    assert seen == ["a", "b", "c", "d"]


async def test_retains_holds_only_while_nothing_later_has_been_removed(env, admin):
    entry_ids = env.add_numbered(6)

    async def retained():
        return await admin.retains([f"{env.names.input}/{each.decode()}" for each in entry_ids])

    assert await retained() == [True] * 6
    env.client.xtrim(env.names.input, 4, approximate=False)
    assert await retained() == [False] * 2 + [True] * 4
    env.client.xdel(env.names.input, entry_ids[3])
    assert await retained() == [False] * 3 + [True] * 3
    env.client.xtrim(env.names.input, 0, approximate=False)
    assert await retained() == [False] * 5 + [True]
    assert await admin.retains(["", "nowhere/1-1", "texts/3/1042"]) == [False] * 3


async def test_a_dead_letter_is_replayed_once_with_its_fields_and_the_replay_headers(env, admin):
    env.add("a:one", "b:two")
    worker = await env.start()
    records = await worker.fetch(2)
    await worker.commit([Outcome.dead_letter(record, BadMessage(Reason.TOO_LONG, "")) for record in records])
    dead_letters = await read(admin, env.names.dead_letter)

    assert await admin.replay(dead_letters[:1]) == 1
    assert await admin.replayed(dead_letters) == [True, False]
    assert [await admin.replay(dead_letters), await admin.replay(dead_letters)] == [1, 0]
    again = await worker.fetch(2)
    assert again[0].headers == [
        *records[0].headers,
        (b"dlq.replay.group", env.names.group.encode()),
        (b"dlq.replay.source", records[0].source.encode()),
        (b"dlq.replay.timestamp", b"%d" % records[0].timestamp_ms),
    ]
    assert env.client.xlen(env.names.input) == 4


async def test_a_version_that_arrives_after_the_search_of_the_input_holds_back_a_replay(env, admin):
    env.add("a:one", "b:two")
    worker = await env.start()
    await worker.finish(2, lambda record: Outcome.dead_letter(record, BadMessage(Reason.TOO_LONG, "")))
    await read(admin, env.names.input)
    dead_letters = await read(admin, env.names.dead_letter)
    env.add("a:newer")
    assert await admin.replay(dead_letters) == 1
    assert [record.header(b"text") for record in await worker.fetch(2)] == [b"newer", b"two"]
