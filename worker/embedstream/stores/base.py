"""The interface that a sink and a search need from a store.

A collection is a PostgreSQL table, a Qdrant collection or a Redis vector set. Beside its rows, a collection
has a checkpoint, which says how far the sink has applied the output. The checkpoint must never be ahead of
the rows. Otherwise a sink that resumes from the checkpoint would skip results that the store lacks. The
checkpoint may be behind the rows, since applying the same results again in order gives the same rows.

A collection also keeps the version of each row, and of each recently deleted row (see sink/order.py). A
version must never be ahead of its row either, because the sink skips a result that is older than the saved
version. So if a store cannot tell that a saved version describes the current row, the store forgets that
version. This can happen after a restore.

Calls block, and must come from one thread at a time. Any call raises StoreUnavailable for a retriable error,
and the next call connects again.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import orjson

from embedstream.brokers.feed import Position
from embedstream.engine.jobs import Vectors
from embedstream.errors import SettingsError, StoreError
from embedstream.stores.conditions import MetadataFilter
from embedstream.stores.rows import IndexRow, StoredRow, Writes

# The format number of a checkpoint's JSON, stored as "v". Format 1 has no manifest. An older sink that knows
# only format 1 refuses a checkpoint of format 2. We want that refusal, because the older sink would not
# update the rows' versions.
FORMAT_VERSION = 2
PAGE_ROWS, PAGE_BYTES = 2000, 8 << 20  # the limits of one page of a scan
SWEEP_SECONDS = 60  # how often a writer looks for delete markers that have expired
_STORED_KEYS = {"version_token": "stamp", "position": "place"}  # the fields that have another name in JSON


class StoreUnavailable(StoreError):
    """A retriable error. A write that raises it may or may not have been applied."""


class ResultTooLarge(StoreError):
    """The rows that a search found hold more text and metadata than its caller allows."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(
            f"The rows found hold more than {max_bytes:,} bytes of text and metadata, "
            "which is the limit for one search. Ask for fewer rows."
        )


@dataclass(frozen=True)
class Checkpoint:
    """Says which vectors a collection holds, and how far the sink has applied the output to the collection.

    The checkpoint is saved in the store, so that it is lost or restored together with the rows.
    """

    output: str
    fingerprint: str
    dimensions: int
    # Changes with every write, so that a sink can tell whether another sink has written since it last looked.
    # The form is "<writer id>.<number>", where the writer is a sink. A writer never uses a number twice.
    version_token: str
    position: Position = field(default_factory=Position)
    # Whether the collection had rows when this checkpoint was saved. If this is true but the collection has
    # no rows now, someone other than the sink has emptied the collection.
    filled: bool = False
    manifest: str = ""  # the output's encoded manifest, or empty if the sink has not copied one

    @property
    def writer(self) -> str:
        """The id of the sink that wrote this checkpoint. The id is empty in a copy from `at_start`."""
        return self.version_token.partition(".")[0]

    def at_start(self) -> "Checkpoint":
        """Returns a copy of this checkpoint that points at the start of the output.

        We use the copy when a collection has rows but we cannot tell how recent they are, as after a restore.
        The sink then applies the whole output again. The copy's version token has no writer id, so a sink
        that reads the copy does not conclude that another sink is active. It therefore does not go on
        standby.
        """
        return replace(self, version_token=".start", position=self.position.at_start(), filled=True)

    def without_versions(self) -> "Checkpoint":
        """Returns a copy which says that the rows may have no saved versions, as after a restore."""
        return replace(self, position=replace(self.position, versions_from=None))

    def encode(self) -> str:
        # Keep the order of the keys. PostgreSQL and Qdrant collections carry an encoded checkpoint as a label
        # (see checkpoint.py in their packages), and we compare texts to see whether that label is up to date.
        fields = {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}
        return orjson.dumps({"v": FORMAT_VERSION, **fields}).decode()

    @classmethod
    def decode(cls, text: str | bytes, store: str) -> "Checkpoint":
        """Parses the stored JSON. `store` is the store's name, for errors."""
        try:
            fields = orjson.loads(text)
            if (version := fields.pop("v")) not in (1, FORMAT_VERSION):
                raise StoreError(
                    f"The checkpoint of {store} has the unknown format {version!r:.9}. Upgrade embedstream."
                )
            fields.pop("witnesses", None)  # Redis's own addition (see redis/scripts.py)
            version_token, position = fields.pop("stamp"), Position(**fields.pop("place"))
            return cls(version_token=version_token, position=position, **fields)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise StoreError(f"The checkpoint of {store} is damaged. Give a new --collection.") from None


class Hit(NamedTuple):
    id: str
    score: float  # the cosine similarity to the query
    text: str | None
    metadata: Any
    document_id: str  # the same as `id`, unless the row is a chunk


class IndexState(Enum):
    """The state of a collection's vector index. Until the index is ready, a search reads every vector."""

    READY = auto()  # The index exists, or there is no index for a sink to build.
    MISSING = auto()
    BUILDING = auto()
    BLOCKING_WRITES = auto()  # The index is being built in a way that makes writes wait.


class Store(Protocol):
    name: str  # such as "the table vectors at postgresql://host/db"
    batch_rows: int  # the maximum number of rows in one write

    def checkpoint(self) -> Checkpoint | None:
        """Returns the saved checkpoint, or None before `create`.

        Raises SettingsError if the collection exists and we cannot use it.

        This method only reads. If the rows have been restored or replaced, it returns a checkpoint at the
        start of the output, and every `write` is refused until `prepare` has run.
        """

    def prepare(self) -> None:
        """Migrates a collection from an earlier release, and repairs the checkpoint after a restore.

        Only a writer calls this method. It is cheap when there is nothing to do.
        """

    def is_empty(self, ignoring: Sequence[str] = ()) -> bool:
        """Returns whether the collection has no rows, apart from rows with the ids in `ignoring`."""

    def create(self, checkpoint: Checkpoint) -> None:
        """Creates the collection and this checkpoint, unless another sink has done so.

        The store may leave out the vector index until `build_index` is called.
        """

    def index_state(self, dimensions: int) -> IndexState:
        """Returns the state of the vector index. Call `checkpoint` or `create` first."""

    def defer_index(self, max_rows: int) -> bool:
        """Turns off a vector index that a sink has built, if the collection has at most `max_rows` rows.

        Returns whether the index is now missing. The user's own index is never turned off.
        """

    def build_index(self, dimensions: int) -> IndexState:
        """Builds a missing vector index, and returns its state. Call it again until the state is READY.

        The method uses its own connections, so other methods can be called from another thread meanwhile.
        """

    def check_can_write(self, dimensions: int) -> None:
        """Raises the error that `create` or `write` would raise, as far as the store can tell.

        This method changes nothing.
        """

    def encode_ahead(self, rows: Iterable[IndexRow]) -> None:
        """May encode these rows in advance for `write`. The caller must not change the rows afterwards.

        The method does no I/O, so it can be called while another thread is writing the previous page.
        """

    def write(self, writes: Writes, before: Checkpoint, after: Checkpoint) -> bool:
        """Applies the writes, and replaces the checkpoint `before` with `after`.

        Returns False if the store no longer matches `before`: the saved version token differs, or the
        collection had rows and has been emptied. If the store cannot hold a row unchanged, such as a text
        with NUL in PostgreSQL, it stores an altered row and describes the change in `row.altered`.

        If a user's own column or constraint refuses a row, the store leaves the row out, removes the row's
        previous version, and gives the reason in `row.refused`. The store still saves the new version. If the
        table would refuse every possible row, or if it refuses a delete, the store raises StoreError and
        changes nothing.

        If `before` is at the start of the output, the store first forgets all versions.
        """

    def versions(self, ids: Sequence[str], *, of_edited_rows: bool = False) -> dict[str, str]:
        """Returns the saved version of each id that has one. A recently deleted row still has its version.

        If another program has edited or deleted a row, the PostgreSQL store returns that row's version only
        when `of_edited_rows` is set. Such a version shows `verify` what the sink last wrote.
        """

    def scan_versions(self, *, of_edited_rows: bool = False) -> Iterator[dict[str, str]]:
        """Yields all saved versions by id, in pages. These ids can be passed to `versions` and `Writes`."""

    def scan(self) -> Iterator[list[StoredRow]]:
        """Yields all rows in pages, including rows that another program has damaged or added.

        A sink may write during the scan, and other methods may be called between pages. A row that does not
        change during the scan occurs exactly once. A row that has no usable vector has an empty `vector`.
        """

    def fetch(self, ids: Sequence[str]) -> list[StoredRow]:
        """Returns the rows that exist. An id may be a result's id or a `StoredRow.id`."""

    def document_ids(self, prefix: str = "") -> Iterator[list[str]]:
        """Yields the ids of the stored documents that start with `prefix`, in pages, without reading vectors.

        An id can occur in several pages, and a page can be empty. A sink may write during the scan, and other
        methods may be called between pages. The collection must exist.
        """

    def metadata(self, ids: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """Yields the document id and the metadata of each row with one of these ids."""

    def as_stored(self, row: IndexRow) -> StoredRow:
        """Returns what `scan` would return after the row had been written. Does no I/O."""

    def stored_id(self, row_id: str) -> str:
        """Converts a result's id to a `StoredRow.id`. A `StoredRow.id` is returned as is. Does no I/O."""

    def search(
        self, vector: Vectors, top: int, where: Sequence[MetadataFilter], max_bytes: int | None = None
    ) -> list[Hit]:
        """Returns the `top` nearest rows that match every filter, nearest first.

        The list is shorter only if fewer than `top` rows match.

        If the rows hold more than `max_bytes` of ids, texts and metadata, the store raises ResultTooLarge
        before it has loaded more than `max_bytes`.
        """

    def alias_target(self) -> str | None:
        """Returns the collection that --collection points at, or None if that name is not an alias.

        This takes one read-only request. An alias that this user may not see counts as no alias. To read
        through an alias, open another store with the target as its --collection.
        """

    def point_alias(self, alias: str, expected: str | None) -> bool:
        """Atomically points the alias at this collection, if the alias still points at `expected`.

        An `expected` of None creates the alias. Returns whether the alias now points at this collection, so
        the call can be repeated. Raises SettingsError if this store's own name is an alias, or if something
        other than an alias has the alias's name.
        """

    def close(self) -> None: ...


def foreign_collection_error(store: str) -> SettingsError:
    return SettingsError(
        f"Something else has filled {store}: it has rows but no checkpoint, so we cannot tell which model "
        "made its vectors.\n"
        "Give another --collection."
    )


def incompatible_collection_error(store: str, difference: str) -> SettingsError:
    return SettingsError(f"Cannot use {store}: {difference}.\nGive another --collection.")
