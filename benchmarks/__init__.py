"""Measurements of the worker. `python -m benchmarks.run --help` says what there is."""
