"""Formats dates, times, timestamps and durations as ISO 8601, from a count of ticks.

There are two styles. Neither may ever change, because stored ids and digests depend on the exact text:

- `SCHEMA_STYLE` is for Avro, Protobuf and Kafka Connect values. A timestamp in a record's key or id field
  can be the document's id, and a timestamp in its metadata is hashed into the document's digest.
- `FILE_STYLE` is for Parquet columns. A timestamp can be the row's id, and a row that has no id gets a hash
  of its content, timestamps included.

If either style changed, a document that is sent again would be stored under a new id, beside its old copy.
"""

from datetime import date
from typing import NamedTuple

MILLIS, MICROS, NANOS = 10**3, 10**6, 10**9  # ticks in a second
_SECONDS_PER_DAY = 24 * 3600
_DAYS_PER_400_YEARS = 146_097
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_MAX_ORDINAL = date.max.toordinal()


class Style(NamedTuple):
    # Whether a quarter of a second is ".25". Otherwise a fraction has 3, 6 or 9 digits, as in ".250".
    trims_zeros: bool
    # Whether a year outside 1 to 9999, or a time outside one day, raises OverflowError.
    checks_range: bool


SCHEMA_STYLE = Style(trims_zeros=False, checks_range=True)
FILE_STYLE = Style(trims_zeros=True, checks_range=False)


def iso_date(days: int, style: Style = SCHEMA_STYLE) -> str:
    """Formats a number of days since 1970-01-01."""
    if 1 <= (ordinal := _EPOCH_ORDINAL + days) <= _MAX_ORDINAL:
        return date.fromordinal(ordinal).isoformat()
    if style.checks_range:
        raise OverflowError
    # Python's dates have only the years 1 to 9999, but the Gregorian calendar repeats every 400 years.
    cycles, days = divmod(days, _DAYS_PER_400_YEARS)
    day = date.fromordinal(_EPOCH_ORDINAL + days)
    return f"{day.year + 400 * cycles:04}{day.isoformat()[4:]}"


def iso_time(ticks: int, per_second: int, style: Style = SCHEMA_STYLE) -> str:
    """Formats a time of day. Some Parquet writers store durations as times, so the hours may exceed 23."""
    seconds, rest = divmod(abs(ticks), per_second)
    if style.checks_range and (ticks < 0 or seconds > _SECONDS_PER_DAY):  # PostgreSQL allows 24:00:00.
        raise OverflowError
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{'-' * (ticks < 0)}{clock}{fraction(rest, per_second, style)}"


def iso_timestamp(ticks: int, per_second: int, zone: str = "Z", style: Style = SCHEMA_STYLE) -> str:
    """Formats a number of ticks since the start of 1970. `zone` is "" for a timestamp with no time zone."""
    days, rest = divmod(ticks, per_second * _SECONDS_PER_DAY)
    return f"{iso_date(days, style)}T{iso_time(rest, per_second, style)}{zone}"


def iso_duration(ticks: int, per_second: int, style: Style = SCHEMA_STYLE) -> str:
    """Formats a duration as a number of seconds, such as "PT90S"."""
    seconds, rest = divmod(abs(ticks), per_second)
    return f"{'-' * (ticks < 0)}PT{seconds}{fraction(rest, per_second, style)}S"


def fraction(ticks: int, per_second: int, style: Style = SCHEMA_STYLE) -> str:
    """Formats a fraction of a second with its decimal point. Returns "" for zero."""
    if not ticks:
        return ""
    digits = f".{ticks * NANOS // per_second:09}"
    return digits.rstrip("0") if style.trims_zeros else digits.removesuffix("000").removesuffix("000")
