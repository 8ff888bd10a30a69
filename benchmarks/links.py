"""A client that writes to one worker's input and reads its output, on Redis or Kafka."""

import time
import uuid

import orjson
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import OffsetSpec

from embedstream import decode_result

PARTITIONS = 4
_WARM_UP_MESSAGES = 4000


class Link:
    def __init__(self, outside):
        self.outside = outside
        unique = uuid.uuid4().hex[:8]
        self.input, self.output, self.group = f"texts-{unique}", f"vectors-{unique}", f"group-{unique}"
        self.flags = ["--broker", outside.url, "--input", self.input, "--output", self.output]
        self.flags += ["--group", self.group]
        for name in (self.input, self.output):
            outside.create(name, PARTITIONS)

    def receive(self, count, max_per_poll=10_000):
        """Returns `count` results, each with its arrival time. One poll asks for up to `max_per_poll`."""
        arrivals, deadline = [], time.monotonic() + 120
        while len(arrivals) < count:
            values = self._poll(min(max_per_poll, count - len(arrivals)))
            now = time.perf_counter()
            arrivals += [(now, value) for value in values]
            if time.monotonic() > deadline:
                raise SystemExit(f"Only {len(arrivals)} of {count} results arrived.")
        return [(when, decode_result(value)) for when, value in arrivals]


class RedisLink(Link):
    def __init__(self, outside):
        super().__init__(outside)
        self._client, self._last = outside.client, b"0-0"

    def send(self, documents):
        """`documents` are pairs of an id and a text, or of an id and a dict of the message's fields."""
        pipeline = self._client.pipeline(transaction=False)
        for name, text in documents:
            fields = {"text": text} if isinstance(text, str) else {"data": _message(name, text)}
            pipeline.xadd(self.input, {"id": name, **fields})
        pipeline.execute()

    def echo(self):
        self._client.xadd(self.output, {"data": "echo"})
        self._poll(1)

    def published(self):
        return self._client.xlen(self.output)

    def uncommitted(self):
        (group,) = self._client.xinfo_groups(self.input)
        return group["pending"] + group["lag"]

    def close(self):
        self._client.delete(self.input, self.output)

    def _poll(self, max_per_poll):
        streams = self._client.xread({self.output: self._last}, count=max_per_poll, block=1000)
        entries = streams[0][1] if streams else []
        self._last = entries[-1][0] if entries else self._last
        return [fields[b"data"] for _, fields in entries]


class KafkaLink(Link):
    def __init__(self, outside):
        super().__init__(outside)
        self._producer = outside.producer(
            linger_ms=0, socket_nagle_disable=True, queue_buffering_max_messages=0
        )
        options = {"group.id": "reader", "enable.auto.commit": False, "fetch.queue.backoff.ms": 5}
        self._consumer = Consumer(outside.config | options | {"socket.nagle.disable": True})
        self._starts = [TopicPartition(self.output, partition, 0) for partition in range(PARTITIONS)]
        self._consumer.assign(self._starts)
        self._sent = 0
        self._paused = False

    def send(self, documents):
        for name, text in documents:
            self._producer.produce(self.input, _message(name, text), name)
            self._sent += 1
        if len(documents) > 1:
            self._producer.flush()

    def echo(self):
        self._producer.produce(self.output, "echo")
        self._poll(1)

    def published(self):
        """Returns the number of records in the output, including transaction markers."""
        self._consumer.pause(self._starts)  # prefetching would take CPU time from the worker
        self._paused = True
        request = {TopicPartition(self.output, each): OffsetSpec.latest() for each in range(PARTITIONS)}
        return sum(found.result().offset for found in self.outside.admin.list_offsets(request).values())

    def uncommitted(self):
        committed = self.outside.committed(self.input, self.group).values()
        return self._sent - sum(max(0, each.offset) for each in committed)

    def receive(self, count, max_per_poll=10_000):
        if self._paused:
            self._consumer.resume(self._starts)
            self._paused = False
        return super().receive(count, max_per_poll)

    def warm_up_broker(self):
        """Makes the JVM compile the broker's hot code now, rather than while the worker is timed."""
        for offset in range(_WARM_UP_MESSAGES):
            self.echo()
            self._consumer.commit(offsets=[TopicPartition(self.output, 0, offset)], asynchronous=False)

    def close(self):
        self._consumer.close()

    def _poll(self, max_per_poll):
        return [message.value() for message in self._consumer.consume(max_per_poll, 1) if not message.error()]


def _message(name, text):
    return orjson.dumps({"id": name, "text": text} if isinstance(text, str) else {"id": name, **text})


def link_to(outside):
    return RedisLink(outside) if outside.kind == "redis" else KafkaLink(outside)
