"""`embedstream search`: embeds one query, and prints the nearest rows of a store."""

import argparse
import contextlib
from dataclasses import replace

from embedstream.backends import load_engine
from embedstream.config.parts import reader_settings
from embedstream.config.settings import ModelSettings, Settings
from embedstream.engine.client import BlockingClient
from embedstream.engine.jobs import Job
from embedstream.errors import BadMessage, SettingsError
from embedstream.messages.encode import pack
from embedstream.messages.fields import is_blank
from embedstream.messages.manifest import NO_QUERY_PROMPT
from embedstream.stores import make_store
from embedstream.stores import search as searching
from embedstream.stores.base import Hit
from embedstream.stores.conditions import MetadataFilter
from embedstream.stores.target import Target
from embedstream.terminal import say, say_on_stderr, shorten, write_json


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    searching.check_bounds(arguments.top, len(arguments.where))
    for text in arguments.where:  # rejects a wrong filter before we connect
        MetadataFilter.parse(text)
    if is_blank(arguments.query):
        raise SettingsError("The query is blank.")
    reader = reader_settings(settings)
    with contextlib.closing(make_store(reader.store)) as named:
        collection = named.alias_target() or settings.collection
    with contextlib.closing(make_store(replace(reader.store, collection=collection))) as store:
        target = Target(reader, collection, store.name, searching.require_checkpoint(store))
        where = [MetadataFilter.parse(text, target.metadata_fields) for text in arguments.where]
        model, prompt_name = _apply_prompt_flags(target.model(), settings, arguments)
        client: BlockingClient[Job] = BlockingClient(target.load(model, load_engine))
        with contextlib.closing(client):
            info = client.engine.info
            query_prompt = searching.QueryPrompt(model, info)
            # The collection may have been replaced while the model loaded, so we read its checkpoint again.
            checkpoint = searching.require_checkpoint(store)
            query_prompt.follow(searching.check_checkpoint(checkpoint, store.name, info))
            if query_prompt.is_missing and prompt_name:
                say_on_stderr(NO_QUERY_PROMPT)
            [(_, embeddings)] = client.as_completed([arguments.query], query_prompt.resolve(prompt_name))
        if isinstance(embeddings, BadMessage):
            raise embeddings
        query = embeddings[0]
        hits = store.search(query.vector, arguments.top, where, None)
    if query.truncated:
        say_on_stderr(f"Only the query's first {query.tokens} tokens were embedded.")
    if not hits:
        say_on_stderr(
            "No row matches. A --where value is JSON, so to match the string 7, write --where 'n=\"7\"'."
            if where
            else "The store has no rows."
        )
    if arguments.json:
        write_json([pack(hit._asdict(), "json") for hit in hits])
    else:
        say(*map(_describe, hits))
    return 0


def _apply_prompt_flags(
    model: ModelSettings, settings: Settings, arguments: argparse.Namespace
) -> tuple[ModelSettings, str | None]:
    """Returns the model's settings with the prompts that were given as flags, and the query's prompt name.

    This command often shares its environment variables and config file with the worker. A --prompt or
    --prompt-name that is set in those places is meant for documents, so the query gets the query prompt.
    """
    if getattr(arguments, "query-prompt") is not None:
        model = replace(model, query_prompt=settings.query_prompt)
    if arguments.prompt is None and getattr(arguments, "prompt-name") in (None, searching.QUERY_PROMPT):
        return model, searching.QUERY_PROMPT
    return replace(model, prompt=settings.prompt, prompt_name=settings.prompt_name), None


def _describe(hit: Hit) -> str:
    parts = [f"{hit.score:.3f}", shorten(hit.id, 48)]
    if hit.text is not None:
        parts.append(f'"{shorten(" ".join(hit.text.split()), 80)}"')
    if hit.metadata is not None:
        parts.append(shorten(pack(hit.metadata, "json").decode(), 80))
    return "  ".join(parts)
