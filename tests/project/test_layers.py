"""Which part of the package may import which, as docs/architecture.md describes it."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "worker" / "embedstream"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}

OF_A_BROKER = "brokers.admin brokers.feed brokers.in_flight brokers.input_history "
OF_A_BROKER += "config documents.state messages telemetry tls waiting"
# Each part may import itself, `errors`, `retry`, and these. The first row that a module falls under decides.
MAY_IMPORT = {
    "brokers.kafka.client": "",
    "errors": "",
    "retry": "",
    "http": "",
    "tls": "",
    "waiting": "",
    "redis_errors": "",
    "redis_client": "config",
    "http_server": "",
    "terminal": "",
    "config": "",
    "model": "config",
    "messages": "config engine.jobs",
    "documents": "config messages model",
    "telemetry": "config http_server messages.records terminal waiting",
    "lifecycle": "config telemetry",
    "engine.cache": "config engine model redis_client redis_errors telemetry",
    "engine": "config documents model telemetry",
    "backends.families": "engine.probes model",
    "backends.native": "backends.accuracy backends.child backends.families config engine model",
    "backends.torch": "backends.accuracy backends.families config engine model",
    "backends.onnx": "backends.accuracy config engine model",
    "backends": "config engine model",
    "brokers.kafka": OF_A_BROKER + " http",
    "brokers.redis": OF_A_BROKER + " redis_errors",
    "brokers": "config messages telemetry waiting",
    "stores": "brokers.feed config engine.jobs messages redis_client redis_errors",
    "sink": "lifecycle brokers config messages stores telemetry terminal waiting",
    "server": "lifecycle backends config engine http_server messages stores telemetry waiting",
    "files": "config documents.markup messages",
    "registry": "config http messages telemetry tls waiting",
    "replay": "brokers.session config messages registry terminal",
    "verify": "brokers config messages replay sink stores terminal waiting",
    "switch": "brokers.feed config messages replay sink stores terminal verify waiting",
    "demo": "brokers.session config files messages terminal",
    "worker.backpressure": "engine.jobs",
    "worker.work_item": "config documents engine.jobs messages telemetry",
    "worker.pipeline": "brokers.base brokers.in_flight config documents engine messages registry telemetry "
    "waiting worker.backpressure worker.work_item",
    "worker.renaming": "brokers config messages replay",
    "worker.supervisor.child": "lifecycle config telemetry waiting worker.service worker.supervisor.link",
    "worker.supervisor": "config engine.cores engine.driver messages.records telemetry terminal",
    "worker": "lifecycle backends brokers config engine messages telemetry waiting",
    "up": "lifecycle config engine.core server.service sink.service telemetry waiting worker.service",
    "embedder": "backends config engine",
    "cli": "backends brokers config demo documents engine files messages replay telemetry terminal "
    "registry server sink stores up switch verify waiting worker",
    "__init__": "embedder messages.results",
    "__main__": "cli",
}


def within(module, part):
    return f"{module}.".startswith(f"{part}.")


def imports_of(path):
    """Dotted names, down to what is taken from each module."""
    for node in ast.walk(TREES[path]):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ["embedstream", *path.parts[: -node.level]] if node.level else []
            yield from (".".join([*package, *filter(None, [node.module]), each.name]) for each in node.names)


def ours(path):
    return [name.removeprefix("embedstream.") for name in imports_of(path) if within(name, "embedstream")]


def name_of(path):
    return ".".join(path.with_suffix("").parts)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_what_lies_beneath_it(part):
    paths = [path for path in TREES if next(p for p in MAY_IMPORT if within(name_of(path), p)) == part]
    allowed = [part, "errors", "retry", *MAY_IMPORT[part].split()]
    strays = [
        (path, name) for path in paths for name in ours(path) if not any(within(name, a) for a in allowed)
    ]
    assert paths
    assert strays == []


def test_the_package_has_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    modules = {name_of(path).removesuffix(".__init__"): path for path in TREES}

    def module_of(name):
        return max((module for module in modules if within(name, module)), key=len, default="__init__")

    graph = {module: {module_of(name) for name in ours(path)} for module, path in modules.items()}
    assert "backends.torch.backend" in graph["backends.select"]  # which is imported inside a function
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which lists the cycle


@pytest.mark.parametrize(
    ("library", "homes"),
    [
        ("aiokafka", ["brokers.kafka.client"]),
        (
            "redis",
            [
                "brokers.redis.client",
                "engine.cache.redis",
                "redis_client",
                "redis_errors",
                "stores.redis",
            ],
        ),
        ("psycopg", ["stores.postgres"]),
        ("qdrant_client", ["stores.qdrant"]),
        ("fastavro", ["registry.avro"]),
        ("google.protobuf", ["registry"]),
        ("starlette", ["http_server", "server", "telemetry.routes"]),
        ("opentelemetry", ["telemetry.spans", "telemetry.span_export"]),
        ("uvicorn", ["http_server"]),
        ("onnxruntime", ["backends.onnx"]),
        ("torch", ["backends", "model.weights"]),
    ],
)
def test_a_client_or_runtime_is_known_in_one_place(library, homes):
    users = {name_of(path) for path in TREES if any(within(name, library) for name in imports_of(path))}
    assert users
    assert all(any(within(user, home) for home in homes) for user in users), users


def test_the_kafka_client_is_used_through_its_package_alone():
    client = "brokers.kafka.client"
    users = [path for path in TREES if not within(name_of(path), client)]
    deep = [name for path in users for name in ours(path) if within(name, client) and name.count(".") > 3]
    assert deep == []


def test_only_what_puts_the_parts_together_has_all_the_settings():
    users = {path.parts[0] for path in TREES if "config.settings.Settings" in ours(path)}
    assert users == {"cli", "config", "embedder.py", "up.py", "worker"}
