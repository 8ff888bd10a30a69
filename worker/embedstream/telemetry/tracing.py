"""Turns OpenTelemetry tracing on if the standard OTEL_ variables ask for it.

While tracing is off, `tracer` returns None, so we neither import OpenTelemetry nor look at a message.
"""

import functools
import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from embedstream.telemetry.spans import Tracer

log = logging.getLogger(__name__)

FLUSH_SECONDS = 2  # the longest time that the last spans may delay the exit


def exporter_names(variables: Mapping[str, str]) -> list[str]:
    """Returns the exporters that the variables ask for. An OTLP endpoint alone asks for `otlp`."""
    if variables.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    has_endpoint = any(variables.get(f"OTEL_EXPORTER_OTLP_{each}ENDPOINT") for each in ("", "TRACES_"))
    listed = variables.get("OTEL_TRACES_EXPORTER", "").strip().lower() or ("otlp" if has_endpoint else "")
    return [name for name in map(str.strip, listed.split(",")) if name not in ("", "none")]


@functools.cache
def tracer() -> "Tracer | None":
    """Returns the process's tracer, and sets it up at the first call.

    A cluster may set these variables for every pod. So if tracing cannot start, we warn and run without it.
    """
    if not (names := exporter_names(os.environ)):
        return None
    try:
        from embedstream.telemetry.span_export import make_provider
        from embedstream.telemetry.spans import Tracer

        return Tracer(make_provider(names))
    except ImportError:
        log.warning(
            "The OTEL_ variables ask for tracing, but OpenTelemetry is not installed, so tracing is off. "
            "Run `pip install 'embedstream[otel]'`, or set OTEL_TRACES_EXPORTER=none."
        )
    except Exception as error:
        log.warning("Tracing is off, because the OTEL_ variables cannot be used: %s", error)
    return None


def flush_spans() -> None:
    if tracer.cache_info().currsize and (started := tracer()):
        started.shut_down(FLUSH_SECONDS)
