"""The lines of `embedstream check`. A failure stops only the checks that depend on it."""

import dataclasses
import socket
from collections import Counter
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from embedstream.cli.connection import Connection, result_of
from embedstream.cli.display import counted, hanging, say, shorten
from embedstream.errors import BadMessage, EmbedstreamError, SettingsError
from embedstream.messages.decode import Decoder
from embedstream.messages.encode import Encoder
from embedstream.messages.records import Record
from embedstream.messages.results import decode_result, mixing_problem
from embedstream.messages.types import Document
from embedstream.settings import Settings
from embedstream.telemetry.logs import hide_secrets

if TYPE_CHECKING:
    from embedstream.engine.core import Engine

SAMPLE_MESSAGES = 100
_LOOKS_BACK = (20, 5000)  # for a vector among the output's deletes


class Checks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._statuses: list[int] = []  # of the failures

    def run(self) -> int:
        """The status that `run` would exit with: that of the first failure."""
        settings = self._settings
        # The broker is read first, so that no connection idles while a model downloads.
        sample: list[Record] | EmbedstreamError | None = None
        latest: bytes | EmbedstreamError | None = None
        with ExitStack() as stack:
            if connection := self._broker(stack):
                try:
                    sample = _last(connection, settings.input, SAMPLE_MESSAGES)
                except EmbedstreamError as error:
                    sample = error
                try:
                    latest = _latest_vector(connection, settings.output)
                except EmbedstreamError as error:
                    latest = error
        engine = self._model_and_device()
        if sample is None:
            self._skip("output", "input", because="the broker")
        else:
            self._output(latest, engine)
            self._input(sample, engine)
        if settings.metrics_port:
            self._metrics_port(settings.metrics_port)
        say("", f"{counted(len(self._statuses), 'check')} failed." if self._statuses else "Ready to run.")
        return self._statuses[0] if self._statuses else 0

    def _line(self, mark: str, subject: str, detail: str) -> None:
        say(*hanging(f"{mark:5} {subject:12} ", hide_secrets(detail, self._settings)))

    def _fail(self, subject: str, error: EmbedstreamError) -> None:
        self._statuses.append(error.exit_status)
        self._line("FAIL", subject, str(error))

    def _skip(self, *subjects: str, because: str) -> None:
        for subject in subjects:
            self._line("-", subject, f"Not checked: it needs {because}.")

    def _broker(self, stack: ExitStack) -> Connection | None:
        try:
            connection = stack.enter_context(Connection(self._settings))
            findings = connection.run(connection.admin.check())
        except EmbedstreamError as error:
            self._fail("broker", error)
            self._skip("topics", "permissions", because="the broker")
            return None
        for finding in findings:
            if finding.ok:
                self._line("ok", finding.subject, finding.detail)
            else:
                self._fail(finding.subject, EmbedstreamError(finding.detail))
        return connection

    def _model_and_device(self) -> "Engine | None":
        """When loading fails, a second try on the plainest device tells which of the two is at fault."""
        settings = self._settings
        engine = device_fault = _load(settings)
        if isinstance(engine, EmbedstreamError) and (
            settings.device.startswith("cuda") or settings.dtype != "auto"
        ):
            engine = _load(dataclasses.replace(settings, device="cpu", dtype="auto"))
        if isinstance(engine, EmbedstreamError):
            self._fail("model", engine)
        else:
            info = engine.info
            shape = f"{info.dimensions} dimensions, up to {info.max_tokens} tokens"
            self._line("ok", "model", f"{info.model}: {shape}, fingerprint {info.fingerprint}")

        if not isinstance(device_fault, EmbedstreamError):
            lanes = counted(info.lanes, "lane")
            runtime = f"{info.device}, with {info.backend} in {info.dtype}, on {lanes}"
            self._line("warn" if info.missing else "ok", "device", f"{runtime}\n{info.missing}".strip())
        elif str(device_fault) == str(engine):
            self._skip("device", because="the model")
        else:
            self._fail("device", device_fault)
        return None if isinstance(engine, EmbedstreamError) else engine

    def _output(self, latest: bytes | EmbedstreamError | None, engine: "Engine | None") -> None:
        name = self._settings.output
        if latest is None:
            self._line("ok", "output", f"{name} holds no vectors yet")
            return
        if engine is None:
            self._skip("output", because="the model")
            return
        try:
            if isinstance(latest, EmbedstreamError):
                raise latest
            problem = mixing_problem(latest, engine.info.fingerprint, self._settings.overlong == "chunk")
        except EmbedstreamError as error:
            self._line("warn", "output", f"Cannot tell which vectors {name} holds. {error}")
            return
        if problem is None:
            self._line("ok", "output", f"{name} holds vectors of the same fingerprint")
        elif self._settings.allow_mixed_output:
            self._line("warn", "output", problem.partition("\n")[0])
        else:
            self._fail("output", SettingsError(problem))

    def _input(self, sample: list[Record] | EmbedstreamError, engine: "Engine | None") -> None:
        if isinstance(sample, EmbedstreamError):
            self._fail("input", sample)
            return
        if not sample:
            self._line("ok", "input", f"{self._settings.input} holds no messages to try yet")
            return
        example, faults = self._decode(sample, engine)
        good = len(sample) - len(faults)
        lines = [f"{good} of the last {counted(len(sample), 'message')} can be read"]
        if example:
            lines.append(f'As in: id {shorten(example.id, 30)}, text "{shorten(example.text, 50)}"')
        first = {fault.reason: f"{source}: {fault.detail}" for source, fault in reversed(faults)}
        for reason, number in Counter(fault.reason for _, fault in faults).most_common():
            lines.append(f"{number} {reason}, as at {first[reason]}")
        if good:
            self._line("warn" if faults else "ok", "input", "\n".join(lines))
        else:
            self._fail(
                "input", EmbedstreamError("\n".join([*lines, "Check --input-format and --text-field."]))
            )

    def _decode(
        self, sample: list[Record], engine: "Engine | None"
    ) -> tuple[Document | None, list[tuple[str, BadMessage]]]:
        decoder = Decoder(self._settings)
        encoder = Encoder(self._settings.output_format, "", "", chunked=False)
        example, faults = None, []
        for record in sample:
            try:
                if isinstance(message := decoder.decode(record), Document):
                    encoder.seal(message)
                    if engine:
                        engine.prompt_for(message.prompt_name)
                    example = message
            except BadMessage as fault:
                faults.append((record.source, fault))
        return example, faults

    def _metrics_port(self, port: int) -> None:
        host = self._settings.metrics_host
        try:
            socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            ).close()
        except OSError as error:
            cure = "Give another --metrics-port or --metrics-host."
            self._fail("metrics", SettingsError(f"Cannot listen on {host}:{port}: {error.strerror}. {cure}"))
        else:
            self._line("ok", "metrics", f"{host}:{port} is free")


def _load(settings: Settings) -> "Engine | EmbedstreamError":
    try:
        from embedstream.engine.core import Engine

        with closing(Engine(settings)) as engine:
            return engine
    except EmbedstreamError as error:
        return error


def _last(connection: Connection, name: str, count: int) -> list[Record]:
    records = [record for records in connection.read(name, last=count) for record in records]
    return sorted(records, key=lambda record: record.timestamp_ms)


def _latest_vector(connection: Connection, name: str) -> bytes | None:
    for count in _LOOKS_BACK:
        records = _last(connection, name, count)
        for _, data in map(result_of, reversed(records)):
            if data and "vector" in decode_result(data):
                return data
        if len(records) < count:
            return None
    raise EmbedstreamError(f"Its last {count:,} messages are all deletes.")
