"""Finds when the change behind an output record entered the input. No I/O and no clock."""

import contextlib
from collections.abc import Mapping
from typing import Any

from embedstream.errors import EmbedstreamError
from embedstream.messages.records import Record
from embedstream.messages.results import decode_result
from embedstream.messages.versions import TIMESTAMP_HEADER


def origin_timestamp(record: Record, result: Mapping[str, Any] | None = None) -> int:
    """Returns the timestamp of the input message that caused this result or delete, in milliseconds.

    `result` is the record's decoded value, if the caller has it. A result of 0.1.0 has no timestamp, and a
    producer may not have set one. We then return the time at which the record was published.
    """
    if result is None:
        with contextlib.suppress(EmbedstreamError, RecursionError):
            result = decode_result(record.value or b"")
    found = result.get("timestamp") if result else None
    if found is None and (header := record.header(TIMESTAMP_HEADER)):  # A Kafka tombstone has no value.
        with contextlib.suppress(ValueError):
            found = int(header)
    # No change enters the input after its result is published, whatever the producer's clock says.
    return found if type(found) is int and 0 < found < record.timestamp_ms else record.timestamp_ms
