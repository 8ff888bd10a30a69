"""`embedstream up`"""

import argparse

from embedstream.config.settings import Settings
from embedstream.config.streams import refuse_shared_collections
from embedstream.errors import SettingsError


def execute(streams: dict[str, Settings], arguments: argparse.Namespace) -> int:
    for name, settings in streams.items():
        if not settings.store:
            raise SettingsError(
                f"--store is required{f' for the stream {name}' * (len(streams) > 1)}, as in --store "
                "postgresql://localhost/postgres.\nTo publish vectors without a store, use `embedstream run`."
            )
        if settings.processes > 1:
            raise SettingsError(
                "`up` is one process, so --processes must be 1.\nStart several copies of `up`, each with its "
                "own --port, or start `embedstream run --processes N` beside it."
            )
        is_one_redis = settings.store_address == settings.broker_address
        if is_one_redis and settings.collection in (settings.input, settings.output):
            raise SettingsError(
                f"The collection and a stream would both be the key {settings.collection} of one Redis "
                "database.\nGive another --collection, such as --collection index."
            )
    refuse_shared_collections(streams)
    # These imports take a while, so they come after the checks.
    from embedstream.up import Up
    from embedstream.waiting import run_service

    return run_service(Up(streams).run())
