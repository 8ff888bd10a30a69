"""Runs one verification: connects, compares, repairs if asked, and gathers the report."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from embedstream.brokers.admin import Admin
from embedstream.brokers.feed import incomplete_clause
from embedstream.config.parts import ConnectionSettings, StreamSettings
from embedstream.config.settings import StoreSettings
from embedstream.errors import EmbedstreamError, first_line
from embedstream.messages.manifest import Manifest, why_input_was_lost
from embedstream.replay.decoding import CommandDecoder
from embedstream.sink.service import consumer_group_of
from embedstream.stores import make_store
from embedstream.stores.aliases import refuse_alias
from embedstream.stores.content import STORE_ID_SUFFIX
from embedstream.terminal import counted
from embedstream.verify.clients import LogReader, StoreClient, open_admin
from embedstream.verify.comparison import Comparison
from embedstream.verify.dead_letters import DeadLetters, key_of
from embedstream.verify.expected import ExpectedRows
from embedstream.verify.input_history import InputHistory
from embedstream.verify.repair import Repair
from embedstream.verify.report import Document, Repaired, Report, Rows
from embedstream.verify.scope import Scope
from embedstream.verify.spill import Spill, open_spill
from embedstream.verify.trace import Trace
from embedstream.verify.verdicts import Verdict

FIRST_IDS = 20


@dataclass(frozen=True)
class Request:
    connection: ConnectionSettings
    output: str
    group: str  # the consumer group in which we look first for the manifest
    store: StoreSettings
    # Returns the worker's stream settings and decoder, given the command's settings and the output's
    # manifest.
    describe_worker: Callable[[Manifest | None], tuple[StreamSettings, CommandDecoder]]
    repair: bool
    document_id: str | None
    wait_seconds: float


async def verify(request: Request, show_progress: Callable[[str], None]) -> Report:
    async with contextlib.AsyncExitStack() as stack:
        spill = stack.enter_context(open_spill())
        client = await stack.enter_async_context(StoreClient(make_store(request.store), request.output))
        if request.repair:
            await client.call(refuse_alias, client.store)
        checkpoint = await client.checkpoint()
        if request.repair:  # As a sink does, we first migrate the collection and notice a restore.
            await client.call(client.store.prepare)
            checkpoint = await client.checkpoint()
        output = await stack.enter_async_context(
            LogReader(request.connection, request.output, consumer_group_of(request.store), request.group)
        )
        copied = Manifest.decode(checkpoint.manifest) if checkpoint.manifest else None
        manifest = await output.manifest() or copied
        scope = Scope(request.document_id, manifest.chunked if manifest else None)
        may_round = request.store.store_kind == "qdrant"  # whose collections can have the datatype float16
        expected = ExpectedRows(output, client.store, spill, scope, may_round=may_round)
        # The manifest in the broker may have expired, or this user may not be allowed to read it. So we also
        # check the copy in the checkpoint.
        expected.incomplete = incomplete_clause(request.output, copied)
        comparison = Comparison(expected, client, spill, checkpoint, request.wait_seconds, show_progress)
        await comparison.refuse_missing_output()

        history = _History(request, manifest, comparison)
        await history.read_before_output()
        await comparison.run()
        repair = Repair(comparison, show_progress) if request.repair else None
        if repair:
            await repair.run()
        report = _report(request, history.stream, comparison, repair)
        await history.complete(report)
        return report


class _History:
    """Reads the input and the dead letters.

    If a read fails, we add a note to the report. The rest of the report is still valid.
    """

    def __init__(self, request: Request, manifest: Manifest | None, comparison: Comparison) -> None:
        self.stream, self._decoder = request.describe_worker(manifest)
        self._connection, self._manifest, self._comparison = request.connection, manifest, comparison
        self._expected, self._spill = comparison.expected, comparison.spill
        self._dead_letters: DeadLetters | None = None
        self._trace = None if request.document_id is None else Trace(request.document_id)
        self._input = InputHistory(self.stream.input)
        self._notes: list[str] = []

    async def read_before_output(self) -> None:
        self._expected.observers.append(self._input.observe_output)
        if self._trace:
            self._expected.observers.append(self._trace.observe_output)
            with self._optional(f"read the input {self.stream.input}"):
                async with self._admin() as admin:
                    await self._trace.read_input(admin, self.stream, self._decoder)
        with self._optional(f"read the dead letters in {self.stream.dead_letter}"):
            dead_letters = DeadLetters(self.stream, self._spill, self._expected.scope)
            async with self._admin() as admin:
                await dead_letters.read(admin)
                if self._trace:
                    await self._trace.read_dead_letters(admin, self.stream)
            self._dead_letters = dead_letters
            self._expected.observers.append(dead_letters.observe_output)

    async def complete(self, report: Report) -> None:
        report.lost_input = why_input_was_lost(self._manifest) if self._manifest else None
        with self._optional(
            f"tell whether the input {self.stream.input} has lost its start or has a backlog"
        ):
            async with self._expected.output.another(self.stream.input) as reader:
                report.input_complete = await self._input.has_start(reader)
            async with self._admin() as admin:
                report.input_backlog = sum(each.lag for each in (await admin.status()).progress)
        if dead_letters := self._dead_letters:
            is_untracked = self._manifest is not None and self._manifest.tracked is False
            if dead_letters.needs_input(output_shows_all=is_untracked and not self._expected.incomplete):
                with self._optional(f"look in {self.stream.input} for messages that resolve dead letters"):
                    async with self._admin() as admin:
                        await dead_letters.read_later_input(admin, self._decoder)
            report.unresolved_dead_letters = self._spill.count("dead_letters")
            report.counts_all_dead_letters = not dead_letters.of_other_groups
            if dead_letters.of_other_groups:
                self._notes.append(
                    f"The count leaves out {counted(dead_letters.of_other_groups, 'dead letter')} of another "
                    f"group than {self.stream.group}. Give the worker's --group."
                )
        if self._trace:
            report.document = self._document(self._trace, report)
        report.notes += self._notes

    def _document(self, trace: Trace, report: Report) -> Document:
        spill = self._spill
        keys = "SELECT key FROM expected WHERE summary NOT NULL UNION SELECT key FROM suspects"
        query = f"SELECT key, verdict FROM ({keys}) LEFT JOIN suspects USING (key) ORDER BY length(key), key"
        rows = {key.removesuffix(STORE_ID_SUFFIX): verdict or "equal" for key, verdict in spill.run(query)}
        # We need the number of the document's rows in the store. We use the number of its rows in the output,
        # or the number of unjudged rows if the output has none. That estimate is good enough if the store now
        # equals the output, apart from the rows that cannot be judged.
        held = spill.count("expected", "summary NOT NULL") or report.found[Verdict.UNJUDGED].count
        has_dead_letter = bool(spill.count("dead_letters", "key = ?", key_of(trace.document_id)))
        return Document(
            trace, trace.stop(differs=report.differs, stored_rows=held, has_dead_letter=has_dead_letter), rows
        )

    @contextlib.contextmanager
    def _optional(self, action: str) -> Iterator[None]:
        try:
            yield
        except EmbedstreamError as error:
            self._notes.append(f"Cannot {action}: {first_line(error)}.")

    def _admin(self) -> contextlib.AbstractAsyncContextManager[Admin]:
        return open_admin(self._connection, self.stream)


def _report(
    request: Request, stream: StreamSettings, comparison: Comparison, repair: Repair | None
) -> Report:
    spill, has_moved = comparison.spill, bool(repair and repair.moved_checkpoint)
    report = Report(
        request.output,
        comparison.client.name,
        stream.input,
        comparison.output_rows,
        comparison.stored_rows,
        {verdict: _rows(spill, "suspects", _having(verdict)) for verdict in Verdict},
        comparison.expected.incomplete,
        _sink_problem(comparison, request.wait_seconds, has_moved),
        sink_is_blocked=bool(comparison.sink_loss) and not has_moved,
        is_repair_refused=bool(comparison.foreign_result),
    )
    if comparison.expected.output.stalled_at:
        report.notes.append(f"An open transaction hides the newest results in {request.output}.")
    if repair:
        unrepaired = _rows(
            spill, "suspects", f"key IN repairs OR key IN refused OR {_having(Verdict.UNREPAIRABLE)}"
        )
        report.repaired = Repaired(
            report.differences - unrepaired.count, unrepaired, repair.refusal, has_moved
        )
    return report


def _having(verdict: Verdict) -> str:
    """Returns the SQL condition for the suspects that the report lists under this verdict."""
    if verdict not in (Verdict.MISSING, Verdict.EXTRA):
        return f"verdict = '{verdict}'"
    row = "IS NULL" if verdict is Verdict.MISSING else "NOT NULL"
    return f"verdict = '{verdict}' OR (verdict = '{Verdict.UNREPAIRABLE}' AND suspects.summary {row})"


def _rows(spill: Spill, source: str, where: str) -> Rows:
    joined = f"{source} LEFT JOIN expected USING (key)"
    query = f"SELECT coalesce(id, key) FROM {joined} WHERE {where} ORDER BY key LIMIT ?"
    return Rows(
        spill.count(source, where),
        [row_id.removesuffix(STORE_ID_SUFFIX) for (row_id,) in spill.run(query, FIRST_IDS)],
    )


def _sink_problem(comparison: Comparison, wait_seconds: float, has_moved: bool) -> str | None:
    if loss := comparison.sink_loss:
        if has_moved:
            return f"The sink could not go on from its checkpoint, because {loss.clause}."
        advice = loss.advice(is_output_complete=not comparison.expected.incomplete)
        return f"The sink cannot go on from its checkpoint, because {loss.clause}. {advice}"
    if comparison.sink_is_ahead:
        cure = "" if has_moved else " A running sink undoes their changes."
        return f"The output has lost results that the sink had applied, as in a failover.{cure}"
    if source := comparison.foreign_result:
        return f"The sink stops at {source}, because that result is from another model."
    if comparison.sink_is_stopped:
        return (
            f"The sink is stopped or stuck: results are waiting, and its checkpoint did not move in "
            f"{wait_seconds:g} s. Start the sink, or read its log."
        )
    return None
