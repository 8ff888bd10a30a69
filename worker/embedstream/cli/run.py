"""Run a worker: embed what arrives on the input, until stopped."""

import argparse

from embedstream.settings import GROUPS as ALL_GROUPS
from embedstream.settings import LogSettings, Settings

GROUPS = tuple(group for group in ALL_GROUPS if group is not LogSettings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes settings alone."""


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    import asyncio

    from embedstream.service import Service

    try:
        from uvloop import new_event_loop
    except ImportError:
        loop = asyncio.new_event_loop()
    else:
        loop = new_event_loop()

    async def serve() -> int:
        return await Service(settings).run()

    return loop.run_until_complete(serve())
