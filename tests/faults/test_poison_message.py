"""A message that crashes every worker is dead-lettered, and the messages around it are embedded."""

import json

import pytest

from tests.faults.checker import Violations, check_streams, message_of
from tests.faults.harness import worker_flags
from tests.faults.worker_pool import WorkerPool
from tests.support.worker import wait_until

SENT, POISON = 40, 17


@pytest.mark.parametrize("command", ["run", pytest.param("up", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "faulty_broker", ["redis", pytest.param("kafka", marks=pytest.mark.long)], indirect=True
)
def test_only_the_poison_message_becomes_a_dead_letter(
    faulty_broker, names, tiny_model, embed, command, request
):
    faulty_broker.outside.create(names.input, 2)
    messages = [message_of(number, "1 " * 110 if number == POISON else None) for number in range(SENT)]
    faulty_broker.send(names.input, messages)
    flags = [*worker_flags(faulty_broker, names, tiny_model), "--delivery", "exactly-once"]
    if command == "up":  # With tracking, the output would also hold the delete of the poison's document.
        flags += [*request.getfixturevalue("postgres_store").flags, "--no-track-documents"]
        flags += ["--no-skip-unchanged"]
    with WorkerPool(flags, size=1, env={"FAULT_POISON_TOKENS": "100"}, command=command) as pool:
        wait_until(lambda: not faulty_broker.outside.uncommitted(names.input, names.group), 240, pool.logs)

    [dead_letter] = faulty_broker.outside.read(names.dead_letter)
    assert (dead_letter.header(b"dlq.reason"), dead_letter.value) == (
        b"crashed_worker",
        messages[POISON].value,
    )
    results = [json.loads(message.value) for message in faulty_broker.outside.read(names.output)]
    assert len(results) == SENT - 1
    # The checker takes the poison message for a valid message, so it counts that dead letter as wrong.
    assert check_streams(faulty_broker.outside, names, SENT, embed) == Violations(wrong=1)
    # The message crashes three workers on its own, after the crashes that made it a suspect.
    assert 4 <= len(pool.ended) <= 6
