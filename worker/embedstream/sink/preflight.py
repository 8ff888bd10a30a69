"""Tells `embedstream check` whether a sink would start on a collection, or which error would stop it."""

import asyncio
import contextlib

from embedstream.brokers.feed import Feed, Position
from embedstream.config.settings import SinkSettings, StoreSettings
from embedstream.sink.completeness import incomplete_error, predict_loss
from embedstream.sink.writer import read_checkpoint, restarted_if_emptied
from embedstream.stores import make_store
from embedstream.stores.aliases import refuse_alias
from embedstream.stores.base import Checkpoint, Store
from embedstream.stores.search import refuse_other_fingerprint
from embedstream.waiting import in_thread


def check_store(
    settings: StoreSettings,
    output: str,
    fingerprint: str,
    dimensions: int,
    feed: Feed | None,
    options: SinkSettings | None = None,
) -> str:
    """Returns a description of the collection, or raises the error that would stop a sink. Writes nothing.

    `feed` reads the output. It is None if the broker cannot be reached.
    """
    with contextlib.closing(make_store(settings)) as store:
        refuse_alias(store)
        if saved := read_checkpoint(store, output):
            refuse_other_fingerprint(store, fingerprint)
            saved = restarted_if_emptied(store, saved)
        store.check_can_write(dimensions)
        remark = asyncio.run(_resume(feed, store, output, saved, options or SinkSettings())) if feed else ""
        state = f"{store.name} is for this output and fingerprint"
        return (state if saved else f"a sink will set up {store.name}") + remark


async def _resume(
    feed: Feed, store: Store, output: str, saved: Checkpoint | None, options: SinkSettings
) -> str:
    """Reads once from the checkpoint, as a sink would. Returns a remark to add to the description.

    The read raises an error if the output has been deleted and recreated since the position was saved.
    """
    try:
        await feed.connect()
        if options.trim_output:
            await feed.check_can_trim()
        feed.seek(position := saved.position if saved else Position())
        page = await feed.read(1, 1)
        loss = await predict_loss(feed, store, output, saved, page, in_thread)
        if loss and not options.allow_incomplete:
            raise await incomplete_error(feed, store.name, loss, saved)
        if loss:
            return f"; a sink will go on although {loss.clause}"
        will_undo = saved and (page.rolled_back or position.undoing)
        return "; a sink will undo results that the output has lost" if will_undo else ""
    finally:
        await feed.close()
