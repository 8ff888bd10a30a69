import contextlib
import gc
import hashlib
import logging
import os
import shutil
import signal
import sys
import time
import uuid
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

PACKAGE = Path(__file__).parents[1] / "worker" / "embedstream"

pytest_plugins = [
    f"tests.support.{name}"
    for name in ("worker", "engine_fixtures", "kafka_cluster", "models", "redis_server", "stores")
]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every command that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A developer's own settings must not reach the workers that tests start.
for variable in [name for name in os.environ if name.startswith(("EMBEDSTREAM_", "OTEL_"))]:
    del os.environ[variable]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime before the worker's code does
# Without a GPU, Triton's interpreter runs the GPU kernels. Triton reads this variable when it is imported.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
# Tests run side by side, and a library's threads would spin while they wait for each other.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Hundreds of processes are started, and each would compile its imports again without bytecode files.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(50_000)  # with torch and transformers loaded, one full collection takes a second


def _model_cache():
    """Returns a cache folder that test runs share until the model code or its libraries change."""
    sources = sorted(path for part in ("backends", "model") for path in (PACKAGE / part).rglob("*.py"))
    libraries = ("onnx", "torch", "transformers")
    versions = sorted(
        (each.name, each.version) for each in distributions() if each.name.startswith(libraries)
    )
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources) + str(versions).encode())
    current = PACKAGE.parents[1] / ".cache" / "test-models" / digest.hexdigest()[:16]
    for other in set(current.parent.glob("*")) - {current}:
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > 3600:  # Another test run may still use a recent folder.
                shutil.rmtree(other)
    return current


os.environ["EMBEDSTREAM_CACHE_DIR"] = str(_model_cache())


def pytest_make_parametrize_id(val, argname):
    """Keeps binary parameters out of test ids.

    Every xdist process must collect the same ids, but bytes can differ between processes: a gzip header, for
    example, holds the time.
    """
    return argname if isinstance(val, bytes) else None


def pytest_configure(config):
    # By default xdist starts with the groups that have the most tests, which leaves the slow tests for last.
    config.option.loadscopereorder = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Sends tests that share a server or built models to the same xdist process."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        if item.get_closest_marker("xdist_group"):
            continue
        values = map(str, getattr(getattr(item, "callspec", None), "params", {}).values())
        if {"faulty_kafka", "faulty_broker"} & {*item.fixturenames}:
            group = "faults"
        elif "kafka_cluster" in item.fixturenames or any(value.startswith("kafka") for value in values):
            # One process for all these tests would finish long after the others, so two run a node each.
            group = "kafka" if item.nodeid.startswith(("tests/brokers/", "tests/end_to_end/")) else "kafka-2"
        else:
            group = item.path.parent.name if item.path.parent.name == "conformance" else str(item.path)
        item.add_marker(pytest.mark.xdist_group(group.removeprefix(f"{config.rootpath}/")))


@dataclass(frozen=True)
class Names:
    """The names of a test's topics or streams, and the names that a worker derives from them."""

    input: str
    output: str

    @property
    def dead_letter(self):
        return f"{self.output}.dlq"

    @property
    def group(self):
        return f"embedstream.{self.output}"

    @property
    def flags(self):
        return ["--input", self.input, "--output", self.output]


@pytest.fixture(autouse=True)
def _restore_logging():
    """Restores the loggers, which a command reconfigures when a test runs it in this process."""
    loggers = [logging.getLogger(name) for name in ("", "embedstream")]
    before = [(logger.level, list(logger.handlers)) for logger in loggers]
    yield
    for logger, (level, handlers) in zip(loggers, before, strict=True):
        logger.setLevel(level)
        logger.handlers = handlers


@pytest.fixture
def names():
    unique = uuid.uuid4().hex[:8]
    return Names(f"texts-{unique}", f"vectors-{unique}")


@pytest.fixture(scope="session")
def faulty_kafka(tmp_path_factory):
    """A shared Kafka node behind a proxy. A test that injects faults must leave the node healthy."""
    from tests.faults.brokers import FaultyKafka

    with contextlib.ExitStack() as stack:
        yield FaultyKafka(stack, tmp_path_factory.mktemp("kafka"), nodes=1)


@pytest.fixture(params=["redis", "kafka"])
def outside(request):
    """Runs the test on each broker, and gives it an independent client (see `support.outside.Outside`)."""
    return request.getfixturevalue(f"{request.param}_outside")
