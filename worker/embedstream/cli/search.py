"""`embedstream search`: embeds one query, and prints the nearest rows of a store."""

import argparse
import contextlib

from embedstream.backends import load_engine
from embedstream.config.parts import query_model
from embedstream.config.settings import Settings, StoreSettings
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
from embedstream.terminal import say, say_on_stderr, shorten, write_json


def execute(settings: Settings, arguments: argparse.Namespace) -> int:
    searching.check_bounds(arguments.top, len(arguments.where))
    where = [MetadataFilter.parse(text, settings.metadata_field) for text in arguments.where]
    if is_blank(arguments.query):
        raise SettingsError("The query is blank.")
    # This command often shares its environment variables and config file with the worker. A prompt that is
    # set in those places is meant for documents, so the query gets the query prompt instead. --prompt and
    # --prompt-name apply only if they are given as flags.
    has_own_prompt = arguments.prompt is not None or getattr(arguments, "prompt-name") not in (None, "query")
    prompt_name, model = None if has_own_prompt else searching.QUERY_PROMPT, query_model(settings)
    with contextlib.closing(make_store(settings.part(StoreSettings))) as store:
        searching.require_checkpoint(store)  # reject an unusable store before the slow model load
        client: BlockingClient[Job] = BlockingClient(load_engine(model))
        with contextlib.closing(client):
            info = client.engine.info
            query_prompt = searching.QueryPrompt(model, info)
            query_prompt.follow(searching.check_model(store, info.fingerprint, info.computation))
            if query_prompt.is_missing and not has_own_prompt:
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


def _describe(hit: Hit) -> str:
    parts = [f"{hit.score:.3f}", shorten(hit.id, 48)]
    if hit.text is not None:
        parts.append(f'"{shorten(" ".join(hit.text.split()), 80)}"')
    if hit.metadata is not None:
        parts.append(shorten(pack(hit.metadata, "json").decode(), 80))
    return "  ".join(parts)
