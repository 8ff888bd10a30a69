import os
import signal
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [f"tests.support.{name}" for name in ("kafka_cluster", "models", "redis_server", "worker")]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would every command that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A developer's own settings must not reach the workers that tests start.
for variable in [name for name in os.environ if name.startswith("EMBEDSTREAM_")]:
    del os.environ[variable]
os.environ["EMBEDSTREAM_CACHE_DIR"] = str(Path(__file__).parent.parent / ".cache" / "models")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime before the worker's code does


@dataclass(frozen=True)
class Names:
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


@pytest.fixture
def names():
    unique = uuid.uuid4().hex[:8]
    return Names(f"texts-{unique}", f"vectors-{unique}")


@pytest.fixture(params=["redis", "kafka"])
def outside(request):
    return request.getfixturevalue(f"{request.param}_outside")
