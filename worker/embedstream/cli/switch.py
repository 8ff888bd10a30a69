"""`embedstream switch`"""

import argparse
import asyncio
from functools import partial

from embedstream.brokers.session import run_interruptibly
from embedstream.cli.worker_settings import describe_worker, for_output
from embedstream.config.parts import ConnectionSettings
from embedstream.config.settings import Settings, StoreSettings
from embedstream.errors import SettingsError
from embedstream.switch.pipeline import Request
from embedstream.switch.session import Switch
from embedstream.terminal import progress_bar, say

REFUSED = 1


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    alias, collection = arguments.alias, settings.collection
    if not arguments.wait >= 0:
        raise SettingsError(f"--wait is {arguments.wait}, but must be 0 or more.")
    if not (alias and alias.isprintable()):
        raise SettingsError("ALIAS must be a printable name, such as articles.")
    request = Request(
        alias,
        settings.part(ConnectionSettings),
        settings.part(StoreSettings),
        # One set of flags cannot describe both pipelines, so a flag supplies only what a manifest lacks.
        lambda output, manifest: describe_worker(for_output(settings, output), manifest, overrides=()),
        settings.allow_incomplete,
        arguments.wait,
    )
    with asyncio.Runner() as runner, progress_bar(f"Switching {alias}", None) as update:
        switch = Switch(request, partial(update, 0))
        outcome = run_interruptibly(runner.get_loop(), switch.run())
    previous = outcome.previous
    if not outcome.switched:
        state = "was not created" if previous is None else f"still points at {previous}"
        result = f"The alias {alias} {state}. To switch in spite of this, give --allow-incomplete."
    elif previous is None:
        result = (
            f"The new alias {alias} points at {collection}. Give `search` and `serve` --collection {alias}."
        )
    elif previous == collection:
        result = f"The alias {alias} already points at {collection}."
    else:
        result = f"The alias {alias} now points at {collection}. To go back, switch it to {previous}."
    say(*outcome.problems, result)
    return 0 if outcome.switched else REFUSED
