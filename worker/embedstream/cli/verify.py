"""`embedstream verify`"""

import argparse
import asyncio
import contextlib
import gc
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from embedstream.brokers.session import run_interruptibly
from embedstream.config.parts import CatalogSettings, ConnectionSettings, InputSettings, StreamSettings
from embedstream.config.settings import Settings, StoreSettings
from embedstream.errors import EmbedstreamError, SettingsError
from embedstream.messages.manifest import Manifest, is_abbreviated
from embedstream.replay.decoding import CommandDecoder
from embedstream.terminal import progress_bar, say, write_json
from embedstream.verify.session import Request, verify

DIFFERENT = 1


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    if not arguments.wait >= 0:
        raise SettingsError(f"--wait is {arguments.wait}, but must be 0 or more.")
    if arguments.id is not None and not (
        arguments.id and arguments.id.encode(errors="replace").decode() == arguments.id
    ):
        raise SettingsError("--id is empty or is not UTF-8. Give a document's id.")
    request = Request(
        settings.part(ConnectionSettings),
        settings.output,
        settings.group,
        settings.part(StoreSettings),
        partial(_describe_worker, settings, arguments),
        arguments.repair,
        arguments.id,
        arguments.wait,
    )
    with (
        _fewer_collections(),
        asyncio.Runner() as runner,
        progress_bar(f"Verifying {settings.collection}", None) as update,
    ):
        report = run_interruptibly(runner.get_loop(), verify(request, partial(update, 0)))
    if arguments.json:
        write_json([json.dumps(report.as_json()).encode()])
    else:
        say(*report.lines())
    if report.differs:
        return DIFFERENT
    if report.repaired and report.sink_is_blocked:
        raise EmbedstreamError("The repair is incomplete: the sink still cannot go on from its checkpoint.")
    return DIFFERENT if report.sink_is_blocked else 0


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """Makes garbage collection less frequent.

    Each page of data that `verify` reads creates thousands of short-lived objects. At the default frequency,
    garbage collection would take a tenth of the running time.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _describe_worker(
    settings: Settings, arguments: argparse.Namespace, manifest: Manifest | None
) -> tuple[StreamSettings, CommandDecoder]:
    """Works out the worker's settings. If this command was not given a setting, the manifest supplies it."""
    if manifest:
        recorded: dict[str, Any] = {
            name: value
            for name, default in _defaults(settings.output).items()
            if (value := getattr(manifest, name))
            and not is_abbreviated(value)
            and getattr(settings, name) == default
            and getattr(arguments, name.replace("_", "-")) is None
        }
        if manifest.id_field == "" and settings.input_format == "auto":
            # The manifest's id field is empty only for change events, whose ids come from their keys.
            recorded["input_format"] = "debezium"
        settings = replace(settings, **recorded)
    decoder = CommandDecoder(settings.part(InputSettings), settings.part(CatalogSettings))
    return settings.part(StreamSettings), decoder


def _defaults(output: str) -> dict[str, str]:
    defaults = Settings(output=output, input=f"{output}.input")
    names = ("group", "dead_letter", "id_field", "key_format")
    return {"input": Settings.input} | {name: getattr(defaults, name) for name in names}
