"""Measurements of the worker. `python -m benchmarks.run --help` says what there is."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # as in the worker; the peers inherit it
