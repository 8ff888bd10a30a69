"""Rules for running several streams from one configuration file.

A "stream" here is one route from an input to an output, on either broker. A TOML file declares each stream in
a `[[stream]]` section, and one worker runs them all on a single copy of the model. options.py merges the
sources into one `Settings` for each stream: flags override the section, the section overrides environment
variables, and variables override the top of the file. This module holds the rules that involve more than one
stream:

- Settings of the process as a whole, such as the model, may not appear in a section (`SHARED`).
- Each stream has a unique name, which logs, errors and the metric label `stream` use (`name_streams`).
- A section with its own server does not inherit a password that is clearly meant for another server
  (`drop_foreign_credentials`).
- Streams on the same broker share no consumer group, and no stream reads what another writes
  (`refuse_conflicting_streams`).
- Under `up`, each stream has a collection of its own (`refuse_shared_collections`).
- A command that works on one stream, such as `tail`, must be told which (`only_one`).
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from itertools import permutations
from typing import Any, TypeVar

from embedstream.config.settings import BrokerSettings, LogSettings, ModelSettings, ServerSettings, Settings
from embedstream.config.urls import split_url
from embedstream.errors import SettingsError

S = TypeVar("S", bound=BrokerSettings)
_CHUNKING = {"overlong", "chunk_tokens", "chunk_overlap"}
_SHARED_GROUPS = (ModelSettings, LogSettings, ServerSettings)
# The settings that all streams of a process share. Chunking is the only model setting that may differ.
SHARED = {each.name for group in _SHARED_GROUPS for each in fields(group)} - _CHUNKING
SHARED |= {"metrics_port", "metrics_host", "forward_timeout", "processes"}
SHARED |= {"vector_cache", "vector_cache_bytes"}


def name_streams(streams: Sequence[S]) -> dict[str, S]:
    """Returns the streams by name. A stream is named after its input, such as "texts".

    If two streams have the same input, their names include the output: "texts>vectors". If the outputs are
    also the same, the names end with the stream's position in the list: "texts>vectors#2".
    """
    inputs = Counter(each.input for each in streams)
    names = [each.input if inputs[each.input] == 1 else f"{each.input}>{each.output}" for each in streams]
    unique = [name if names.count(name) == 1 else f"{name}#{n}" for n, name in enumerate(names, 1)]
    return dict(zip(unique, streams, strict=True))


def drop_foreign_credentials(values: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Removes inherited credentials that cannot be meant for the server that a section names.

    A section may name its own broker or Schema Registry, and still inherit a user name and password from a
    flag, a variable or the top of the file. We drop those if the section's URL has its own password, or if
    the URL is for Redis and the credentials are for Kafka's SASL.

    `values` holds the merged settings, and `own` holds only the section's. Both are keyed by field.
    """
    logins = {"broker": ("username", "password")}
    logins["schema_registry"] = ("schema_registry_user", "schema_registry_password")
    for server, login in logins.items():
        if server in own and own[server] == values[server]:
            url = split_url(own[server])
            is_for_kafka = url.address.startswith("redis") and "SASL" in values.get("security_protocol", "")
            if is_for_kafka or url.password or "password" in dict(url.options):
                values = values | {name: own.get(name) for name in login if name in values}
    return values


def refuse_conflicting_streams(streams: dict[str, Settings]) -> None:
    """Raises SettingsError if two streams on one broker would interfere with each other."""
    for (name, stream), (other_name, other) in permutations(streams.items(), 2):
        if _broker_identity(stream) != _broker_identity(other):
            continue
        if stream.group == other.group:
            raise SettingsError(
                f"The streams {name} and {other_name} would share the group {stream.group}.\n"
                "Give each [[stream]] its own output, or its own group."
            )
        if other.input in (stream.output, stream.dead_letter) or other.output == stream.dead_letter:
            written = other.output if other.output == stream.dead_letter else other.input
            raise SettingsError(
                f"The stream {name} writes to {written}, which {other_name} uses for something else.\n"
                "Give each input, output and dead-letter a name of its own."
            )


def refuse_shared_collections(streams: dict[str, Settings]) -> None:
    """Raises SettingsError if two streams' collections have one name. A search picks a collection by name."""
    for (name, stream), (other_name, other) in permutations(streams.items(), 2):
        if stream.collection == other.collection:
            raise SettingsError(
                f"The streams {name} and {other_name} would both fill the collection {stream.collection}.\n"
                "Give each [[stream]] its own output and its own collection."
            )


def _broker_identity(settings: Settings) -> tuple[str, str]:
    """Returns the broker's address and Redis database. Two streams share a broker if both are equal.

    The URLs redis://host/0, redis://host?db=0 and redis://host all name database 0, and give the same result.
    """
    url = split_url(settings.broker)
    address = url.address.rstrip("/")
    servers, _, last = address.rpartition("/")
    has_database = last.isdecimal() and servers.count("/") == (3 if "+sentinel:" in address else 2)
    servers, database = (servers, last) if has_database else (address, "0")
    return servers, dict(url.options).get("db") or database


def only_one(streams: dict[str, Settings], how: str) -> Settings:
    """Returns the settings for a command that works on one stream, or raises if the streams differ.

    `how` is the flag or variable that selects an input, for the error message.
    """
    first, *others = streams.values()
    if any(other != first for other in others):
        name, by_output, output = next(iter(streams)).partition(">")
        choice = (
            how.replace("input", "output").replace("INPUT", "OUTPUT") + output if by_output else how + name
        )
        fix = f"Pick one, as with {choice}."
        if re.search(r"#\d+$", output):
            fix = (
                "The streams whose names end in a number have the same input and output. "
                "Give each a file of its own."
            )
        found = f"the file has {len(streams)}: {', '.join(streams)}"
        raise SettingsError(f"This command works on one stream, and {found}.\n{fix}")
    return first
