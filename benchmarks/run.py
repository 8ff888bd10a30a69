"""Benchmarks the whole worker on the CPU against other embedding libraries, which are called peers.

Writes results.json, the charts, and results.md, which compares the figures with their targets. A run adds to
the results that are already in --out. Run nothing else on the machine meanwhile.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from benchmarks import avx2
from benchmarks.corpus import WORKLOADS, read_corpus
from benchmarks.models import CACHE, MINILM, ROOT, SHORT_NAMES, location
from benchmarks.peers import NOT_FOR_AVX2, PEERS, REFERENCE
from benchmarks.results import SavedResults
from benchmarks.workloads import LONG
from embedstream.backends.native.kernels import load_kernels
from embedstream.config.settings import ModelSettings
from embedstream.engine.cores import usable_cores
from tests.support.worker import EMBEDSTREAM

# Each of these sections has default MODELS, and a function `measure_model` that yields parts of its results.
MODEL_SECTIONS = ("throughput", "quantization", "model_memory", "profile")
# Each of these has a function `measure`, and uses only the main model.
OTHER_SECTIONS = (
    "latency",
    "overhead",
    "tokenizing",
    "partitions",
    "unchanged",
    "edits",
    "sink",
    "verify",
    "serve",
    "footprint",
)
SECTIONS = (*MODEL_SECTIONS, *OTHER_SECTIONS)


@dataclass
class Bench:
    """The options and servers that each section receives."""

    corpus: dict
    model: str  # the main model
    workloads: list | None
    dtypes: list
    peers: list
    rounds: int
    scale: float
    cores: int
    out: Path
    launcher: tuple  # the command that starts a worker
    redis: object = None
    kafka: object = None
    started: float = field(default_factory=time.monotonic)

    @property
    def brokers(self):
        return [outside for outside in (self.redis, self.kafka) if outside]

    def scaled(self, count):
        return max(4, round(count * self.scale))

    def say(self, message):
        print(f"[{time.monotonic() - self.started:4.0f} s] {message}", file=sys.stderr, flush=True)


def main():
    arguments = _parse()
    arguments.out.mkdir(parents=True, exist_ok=True)
    saved = arguments.out / "results.json"
    if arguments.prepare:
        _prepare(arguments)
        return
    results = json.loads(saved.read_text()) if arguments.report_only else _measure(arguments, saved)

    from benchmarks import charts, docs_page, report

    tables = report.markdown(results, for_contributors=True)
    (arguments.out / "results.md").write_text(tables)
    drawn = charts.draw(results, arguments.out)
    if arguments.docs:
        docs_page.update(results, drawn, ROOT / "docs" / "performance.md")
    print(tables)


def _prepare(arguments):
    bench = _make_bench(arguments)
    for section in filter(MODEL_SECTIONS.__contains__, arguments.sections):
        module = import_module(f"benchmarks.{section}")
        if hasattr(module, "prepare"):
            for name in arguments.models or module.MODELS:
                module.prepare(bench, name)
    bench.say("Everything is installed and converted.")


def _measure(arguments, saved):
    bench = _make_bench(arguments)
    conditions = {
        "format": 2,
        "machine": _describe_machine(bench.cores),
        "instruction_set": load_kernels().instruction_set,
        "corpus": arguments.corpus_name or ("a custom corpus" if arguments.corpus else "generated texts"),
        "model": bench.model,
    }
    results = SavedResults(saved, conditions)
    with contextlib.ExitStack() as stack:
        bench.redis, bench.kafka = _start_servers(stack, arguments.kafka)
        for section in arguments.sections:
            module = import_module(f"benchmarks.{section}")
            if section in OTHER_SECTIONS:
                results.put([section], module.measure(bench))
                continue
            for name in arguments.models or module.MODELS:
                for keys, found in module.measure_model(bench, name):
                    results.put([section, name, *keys], found)
        bench.say(f"Done. The results are in {arguments.out}")
    return results.figures


def _make_bench(arguments):
    # The benchmark measures default settings, so the environment may choose only the cache folder.
    for variable in [name for name in os.environ if name.startswith("EMBEDSTREAM_")]:
        if variable != "EMBEDSTREAM_CACHE_DIR":
            del os.environ[variable]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that servers and workers are stopped
    if arguments.avx2:
        avx2.restrict()
    return Bench(
        corpus=read_corpus(arguments.corpus),
        model=location(arguments.main_model),
        workloads=arguments.workloads,
        dtypes=arguments.dtypes,
        peers=[name for name in PEERS if name in (REFERENCE, *arguments.peers)],
        rounds=arguments.rounds,
        scale=arguments.scale,
        cores=usable_cores(ModelSettings()),
        out=arguments.out,
        launcher=avx2.LAUNCHER if arguments.avx2 else EMBEDSTREAM,
    )


def _start_servers(stack, with_kafka):
    from benchmarks.links import KafkaLink
    from embedstream.demo.server import PrivateRedis
    from tests.support.kafka_cluster import KafkaCluster
    from tests.support.kafka_outside import KafkaOutside
    from tests.support.redis_server import RedisOutside

    redis = RedisOutside(stack.enter_context(PrivateRedis()).url)
    if not with_kafka:
        return redis, None
    if not (shutil.which("java") and shutil.which("mvn")):
        raise SystemExit("Kafka needs java and mvn on PATH. Install them, or pass --no-kafka.")
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    kafka = KafkaOutside(stack.enter_context(KafkaCluster(folder)).servers)
    with contextlib.closing(KafkaLink(kafka)) as link:
        link.warm_up_broker()
    return redis, kafka


def _describe_machine(cores):
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, KeyError):
        facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
        cpu = f"{facts['model name']} (family {facts['cpu family']})"
    return f"{cores} cores of {cpu}; Python {platform.python_version()}"


def _parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("corpus", nargs="?", type=Path, help="folder of mixed.jsonl, queries.jsonl and passages.jsonl")
    add("--corpus-name", help="how the report describes the corpus")
    sections = "`models` stands for " + ", ".join(MODEL_SECTIONS)
    add("--sections", nargs="+", choices=(*SECTIONS, "models"), default=SECTIONS, help=sections)
    models = f"{', '.join(SHORT_NAMES)}, or any model that normalizes and that the native backend runs"
    add("--models", nargs="+", type=_model_name, help=f"{models}; each section has its own default")
    add("--main-model", type=_model_name, default=MINILM, help="the model for all the other sections")
    add("--workloads", nargs="+", choices=(*WORKLOADS, LONG), help="for throughput and profile")
    dtypes = ("auto", "int16", "int8", "float32")
    add("--dtypes", nargs="+", choices=dtypes, default=["auto", "int8"], help="for profile")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help=f"{REFERENCE} always runs")
    add("--rounds", type=int, default=5)
    add("--scale", type=float, default=1, help="multiplies each workload, up to the size of the corpus")
    add("--avx2", action="store_true", help="use only AVX2, in the worker and in the peers")
    add("--no-kafka", dest="kafka", action="store_false")
    add("--out", type=Path, help="the default is .cache/bench, or .cache/bench-avx2 with --avx2")
    add("--docs", action="store_true", help="also put the tables and charts in docs/performance.md")
    add("--prepare", action="store_true", help="measure nothing, and do the slow steps that are cached")
    add("--report-only", action="store_true", help="measure nothing, and format the results.json in --out")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    named = (MODEL_SECTIONS if name == "models" else [name] for name in arguments.sections)
    arguments.sections = list(dict.fromkeys(section for sections in named for section in sections))
    if arguments.avx2:
        if arguments.docs or not (arguments.report_only or {*arguments.sections} <= {*MODEL_SECTIONS}):
            parser.error(f"--avx2 needs --sections from {', '.join(MODEL_SECTIONS)}, and excludes --docs")
        arguments.peers = [name for name in arguments.peers if name not in NOT_FOR_AVX2]
    arguments.out = arguments.out or CACHE / ("bench-avx2" if arguments.avx2 else "bench")
    return arguments


def _model_name(name):
    return SHORT_NAMES.get(name, name)


if __name__ == "__main__":
    main()
