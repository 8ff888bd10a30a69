"""What is remembered of one partition's documents: in the state topic, and in memory."""

import os
import struct
from collections.abc import Mapping
from functools import partial
from hashlib import blake2b

from embedstream.brokers.documents import DocumentState
from embedstream.brokers.kafka import reading
from embedstream.brokers.kafka.batches import open_batch
from embedstream.brokers.kafka.cluster import Cluster
from embedstream.brokers.kafka.faults import Patience
from embedstream.brokers.kafka.topics import Topic
from embedstream.errors import BrokerError, SettingsError
from embedstream.settings import Settings

VERSION = 1
INPUT_HEADER = b"input"
_HEAD = struct.Struct(">BI")  # version and chunk count; the digest follows
_NAME_BYTES, _LENGTH_BYTES = 16, 2


def encode_state(state: DocumentState | None) -> bytes | None:
    return None if state is None else _HEAD.pack(VERSION, state.chunks) + state.digest


class Documents:
    """Stored values, packed end to end in buckets: a dictionary of objects would take four times the room.

    An entry is a salted hash of the id, a length and the value. Nobody can make a value hold that hash,
    so a plain search of the bucket finds the entry.
    """

    def __init__(self) -> None:
        self._buckets: dict[int, bytes] = {}
        self._hash = blake2b(digest_size=_NAME_BYTES, salt=os.urandom(16))

    def get(self, document_id: str) -> DocumentState | None:
        index, _, start, end = self._find(document_id.encode())
        if start == end:
            return None
        value = self._buckets[index][start + _NAME_BYTES + _LENGTH_BYTES : end]
        return DocumentState(_HEAD.unpack_from(value)[1], value[_HEAD.size :])

    def update(self, states: Mapping[str, DocumentState | None]) -> None:
        for document_id, state in states.items():
            self.store(document_id.encode(), encode_state(state))

    def store(self, key: bytes, value: bytes | None) -> None:
        index, name, start, end = self._find(key)
        bucket = self._buckets.get(index, b"")
        if start != end:
            bucket = bucket[:start] + bucket[end:]
        if value is not None:
            bucket = b"".join((bucket, name, len(value).to_bytes(_LENGTH_BYTES), value))
        self._buckets[index] = bucket

    def _find(self, key: bytes) -> tuple[int, bytes, int, int]:
        """The bucket, the hash, and the entry's span there, which is empty if there is none."""
        hashed = self._hash.copy()
        hashed.update(key)
        name = hashed.digest()
        index = name[0] << 7 | name[1] >> 1
        bucket = self._buckets.get(index, b"")
        start = bucket.find(name)
        if start < 0:
            return index, name, 0, 0
        value_at = start + _NAME_BYTES + _LENGTH_BYTES
        return index, name, start, value_at + int.from_bytes(bucket[value_at - _LENGTH_BYTES : value_at])


async def load_documents(cluster: Cluster, patience: Patience, topic: str, partition: int) -> Documents:
    """Read to the very end, waiting out any open transaction: what lies behind it may be committed."""
    start = (await patience.persist(partial(reading.starts, cluster, topic, [partition])))[partition]
    end = (await patience.persist(partial(reading.ends, cluster, topic, [partition])))[partition]
    documents, cursor = Documents(), reading.Cursor(topic, partition, start)
    while cursor.fetch_offset < end:
        await patience.persist(
            partial(reading.advance, cluster, [cursor], cluster.options.fetch_wait_seconds)
        )
        for batch in cursor.take_batches():
            for record in open_batch(batch, topic, partition):
                value = record.value
                if value is not None and not (_HEAD.size <= len(value) < 1 << 16 and value[0] == VERSION):
                    raise BrokerError(
                        f"{topic}/{partition}/{record.offset} is not document state of version {VERSION}. "
                        "Run the release that wrote it, or backfill to a new --output."
                    )
                documents.store(record.key or b"", value)
    return documents


async def check_state_writer(cluster: Cluster, patience: Patience, state: Topic, settings: Settings) -> None:
    """State is kept where the input placed each document, and another input may place it elsewhere."""
    if state.partitions == 1 or settings.allow_mixed_output:
        return
    latest, _ = await reading.newest(cluster, patience, state.name, state.partitions, 1)
    writer = (latest[0].header(INPUT_HEADER) or b"").decode(errors="replace") if latest else ""
    if writer and writer != settings.input:
        raise SettingsError(
            f"{state.name} remembers the documents of the input {writer}, not {settings.input}, partition by "
            "partition. Give a new --output; or --allow-mixed-output, if the inputs share no ids or place "
            "each id in the same partition."
        )
