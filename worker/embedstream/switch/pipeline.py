"""One side of a switch: a collection, with the output and the workers that fill it.

The collection's checkpoint names the output, and the output's manifest names the input, the consumer group
and the dead letters. So the user needs to name only the collection.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from embedstream.brokers.feed import Position
from embedstream.config.parts import ConnectionSettings, StreamSettings
from embedstream.config.settings import StoreSettings
from embedstream.errors import BrokerError, SettingsError
from embedstream.messages.manifest import Manifest
from embedstream.messages.records import chunk_id
from embedstream.replay.decoding import CommandDecoder
from embedstream.sink.completeness import loss_before
from embedstream.sink.order import RowVersion, changes_of
from embedstream.sink.service import consumer_group_of
from embedstream.stores.base import Checkpoint, IndexState
from embedstream.terminal import counted
from embedstream.verify.clients import LogReader, StoreClient, open_admin
from embedstream.verify.dead_letters import DeadLetters
from embedstream.verify.expected import comparable
from embedstream.verify.scope import Scope
from embedstream.verify.spill import Spill

POLL_SECONDS = 0.1
MAX_UNINDEXED_DOCUMENTS = 1000  # A collection of this size answers quickly even without its vector index.


@dataclass(frozen=True)
class Request:
    alias: str
    connection: ConnectionSettings
    store: StoreSettings  # names the new collection
    # Returns the stream settings and the decoder of an output's workers, given the output and its manifest.
    describe_worker: Callable[[str, Manifest | None], tuple[StreamSettings, CommandDecoder]]
    allow_incomplete: bool
    wait_seconds: float  # how long `Pipeline.why_still_behind` waits for the workers, and then for the sink


class DocumentState(NamedTuple):
    """What a collection holds of one document. It may have neither a row nor a record of a delete."""

    is_stored: bool
    is_deleted: bool
    version: str  # changes whenever the sink writes or deletes the document's first row


class Pipeline:
    manifest: Manifest | None

    def __init__(
        self, request: Request, collection: str, client: StoreClient, checkpoint: Checkpoint, spill: Spill
    ) -> None:
        self.name, self.spill = collection, spill
        self._request, self._client, self._output_name = request, client, checkpoint.output
        self._connection, self._wait = request.connection, request.wait_seconds
        self._adopt(Manifest.decode(checkpoint.manifest) if checkpoint.manifest else None)
        spill.run("CREATE TABLE documents (key TEXT PRIMARY KEY) WITHOUT ROWID")

    async def connect(self, stack: contextlib.AsyncExitStack) -> None:
        sink_group = consumer_group_of(replace(self._request.store, collection=self.name))
        reader = LogReader(self._connection, self.stream.output, sink_group, self.stream.group)
        self._output = await stack.enter_async_context(reader)
        self._adopt(await self._output.manifest() or self.manifest)
        self._admin = await stack.enter_async_context(open_admin(self._connection, self.stream))
        self._dead_letters = DeadLetters(self.stream, self.spill, self._scope)

    async def list_documents(self) -> None:
        """Fills the spill's table `documents`."""
        async for ids in self._client.pages(self._client.store.document_ids()):
            self.spill.put("documents", [(each,) for each in ids])

    async def states(self, ids: Sequence[str]) -> dict[str, DocumentState]:
        return await self._client.call(self._read_states, ids)

    async def why_still_behind(self) -> str | None:
        """Waits until the collection reflects every message that is in the input now.

        Later messages do not count, so the wait also ends under a steady stream of edits. Returns None on
        success, and otherwise says what is behind and how to cure that.
        """
        if Position().reaches(await self._output.end()):
            return (
                f"The output {self.stream.output}, which fills {self.name}, is empty or does not exist at "
                f"{self._connection.broker_address}. Give the sink's --broker, or send a document first."
            )
        behind = await self._wait_for_workers() or await self._wait_for_sink()
        self.manifest = await self._output.manifest() or self.manifest  # A worker may have recorded a loss.
        return behind

    async def why_sink_cannot_go_on(self) -> str | None:
        """Reads from the checkpoint as a sink would, which shows whether the checkpoint fits the output."""
        checkpoint = await self._client.checkpoint()
        async with self._output.another() as reader:
            reader.seek(checkpoint.position)
            try:
                page = await reader.read(1, 1)
            except SettingsError as error:  # The output has been replaced.
                return str(error).replace("\n", " ")
            if loss := loss_before(page, reader.name, self.manifest, checkpoint):
                advice = loss.advice(is_output_complete=not await reader.missing_start())
                return f"The sink of {self.name} cannot go on, because {loss.clause}. {advice}"
        if page.rolled_back:
            return f"{self.name} has results that {reader.name} has lost. A running sink undoes them."
        return None

    async def wait_for_index(self) -> str | None:
        """Returns why searches would be slow, or None. Call `list_documents` first."""
        client = self._client

        async def is_indexed() -> bool:
            dimensions = (await client.checkpoint()).dimensions
            return await client.call(client.store.index_state, dimensions) is IndexState.READY

        if self.spill.count("documents") <= MAX_UNINDEXED_DOCUMENTS or await self._wait_until(is_indexed):
            return None
        return (
            f"{self.name} has no vector index yet, so each search would read every vector. "
            "Wait until its sink has built the index, or read the sink's log."
        )

    async def wait_for_model_record(self) -> str | None:
        """Returns why readers could not tell which model and prompt the collection needs, or None."""

        async def is_recorded() -> bool:
            copied = (await self._client.checkpoint()).manifest
            return bool(copied and Manifest.decode(copied).model_record)

        if await self._wait_until(is_recorded):
            return None
        return (
            f"{self.name} does not record its model, so servers could not follow the alias. Run its worker "
            "and its sink with this release, and read the sink's log."
        )

    async def has_workers(self) -> bool:
        return bool((await self._admin.status()).members)

    async def is_sink_stopped(self) -> bool:
        """Returns False if the broker does not show us a sink of this collection."""
        try:
            sinks = await self._admin.backlog.sinks()
        except BrokerError:
            return False
        # The rest of a group's name depends on how the sink's --store spells the store's address.
        ours = [is_running for group, is_running in sinks.items() if group.endswith(f".{self.name}")]
        return bool(ours) and not any(ours)

    async def read_dead_letters(self) -> None:
        """Fills the spill's table `dead_letters` with each document's newest dead letter."""
        await self._dead_letters.read(self._admin)

    async def drop_resolved_dead_letters(self) -> None:
        """This can mean reading the whole output, so first remove the dead letters that do not matter."""
        if not self.spill.count("dead_letters"):
            return
        async with self._output.another() as reader:
            async for page in reader.pages(await reader.end(), Position()):
                self._dead_letters.observe_output(page.records, changes_of(page.records).rows)
        if self._dead_letters.needs_input(output_shows_all=False):
            await self._dead_letters.read_later_input(self._admin, self._decoder)

    def _adopt(self, manifest: Manifest | None) -> None:
        self.manifest = manifest
        self._scope = Scope(chunked=manifest.chunked if manifest else None)
        self.stream, self._decoder = self._request.describe_worker(self._output_name, manifest)

    async def _wait_for_workers(self) -> str | None:
        ends: dict[str, int] = {}

        async def has_passed_ends() -> bool:
            spans = await self._admin.backlog_spans()
            return all(spans[name].start >= end for name, end in ends.items() if name in spans)

        # On Kafka, a worker may commit a message by forwarding it. The second pass waits for such messages.
        for _ in range(2):
            ends = {name: span.stop for name, span in (await self._admin.backlog_spans()).items()}
            if ends and not await self._wait_until(has_passed_ends):
                return await self._why_workers_are_behind()
        return None

    async def _why_workers_are_behind(self) -> str | None:
        status, stream = await self._admin.status(), self.stream
        lag = sum(each.lag for each in status.progress)
        if status.members and not lag:  # The last messages were removed, so no worker can commit them.
            return None
        behind = (
            f"The group {stream.group} has yet to process {counted(lag, 'message') if lag else 'the end'}"
        )
        if status.members:
            return f"{behind} of {stream.input}. Wait until its workers have caught up."
        hint = "" if self.manifest and self.manifest.group else ", or give their --input and --group"
        return f"{behind} of {stream.input}, and has no running worker. Start its workers{hint}."

    async def _wait_for_sink(self) -> str | None:
        end, first = comparable(await self._output.end()), (await self._client.checkpoint()).position
        position = first

        async def has_reached_end() -> bool:
            nonlocal position
            position = (await self._client.checkpoint()).position
            return position.reaches(end) and not position.undoing

        if await self._wait_until(has_reached_end):
            return None
        behind = f"{self.name} is behind its output {self.stream.output}"
        if position.positions != first.positions:
            return f"{behind}. Wait until its sink has caught up."
        return (
            f"{behind}, and its checkpoint did not move in {self._wait:g} s. Start its sink, or read its log."
        )

    async def _wait_until(self, condition: Callable[[], Awaitable[bool]]) -> bool:
        deadline = time.monotonic() + self._wait
        while not await condition():
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(POLL_SECONDS)
        return True

    def _read_states(self, ids: Sequence[str]) -> dict[str, DocumentState]:
        store, chunked = self._client.store, self._scope.chunked
        first_rows = {} if chunked else {each: each for each in ids}
        if chunked is not False:
            first_rows |= {chunk_id(each, 0): each for each in ids}
        stored = {document_id for document_id, _ in store.metadata([*first_rows])}
        versions = {first_rows[row]: each for row, each in store.versions([*first_rows]).items()}
        deleted = {name for name, each in versions.items() if RowVersion.decode(each).deleted} - stored
        return {name: DocumentState(name in stored, name in deleted, versions.get(name, "")) for name in ids}
