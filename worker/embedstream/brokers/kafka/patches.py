"""All that reaches into aiokafka or extends it. Each part has a test, and the minor version is pinned."""

import asyncio
import logging
from typing import Any

from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.group import HeartbeatRequest, HeartbeatResponse_v1
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
)

_TEXT, _COMPACT_TEXT = String("utf-8"), CompactString("utf-8")


def silence_aiokafka() -> None:
    """Its debug lines hold passwords and texts, and its errors repeat ours many times a second."""
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL + 1)


def _request(key: int, version: int, asks: Schema, answers: Schema) -> Any:
    """A request in a version that aiokafka lacks: a class that takes the fields in order."""
    numbers = {"API_KEY": key, "API_VERSION": version}
    response = type("Response", (Response,), {**numbers, "SCHEMA": answers})
    struct = type("Struct", (RequestStruct,), {**numbers, "SCHEMA": asks, "RESPONSE_TYPE": response})

    class Added(Request[struct]):  # type: ignore[misc]
        API_KEY = key

        def __init__(self, *fields: object) -> None:
            self.fields = fields

        def build(self, request_struct_class: Any) -> Any:
            return request_struct_class(*self.fields)

    return Added


# Tells what this user may do to each topic, so that `check` need not try.
MetadataWithPermissions = _request(
    3,
    8,
    Schema(
        ("topics", Array(_TEXT)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
    ),
    Schema(
        ("throttle_time_ms", Int32),
        ("brokers", Array(("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        (
            "topics",
            Array(
                ("error_code", Int16),
                ("name", _TEXT),
                ("is_internal", Boolean),
                (
                    "partitions",
                    Array(
                        ("error_code", Int16),
                        ("partition", Int32),
                        ("leader", Int32),
                        ("leader_epoch", Int32),
                        ("replicas", Array(Int32)),
                        ("isr", Array(Int32)),
                        ("offline_replicas", Array(Int32)),
                    ),
                ),
                ("topic_authorized_operations", Int32),
            ),
        ),
        ("cluster_authorized_operations", Int32),
    ),
)

# Can refuse to answer while a transaction's offsets are pending, where older versions give the one before.
StableOffsetFetch = _request(
    9,
    7,
    Schema(
        ("group", _COMPACT_TEXT),
        (
            "topics",
            CompactArray(("name", _COMPACT_TEXT), ("partitions", CompactArray(Int32)), tagged_fields=()),
        ),
        ("require_stable", Boolean),
        tagged_fields=(),
    ),
    Schema(
        ("throttle_time_ms", Int32),
        (
            "topics",
            CompactArray(
                ("name", _COMPACT_TEXT),
                (
                    "partitions",
                    CompactArray(
                        ("partition", Int32),
                        ("offset", Int64),
                        ("leader_epoch", Int32),
                        ("metadata", _COMPACT_TEXT),
                        ("error_code", Int16),
                        tagged_fields=(),
                    ),
                ),
                tagged_fields=(),
            ),
        ),
        ("error_code", Int16),
        tagged_fields=(),
    ),
)

# Without the instance id, two workers that share one are never told so, and evict each other for ever.
_StaticHeartbeat = _request(
    12,
    3,
    Schema(("group", _TEXT), ("generation_id", Int32), ("member_id", _TEXT), ("group_instance_id", _TEXT)),
    HeartbeatResponse_v1.SCHEMA,
)


class Coordinator(GroupCoordinator):  # type: ignore[misc]
    async def _send_req(self, request: Any) -> Any:
        if self._closing.done():  # its tasks swallow a cancellation that arrives at the wrong moment
            raise asyncio.CancelledError
        if isinstance(request, HeartbeatRequest) and self._group_instance_id:
            request = _StaticHeartbeat(
                self.group_id, self.generation, self.member_id, self._group_instance_id
            )
        return await super()._send_req(request)

    async def abandon(self) -> None:
        """Stop at once, and send nothing more. `close` would wait for a broker that may be hung."""
        if not self._closing.done():
            self._closing.set_result(None)
        self.reset_generation()  # ends the heartbeat's loop, wherever the cancellation lands
        tasks = [self._coordination_task, self._heartbeat_task, self._commit_refresh_task]
        started = [task for task in tasks if task is not None]
        for task in started:
            task.cancel()
        await asyncio.gather(*started, return_exceptions=True)
