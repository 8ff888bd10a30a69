"""`embedstream verify`"""

import argparse
import asyncio
import contextlib
import gc
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from embedstream.brokers.session import run_interruptibly
from embedstream.cli.worker_settings import RECORDED, changed_settings, describe_worker, for_output
from embedstream.config.parts import ConnectionSettings
from embedstream.config.settings import Settings, StoreSettings
from embedstream.errors import EmbedstreamError, SettingsError
from embedstream.stores import make_store
from embedstream.stores.search import require_checkpoint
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
    if not arguments.repair:
        settings = _through_alias(settings)
    flags = {name for name in RECORDED if getattr(arguments, name.replace("_", "-")) is not None}
    request = Request(
        settings.part(ConnectionSettings),
        settings.output,
        settings.group,
        settings.part(StoreSettings),
        partial(describe_worker, settings, overrides=flags | changed_settings(settings)),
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


def _through_alias(settings: Settings) -> Settings:
    """If --collection is an alias, returns the settings for its collection and that collection's output."""
    with contextlib.closing(make_store(settings.part(StoreSettings))) as alias:
        if (target := alias.alias_target()) is None:
            return settings
    settings = replace(settings, collection=target)
    with contextlib.closing(make_store(settings.part(StoreSettings))) as store:
        return for_output(settings, require_checkpoint(store).output)
