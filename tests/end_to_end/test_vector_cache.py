"""Workers reuse each other's vectors through a folder or Redis, and work on without that cache."""

import re
from pathlib import Path

import numpy as np
import pytest

from embedstream.demo.server import PrivateRedis
from tests.faults.source import CHUNKING, Document, apply_by_key, text_of
from tests.support.outside import Message
from tests.support.redis_server import RedisOutside
from tests.support.worker import free_port

MANUAL = Path(__file__).parents[2] / "docs" / "vector-cache.md"
pytestmark = pytest.mark.parametrize(
    "outside", ["redis", pytest.param("kafka", marks=pytest.mark.long)], indirect=True
)


def send(outside, names, *numbers, metadata=None):
    outside.send(names.input, [Message(b"doc", Document(text_of(*numbers), metadata).message("doc"))])


@pytest.fixture(params=["folder", "redis"])
def cache(request, tmp_path):
    """The Redis user has exactly the permissions that the manual lists."""
    if request.param == "folder":
        yield tmp_path
        return
    with PrivateRedis() as server, RedisOutside(server.url).client as client:
        rules = re.search("^~embedstream.*", MANUAL.read_text(), re.M)[0]
        client.execute_command("ACL SETUSER cache on >hunter2", *rules.split())
        yield server.url.replace("://", "://cache:hunter2@") + "/3"


def test_a_later_worker_embeds_only_what_has_changed(outside, names, drain, start_worker, tiny_model, cache):
    send(outside, names, *range(40))
    drain(*CHUNKING, "--vector-cache", cache)
    before = apply_by_key(outside.read(names.output))

    flags = ["--broker", outside.url, "--model", tiny_model, *names.flags, *CHUNKING, "--vector-cache", cache]
    worker = start_worker(*flags, metrics=True)
    worker.started()
    send(outside, names, 99, *range(30), metadata={"readers": ["ann"]})
    worker.until(lambda: worker.metric("embedstream_messages_total", outcome="embedded"))
    after = apply_by_key(outside.read(names.output))
    assert [after[f"doc#{n}"]["metadata"] for n in range(len(after))] == [{"readers": ["ann"]}] * 31
    for number in range(30):
        old, new = before[f"doc#{number}"], after[f"doc#{number + 1}"]
        assert new["text"].strip() == old["text"].strip()
        np.testing.assert_allclose(new["vector"], old["vector"], atol=1e-4)
    hits, misses, errors = (
        worker.metric(f"embedstream_vector_cache_{kind}_total") for kind in ("hits", "misses", "errors")
    )
    assert (hits, misses) == (30, 1) or (errors and "did not answer in time" in worker.log), worker.log


def test_an_unreachable_cache_is_a_warning_that_hides_its_password(outside, names, drain, check):
    flags = ["--vector-cache", f"redis://:hunter2@127.0.0.1:{free_port()}"]
    send(outside, names, 1)
    checked, log = check(*flags), drain(*flags).log
    assert "warn vector cache Cannot use redis://127.0.0.1" in checked
    assert "Cannot read the vector cache at redis://127.0.0.1" in log
    assert "hunter2" not in checked + log
    assert (len(outside.read(names.output)), outside.read(names.dead_letter)) == (1, [])
