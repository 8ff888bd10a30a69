"""A store in a Redis 8 vector set. scripts.py explains how its checkpoint and its versions are saved.

A write is one Lua script, which checks the checkpoint's version token, changes the rows, and saves the new
checkpoint. No other command can run in between.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from redis import exceptions

from embedstream.config.settings import StoreSettings
from embedstream.engine.jobs import Vectors
from embedstream.errors import SettingsError, StoreError
from embedstream.messages.encode import pack
from embedstream.messages.versions import DELETE_MARKER_SECONDS
from embedstream.redis_client import client_for
from embedstream.redis_errors import ErrorKind, classify
from embedstream.stores.aliases import refuse_chain
from embedstream.stores.base import (
    Checkpoint,
    Hit,
    IndexState,
    StoreUnavailable,
    foreign_collection_error,
    incompatible_collection_error,
)
from embedstream.stores.conditions import MetadataFilter
from embedstream.stores.payloads import payload_of
from embedstream.stores.redis import aliases, reading, scripts
from embedstream.stores.redis.search import SLICE_ROWS, find_nearest, load_hits
from embedstream.stores.rows import IndexRow, StoredRow, Writes

log = logging.getLogger(__name__)

# A write blocks the server, for a time that grows with the number of rows and their dimensions. Smaller
# writes would block it less, but the sink would spend more of its time on round trips.
MIN_BATCH_ROWS, MAX_BATCH_ROWS, BATCH_FLOATS = 4, 128, 128 * 384


class RedisStore:
    def __init__(self, settings: StoreSettings) -> None:
        self.name = f"the vector set {settings.collection} at {settings.store_address}"
        self._set, self._checkpoint_key = settings.collection, f"{settings.collection}.bookmark"
        self._keys = self._set, self._checkpoint_key, f"{settings.collection}.versions"
        self._client = client_for(settings.store, "--store", connect_seconds=10, reply_seconds=60)
        self._is_standalone = self._has_vector_sets = False
        self.batch_rows = MIN_BATCH_ROWS  # until a write tells us the dimensions

    def checkpoint(self, *, is_retry: bool = False) -> Checkpoint | None:
        with self._translating_errors():
            self._require_standalone()
            # A sink saves the checkpoint before it creates the set. We read them in the opposite order, so
            # that a set that has just been created is never seen without its checkpoint.
            kind = self._call("TYPE", self._set).decode()
            if kind not in ("none", "vectorset"):
                raise incompatible_collection_error(self.name, f"that key holds a {kind}")
            if not self._has_vector_sets:
                self._call("VCARD", self._set)
                self._has_vector_sets = True
            checkpoint, matches = self._read_checkpoint()
            if checkpoint:
                return checkpoint if matches else checkpoint.at_start()
            if kind == "none":
                return None
            with contextlib.suppress(exceptions.NoPermissionError):
                checkpoint, _ = self._read_checkpoint(or_copy=True)
            if not checkpoint and is_retry:
                raise foreign_collection_error(self.name)
            # A user may have deleted the set and its checkpoint between our reads, so we look once more.
            return checkpoint or self.checkpoint(is_retry=True)

    def prepare(self) -> None:
        with self._translating_errors():
            checkpoint, matches = self._read_checkpoint()
            if checkpoint and matches and checkpoint == checkpoint.without_versions():
                return
            if not (checkpoint := checkpoint or self._read_checkpoint(or_copy=True)[0]):
                return
            texts = checkpoint.at_start().encode(), checkpoint.without_versions().encode()
            started_over = self._call(
                "EVAL", scripts.PREPARE, 3, *self._keys, checkpoint.version_token, *texts
            )
        if started_over and not self.is_empty():
            log.warning(
                "The rows of %s do not match its checkpoint, which happens when the set is edited, or is "
                "restored without the key %s. The output is applied again from its start.",
                self.name,
                self._checkpoint_key,
            )

    def is_empty(self, ignoring: Sequence[str] = ()) -> bool:
        with self._translating_errors():
            if (count := self._call("VCARD", self._set)) > len(ignoring):
                return False
            names = set(map(reading.name_of, ignoring)) if count else set()
            return bool(count <= sum(bool(self._call("VEMB", self._set, name, "RAW")) for name in names))

    def create(self, checkpoint: Checkpoint) -> None:
        """Saves only the checkpoint. Redis creates a set with its first vector, and removes it when empty."""
        with self._translating_errors():
            self._client.set(self._checkpoint_key, checkpoint.encode(), nx=True)

    def index_state(self, dimensions: int) -> IndexState:
        return IndexState.READY  # A vector set always updates its index with each row.

    def defer_index(self, max_rows: int) -> bool:
        return False

    def build_index(self, dimensions: int) -> IndexState:
        return IndexState.READY

    def check_can_write(self, dimensions: int) -> None:
        """A vector set needs no set-up and takes any number of dimensions, so only the ACL is checked."""
        with self._translating_errors():
            if command := self._call("EVAL", scripts.FIRST_DENIED_WRITE, 3, *self._keys):
                raise StoreError(f"Cannot use {self.name}: this user may not run {command.decode()}.")

    def encode_ahead(self, rows: Iterable[IndexRow]) -> None:
        for row in rows:
            row.encoded = _payload(row)

    def write(self, writes: Writes, before: Checkpoint, after: Checkpoint) -> bool:
        self.batch_rows = max(MIN_BATCH_ROWS, min(MAX_BATCH_ROWS, BATCH_FLOATS // after.dimensions))
        arguments: list[Any] = [before.version_token, after.encode(), int(before.filled)]
        arguments += [int(not before.position.positions), DELETE_MARKER_SECONDS, len(writes.rows)]
        for row in writes.rows:
            arguments += [row.id, row.vector.astype("<f4").tobytes(), row.encoded or _payload(row)]
        actions = dict.fromkeys([*writes.versions, *(row.id for row in writes.rows)], b"keep")
        for row_id, action in (actions | dict.fromkeys(writes.deletes, b"delete")).items():
            arguments += [reading.name_of(row_id), action, writes.versions.get(row_id, "")]
        with self._translating_errors():
            written = self._call("EVAL", scripts.WRITE, 3, *self._keys, *arguments)
        if written < 0:
            raise incompatible_collection_error(self.name, f"another program uses the key {self._keys[2]}")
        return bool(written)

    def versions(self, ids: Sequence[str], *, of_edited_rows: bool = False) -> dict[str, str]:
        found: list[bytes | None] = []
        with self._translating_errors():
            for start in range(0, len(ids), SLICE_ROWS):
                names = map(reading.name_of, ids[start : start + SLICE_ROWS])
                found += self._call("EVAL_RO", scripts.READ_VERSIONS, 3, *self._keys, *names)
        return {row_id: version.decode() for row_id, version in zip(ids, found, strict=True) if version}

    def scan_versions(self, *, of_edited_rows: bool = False) -> Iterator[dict[str, str]]:
        cursor = None
        with self._translating_errors():
            while cursor != b"0":
                cursor, found = self._call(
                    "EVAL_RO", scripts.SCAN_VERSIONS, 3, *self._keys, cursor or 0, SLICE_ROWS
                )
                pairs = zip(found[::2], found[1::2], strict=True)
                yield {name.decode(): version.decode() for name, version in pairs if name[:1] != b"\xff"}

    def scan(self) -> Iterator[list[StoredRow]]:
        with self._translating_errors():
            yield from reading.scan(self._client, self._set)

    def fetch(self, ids: Sequence[str]) -> list[StoredRow]:
        names = list(dict.fromkeys(map(reading.name_of, ids)))
        with self._translating_errors():
            return [row for page in reading.read_rows(self._client, self._set, names) for row in page]

    def document_ids(self, prefix: str = "") -> Iterator[list[str]]:
        with self._translating_errors():
            yield from reading.document_ids(self._client, self._set, prefix)

    def metadata(self, ids: Sequence[str]) -> Iterator[tuple[str, Any]]:
        names = list(dict.fromkeys(map(reading.name_of, ids)))
        with self._translating_errors():
            yield from reading.documents_of(self._client, self._set, names)

    def as_stored(self, row: IndexRow) -> StoredRow:
        """Redis keeps a payload's bytes as they are, so those bytes are the row's content."""
        return StoredRow(row.id, _payload(row), row.vector)

    def stored_id(self, row_id: str) -> str:
        return row_id

    def search(
        self, vector: Vectors, top: int, where: Sequence[MetadataFilter], max_bytes: int | None = None
    ) -> list[Hit]:
        with self._translating_errors():
            nearest = find_nearest(self._client, self._set, vector, top, where)
            return load_hits(self._client, self._set, nearest, vector, where, max_bytes)

    def alias_target(self) -> str | None:
        with self._translating_errors():
            self._require_standalone()
            return aliases.read(self._client, self._set)

    def point_alias(self, alias: str, expected: str | None) -> bool:
        refuse_chain(self)
        with self._translating_errors():
            return aliases.point(self._client, alias, self._set, expected)

    def close(self) -> None:
        self._client.close()

    def _read_checkpoint(self, *, or_copy: bool = False) -> tuple[Checkpoint | None, bool]:
        """Returns the saved checkpoint, and whether it describes the set."""
        keys = self._keys if or_copy else self._keys[:2]
        text, matches = self._call("EVAL_RO", scripts.READ_CHECKPOINT, len(keys), *keys)
        return Checkpoint.decode(text.decode(errors="replace"), self.name) if text else None, bool(matches)

    def _require_standalone(self) -> None:
        if self._is_standalone:
            return
        hello = self._call("HELLO", 2)
        if (mode := hello[hello.index(b"mode") + 1].decode()) != "standalone":
            raise SettingsError(
                f"Cannot use {self.name}: that is a Redis {mode.title()}, which can be the broker but not "
                "the store.\nPoint --store at a standalone server, or at a replication primary."
            )
        self._is_standalone = True

    def _call(self, *command: Any) -> Any:
        return self._client.execute_command(*command)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.RedisError as error:
            kind, _, text = classify(error)
            if text.startswith("unknown command"):
                raise StoreError(f"Cannot use {self.name}: vector sets need Redis 8.") from None
            error_type = StoreUnavailable if kind is ErrorKind.RETRIABLE else StoreError
            raise error_type(f"Cannot use {self.name}: {text}.") from None


def _payload(row: IndexRow) -> bytes:
    return pack(payload_of(row), "json")
