"""`embedstream check` runs the start-up checks, changes nothing, and prints a line for each check.

If a check fails, only the checks that depend on that check are skipped.
"""

import argparse
import dataclasses
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeVar

from embedstream.backends import load_engine
from embedstream.brokers import make_feed
from embedstream.brokers.session import AdminSession
from embedstream.cli.committed import not_yet_passed
from embedstream.cli.key_clash import refuse_key_clash
from embedstream.cli.truncate_scan import refuse_later_truncates
from embedstream.config.parts import (
    CacheSettings,
    CatalogSettings,
    ConnectionSettings,
    InputSettings,
    broker_parts,
)
from embedstream.config.settings import ModelSettings, Settings, SinkSettings, StoreSettings
from embedstream.documents.markup import extract, no_visible_text
from embedstream.engine.cache.vectors import check_cache
from embedstream.engine.core import Engine
from embedstream.errors import BadMessage, DeviceMemoryError, EmbedstreamError, SettingsError
from embedstream.messages.decode import Decoder
from embedstream.messages.encode import Encoder
from embedstream.messages.records import Record
from embedstream.messages.types import Delete, Document, Invalid
from embedstream.registry.catalog import Catalog
from embedstream.registry.client import RegistryError
from embedstream.sink.preflight import check_store
from embedstream.sink.service import consumer_group_of
from embedstream.telemetry.health import Health
from embedstream.telemetry.health_server import HealthServer
from embedstream.telemetry.logs import hide_secrets
from embedstream.terminal import counted, hanging_indent, say, shorten
from embedstream.worker.startup import OutputState, check_output, read_output
from embedstream.worker.supervisor.shares import Share, allocate_shares
from embedstream.worker.work_item import stop_error

T = TypeVar("T")

SAMPLE_MESSAGES, SAMPLE_BYTES = 100, 16 << 20
_SIZE_PROBE_MESSAGES = 3


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    return Checks(settings).run()


class _Decoded(NamedTuple):
    documents: list[Document]
    deletes: list[str]  # the location in the input (`Record.source`) of each delete message
    errors: list[tuple[str, BadMessage]]
    stops: dict[Record, SettingsError]  # the messages at which a worker would stop


class Checks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._share: Share | None = None  # with --processes, the first child process's cores and GPU
        self._statuses: list[int] = []  # the exit status of each failed check
        self._catalog: Catalog | None = None

    def run(self) -> int:
        """Runs the checks, and returns 0 if they all pass.

        Otherwise this returns the exit status of the first failure, as `embedstream run` would.
        """
        settings, partitions = self._settings, None
        # The broker is read first, so that no connection idles while a model downloads.
        with ExitStack() as stack:
            if session := self._broker(stack):
                sample = _attempt(_read_sample, session, settings.input, SAMPLE_MESSAGES)
                output = _attempt(session.run, read_output(session.admin, settings))
                if settings.after_truncate:
                    sample = _attempt(refuse_later_truncates, session, settings) or sample
                if settings.processes > 1 and settings.broker_kind == "kafka":
                    partitions = _attempt(_count_partitions, session)
        if settings.schema_registry:
            self._registry(sample if session and isinstance(sample, list) else [])
        if SettingsError.exit_status in self._statuses:
            self._skip("model", "device", "output", "input", because="valid settings")
            return self._conclude()
        if settings.processes > 1:
            self._processes(partitions if isinstance(partitions, int) else 0)
        engine = self._model_and_device()
        if session:
            self._output(output, engine)
            self._input(sample, engine)
        else:
            self._skip("output", "input", because="the broker")
        if settings.vector_cache_kind != "none":
            self._vector_cache()
        if settings.store:
            self._store(engine, has_broker=bool(session))
        if port := settings.metrics_port:
            server = _attempt(HealthServer, settings.metrics_host, port, Health())
            if isinstance(server, HealthServer):
                server.listener.close()
                self._line("ok", "metrics", f"{settings.metrics_host}:{port} is free")
            else:
                self._fail("metrics", server)
        return self._conclude()

    def _conclude(self) -> int:
        say("", f"{counted(len(self._statuses), 'check')} failed." if self._statuses else "Ready to run.")
        return self._statuses[0] if self._statuses else 0

    def _line(self, mark: str, subject: str, detail: str) -> None:
        say(*hanging_indent(f"{mark:5} {subject:12} ", hide_secrets(detail, self._settings.secrets)))

    def _fail(self, subject: str, error: EmbedstreamError) -> None:
        self._statuses.append(error.exit_status)
        advice = self._share.memory_advice if self._share and isinstance(error, DeviceMemoryError) else ""
        self._line("FAIL", subject, str(error) + advice)

    def _skip(self, *subjects: str, because: str) -> None:
        for subject in subjects:
            self._line("-", subject, f"Not checked: it needs {because}.")

    def _broker(self, stack: ExitStack) -> AdminSession | None:
        try:
            session = stack.enter_context(AdminSession(*broker_parts(self._settings)))
            findings = session.run(session.admin.check())
        except EmbedstreamError as error:
            bad_settings = isinstance(error, SettingsError)
            self._fail("settings" if bad_settings else "broker", error)
            self._skip(
                *["broker"] * bad_settings,
                "topics",
                "permissions",
                because="valid settings" if bad_settings else "the broker",
            )
            return None
        for finding in findings:
            if finding.ok:
                self._line("ok", finding.subject, finding.detail)
            else:
                self._fail(finding.subject, finding.error(finding.detail))
        return session

    def _registry(self, sample: list[Record]) -> None:
        """Tests the schema registry by fetching the schemas that the sampled messages use.

        If the messages use no schema, the check lists the registry's subjects instead.
        """
        try:
            catalog = Catalog(self._settings.part(CatalogSettings), self._settings.part(InputSettings))
            catalog.load(sample)
            address = catalog.client.address
            if kinds := Counter(catalog.kinds.values()):
                found = ", ".join(counted(number, f"{kind} schema") for kind, number in kinds.items())
                self._line("ok", "registry", f"{address} has {found} used by the input")
            elif not isinstance(subjects := _attempt(catalog.client.subjects), RegistryError):
                assert isinstance(subjects, list)
                self._line("ok", "registry", f"{address} answers, with {counted(len(subjects), 'subject')}")
            elif subjects.status == 403:
                self._line("warn", "registry", f"{address} answers, but does not allow listing subjects")
            else:
                raise subjects
        except EmbedstreamError as error:
            self._fail("registry", error)
        else:
            self._catalog = catalog

    def _processes(self, partitions: int) -> None:
        settings = self._settings
        if isinstance(shared := _attempt(allocate_shares, settings), EmbedstreamError):
            self._fail("processes", shared)
            return
        shares, core_warning = shared
        warnings = [core_warning] if core_warning else []
        if 0 < partitions < len(shares):
            warnings.append(
                f"{settings.input} has {counted(partitions, 'partition')}, so {len(shares) - partitions} "
                "would stand by and leave their cores idle. Add partitions, or give fewer --processes."
            )
        lines = [f"{number} with {share}" for share, number in Counter(map(str, shares)).items()]
        if settings.group_instance_id and settings.broker_kind == "kafka":
            names = [share.of(settings).group_instance_id for share in shares]
            lines.append(f"Static members {names[0]} to {names[-1]}")
        self._line("warn" if warnings else "ok", "processes", "\n".join([*lines, *warnings]))
        self._share = shares[0]

    def _model_and_device(self) -> Engine[Any] | None:
        """Loads the model, and prints the "model" and "device" lines.

        If loading fails, and the user asked for a GPU or a specific --dtype, we try again on the CPU with the
        default dtype. The second try shows whether the model or the device is at fault.
        """
        settings = (self._share.of(self._settings) if self._share else self._settings).part(ModelSettings)
        engine = on_device = _attempt(_load, settings)
        plain = not settings.device.startswith("cuda") and settings.dtype == "auto"
        if isinstance(engine, EmbedstreamError) and not plain:
            engine = _attempt(_load, dataclasses.replace(settings, device="cpu", dtype="auto"))
        if isinstance(engine, EmbedstreamError):
            self._fail("model", engine)
        else:
            info = engine.info
            shape = f"{info.dimensions} dimensions, up to {info.max_tokens} tokens"
            self._line("ok", "model", f"{info.model}: {shape}, fingerprint {info.fingerprint}")

        if not isinstance(on_device, EmbedstreamError):
            lanes = counted(info.lanes, "lane")
            runtime = f"{info.device}, with {info.backend} in {info.dtype}, on {lanes}"
            self._line("warn" if info.missing else "ok", "device", f"{runtime}\n{info.missing}".strip())
        elif str(on_device) == str(engine):
            self._skip("device", because="the model")
        else:
            self._fail("device", on_device)
        return None if isinstance(engine, EmbedstreamError) else engine

    def _output(self, output: OutputState | EmbedstreamError, engine: Engine[Any] | None) -> None:
        name = self._settings.output
        if isinstance(output, EmbedstreamError):
            self._fail("output", output)
        elif engine is None:
            self._skip("output", because="the model")
        elif isinstance(
            plan := _attempt(check_output, self._settings, engine.info, output), EmbedstreamError
        ):
            self._fail("output", plan)
        else:
            self._settings = plan.settings
            if plan.warnings:
                self._line("warn", "output", "\n".join(plan.warnings))
            elif output.latest or output.manifests:
                verb = "holds" if output.latest else "is for"
                self._line("ok", "output", f"{name} {verb} vectors of the same fingerprint")
            else:
                self._line("ok", "output", f"{name} holds no vectors yet")

    def _vector_cache(self) -> None:
        if isinstance(found := _attempt(check_cache, self._settings.part(CacheSettings)), EmbedstreamError):
            self._fail("vector cache", found)
        else:
            is_usable, detail = found
            self._line("ok" if is_usable else "warn", "vector cache", detail)

    def _store(self, engine: Engine[Any] | None, *, has_broker: bool) -> None:
        if clash := _attempt(refuse_key_clash, self._settings):
            self._fail("store", clash)
            return
        if engine is None:
            self._skip("store", because="the model")
            return
        settings, info = self._settings.part(StoreSettings), engine.info
        output, connection = self._settings.output, self._settings.part(ConnectionSettings)
        group, options = consumer_group_of(settings), self._settings.part(SinkSettings)
        feed = make_feed(connection, output, group, self._settings.group) if has_broker else None
        found = _attempt(check_store, settings, output, info.fingerprint, info.dimensions, feed, options)
        if isinstance(found, EmbedstreamError):
            self._fail("store", found)
        else:
            self._line("ok", "store", found)

    def _input(self, sample: list[Record] | EmbedstreamError, engine: Engine[Any] | None) -> None:
        if isinstance(sample, EmbedstreamError):
            self._fail("input", sample)
            return
        if not sample:
            self._line("ok", "input", f"{self._settings.input} holds no messages to try yet")
            return
        if self._settings.schema_registry and not self._catalog:
            self._skip("input", because="the registry")
            return
        if isinstance(decoded := _attempt(self._decode, sample, engine), EmbedstreamError):
            self._fail("input", decoded)
            return
        documents, deletes, errors, stops = decoded
        if ahead := not_yet_passed(self._settings, list(stops)):
            self._fail("input", stops[ahead[0]])
            return
        good = len(sample) - len(errors) - len(stops)
        lines = [f"{good} of the last {counted(len(sample), 'message')} can be read"]
        if stops:
            passed = f"The group has already passed {counted(len(stops), 'message')} at which a worker stops"
            lines.append(f"{passed}, so the index may be wrong. A new group would be told:")
            lines.append(str([*stops.values()][-1]))
        for example in documents[-1:]:
            lines.append(f'Example: id {shorten(example.id, 30)}, text "{shorten(example.text, 50)}"')
        prefix = self._settings.chunk_prefix_field
        if unprefixed := bool(prefix and documents and not any(each.prefix for each in documents)):
            lines.append(f"No message has text in {prefix!r}. Check --chunk-prefix-field.")
        if self._settings.delete_when:
            lines.append(f"{len(deletes)} of them would count as deletes, with --delete-when")
        first = {fault.reason: f"{source}: {fault.detail}" for source, fault in reversed(errors)}
        for reason, number in Counter(fault.reason for _, fault in errors).most_common():
            lines.append(f"{number} {reason}, for example at {first[reason]}")
        if key_mismatches := [
            document.key_mismatch_advice for document in documents if document.key_mismatch_advice
        ]:
            count = len(key_mismatches)
            cause = f"The keys of {count} of them do not match their ids, so tombstones cannot delete them"
            lines.append(f"{cause}. {key_mismatches[-1]}.")
        if good or stops:
            has_warning = errors or stops or key_mismatches or unprefixed
            self._line("warn" if has_warning else "ok", "input", "\n".join(lines))
        else:
            lines.append("Check --input-format and --text-field.")
            self._fail("input", EmbedstreamError("\n".join(lines)))

    def _decode(self, sample: list[Record], engine: Engine[Any] | None) -> _Decoded:
        schemas = self._catalog.readers if self._catalog else None
        decoder = Decoder(self._settings.part(InputSettings), schemas)
        encoder = Encoder(self._settings.output_format, "", "", chunked=False)
        decoded = _Decoded([], [], [], {})
        for record in sample:
            try:
                if isinstance(message := decoder.decode(record), Invalid):
                    raise stop_error(record, message) if message.stops_worker else message.error
                if isinstance(message, Document):
                    encoder.pack_metadata(message)
                    if engine:
                        engine.prompt_for(message.prompt_name)
                    message = self._without_markup(message)
                if isinstance(message, Document):
                    decoded.documents.append(message)
                elif isinstance(message, Delete):
                    decoded.deletes.append(record.source)
            except BadMessage as fault:
                decoded.errors.append((record.source, fault))
            except SettingsError as error:
                decoded.stops[record] = error
        return decoded

    def _without_markup(self, document: Document) -> Document | Delete:
        markup = document.markup or self._settings.markup
        if markup == "none" or document.partial:
            return document
        document.text = extract(document.parts or [document.text], markup).text
        if document.text:
            return document
        if self._settings.track_documents and not document.id_is_source:
            return Delete(document.id)
        raise no_visible_text()


def _attempt(function: Callable[..., T], *arguments: object) -> T | EmbedstreamError:
    """Returns the function's result. If the function raises an EmbedstreamError, returns that error."""
    try:
        return function(*arguments)
    except EmbedstreamError as error:
        return error


def _load(settings: ModelSettings) -> Engine[Any]:
    with closing(load_engine(settings)) as engine:
        return engine


def _read_sample(session: AdminSession, name: str, count: int) -> list[Record]:
    """Returns up to `count` of the newest records, oldest first. They total at most about SAMPLE_BYTES."""
    # The broker's client may fetch all `count` messages into memory at once. So we first read a few messages
    # to learn their size. If `count` messages of that size would exceed SAMPLE_BYTES, we lower `count`.
    if count > _SIZE_PROBE_MESSAGES and (few := _read_sample(session, name, _SIZE_PROBE_MESSAGES)):
        count = min(
            count, max(_SIZE_PROBE_MESSAGES, SAMPLE_BYTES // (1 + max(record.size for record in few)))
        )
    records: deque[Record] = deque()
    size = 0
    for record in (record for records in session.read(name, last=count) for record in records):
        records.append(record)
        size += record.size
        while size > SAMPLE_BYTES and len(records) > 1:
            size -= records.popleft().size
    return sorted(records, key=lambda record: record.timestamp_ms)


def _count_partitions(session: AdminSession) -> int:
    return len(session.run(session.admin.status()).progress)
