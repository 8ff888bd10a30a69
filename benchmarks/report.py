"""Formats a run's results as Markdown.

There are two reports. The contributors' report (results.md) compares each figure with its target, and
includes the profile. The users' report (docs/performance.md) has neither targets nor the profile.
"""

from dataclasses import dataclass
from statistics import mean, median

from benchmarks.models import MINILM, MODERNBERT, MPNET, QWEN3_SHAPE
from benchmarks.names import FIRST_START, INT8, KAFKA, LIMIT, REDIS, USUAL_LOOP, label
from benchmarks.peers import PEERS, REFERENCE
from benchmarks.workloads import LONG

SECTIONS = (
    "Throughput",
    "Accuracy",
    "Latency",
    "Streaming",
    "Edits",
    "Tokenizing",
    "Start-up and memory",
    "Profile",
)
_BROKERS = {"redis": "Redis", "kafka": "Kafka"}
_WORKLOADS = {"mixed": "mixed lengths", "queries": "queries", "passages": "passages", LONG: "long texts"}
# For each dtype of the peers: the worker that is compared with them, and the table's title.
_COMPARISONS = {
    "float32": (REDIS, "Default settings, compared with the fastest float32 library"),
    "bfloat16": (REDIS, "Default settings, compared with the fastest library in 16-bit floats"),
    "int8": (INT8, "`--dtype int8`, compared with the fastest int8 library"),
}

# The target speedups over the fastest peer of a dtype: on a CPU with VNNI, and on one with only AVX2.
_TARGET_SPEEDUPS = {
    ("float32", MINILM, "mixed"): (2.3, 1.7),
    ("float32", MPNET, "mixed"): (2.3, 1.7),
    ("float32", MODERNBERT, "mixed"): (2.3, 1.6),
    ("float32", MODERNBERT, LONG): (2.3, 1.6),
    ("float32", QWEN3_SHAPE, "mixed"): (2.3, 1.6),
    ("bfloat16", MODERNBERT, "mixed"): (1.25, None),
    ("int8", MINILM, "mixed"): (2, 1.7),
    ("int8", MPNET, "mixed"): (2, 1.7),
    ("int8", MODERNBERT, "mixed"): (2, 1.7),
}
_TARGET_MEDIAN_ERROR = 3e-4
_TARGET_WORST_ERRORS = {MINILM: 1e-3, MPNET: 1e-3}  # on whole texts, not on fragments
# The mean and the lowest cosine similarity in int8. The second pair is for all other models and workloads.
_TARGET_COSINES, _OTHER_TARGET_COSINES = {(MINILM, "mixed"): (0.9997, 0.998)}, (0.998, 0.98)
_TARGET_MIB = {(MODERNBERT, LONG): 1024, (QWEN3_SHAPE, "mixed"): 1.6 * 1024}


@dataclass(frozen=True)
class Figure:
    """A row of a table. It has a value for each column, which is None if it was not measured."""

    title: str
    values: list
    template: str
    at_least: float | None = None
    at_most: float | None = None
    notes: tuple = ()  # cells that follow the values, and have no target

    def cells(self, with_targets):
        values = [self._format(value, with_targets) for value in self.values]
        return [self.title, *values, *self.notes, *([self._target()] if with_targets else [])]

    def _format(self, value, with_targets):
        if value is None:
            return ""
        text = self.template.format(value)
        return f"**{text}, missed**" if with_targets and not self._meets_target(value) else text

    def _meets_target(self, value):
        if self.at_most:
            return value <= self.at_most
        return not self.at_least or value >= self.at_least

    def _target(self):
        if self.at_most:
            return f"under {self.template.format(self.at_most)}"
        return self.template.format(self.at_least) if self.at_least else ""


def markdown(results, *, for_contributors):
    kernels, model = results["instruction_set"], _base_name(results["model"])
    sections = {title: [] for title in SECTIONS}

    def add(title, head, figures):
        """Adds a table of those figures that were measured."""
        rows = [each.cells(for_contributors) for each in figures if any(v is not None for v in each.values)]
        if rows:
            target = ["Target"] if for_contributors else []
            sections[title].append(_table([*head, *target], rows))

    if runs := _by_model_and_workload(results.get("throughput", {})):
        for dtype, (_, title) in _COMPARISONS.items():
            head = [title, "Speedup", "Library", "Its median error", "Our median error"]
            add("Throughput", head, _speedups(runs, dtype, kernels))
        add("Throughput", ["Other ratios, on mixed lengths", "Measured"], _other_ratios(runs))
        sections["Throughput"] += _rates(runs)
        add("Accuracy", ["Compared with float32, on the workloads above", "Measured"], _accuracy(runs))
    head = ["Relative error on fragments of 1 to 16 words", "Default settings", "float16"]
    add("Accuracy", head, _quantization(results.get("quantization", {})))
    add("Latency", [f"Median time, with {model}", "Measured"], _latency(results))
    add("Streaming", [f"With {model}", *(f"On {name}" for name in _BROKERS.values())], _streaming(results))
    if found := results.get("edits"):
        head = ["Share of a long document's tokens that go through the model", "Mean", "Largest"]
        add("Edits", head, _edit_shares(found["shares"]))
        head = [f"The vector cache, with {model}", *(f"On {name}" for name in _BROKERS.values())]
        add("Edits", head, _cache_ratios(found))
    if found := results.get("tokenizing"):
        head = [f"Tokenizing for {model}", "CPU time, relative to the tokenizers library alone"]
        add("Tokenizing", head, _tokenizing(found))
    if found := results.get("footprint"):
        sections["Start-up and memory"].append(_footprint(found, model))
        add("Start-up and memory", ["Ratio of start-up times", "Measured"], [_first_start(found)])
    head = ["A worker with a larger model", "Peak memory"]
    add("Start-up and memory", head, _model_memory(results.get("model_memory", {})))
    if for_contributors and (found := results.get("profile")):
        sections["Profile"] = _profile(found)

    blocks = [f"Measured on {results['machine']}, with the `{kernels}` kernels. Texts: {results['corpus']}."]
    for title, contents in sections.items():
        blocks += [f"### {title}", *contents] if contents else []
    return "\n\n".join(blocks) + "\n"


def _by_model_and_workload(found):
    return {
        (model, workload): runs[workload]
        for model, runs in found.items()
        for workload in _WORKLOADS
        if workload in runs
    }


def _speedups(runs, dtype, kernels):
    ours = _COMPARISONS[dtype][0]
    for (model, workload), run in runs.items():
        if ours in run["rates"] and (peer := _fastest_peer(run["rates"], dtype)):
            yield Figure(
                f"{_base_name(model)}, {_WORKLOADS[workload]}",
                [_ratio(run["rates"], ours, peer)],
                "{:.2f}x",
                _target_speedup(dtype, model, workload, kernels),
                notes=(label(peer), _median_error([run], peer), _median_error([run], ours)),
            )


def _target_speedup(dtype, model, workload, kernels):
    with_vnni, with_avx2 = _TARGET_SPEEDUPS.get((dtype, model, workload), (None, None))
    target = with_vnni if kernels.endswith("vnni") else with_avx2 if kernels == "avx2" else None
    if target or dtype == "bfloat16":
        return target
    # These targets are for all other instruction sets, models and workloads.
    if dtype == "int8":
        return 1.25 if workload == "mixed" else None
    return 1 if kernels.startswith("neon") else 1.15 if workload == "mixed" else 1.1


def _other_ratios(runs):
    for ours, theirs, title, template, target in (
        (REDIS, USUAL_LOOP, f"speedup over {label(USUAL_LOOP)}", "{:.1f}x", 4),
        (KAFKA, REDIS, "throughput through Kafka relative to Redis", "{:.0%}", 0.9),
        (REDIS, LIMIT, "throughput relative to the upper bound for this CPU", "{:.0%}", 0.7),
    ):
        for (model, workload), run in runs.items():
            if workload == "mixed":
                ratio = _ratio(run["rates"], ours, theirs)
                yield Figure(f"{_base_name(model)}: {title}", [ratio], template, target)


def _rates(runs):
    """Returns the tables of each contender's speed, and a note on how to read them."""
    tables = []
    for model in dict.fromkeys(model for model, _ in runs):
        own = {workload: run for (name, workload), run in runs.items() if name == model}
        long = own.pop(LONG, None)
        tables += [_texts_per_second(model, own)] if own else []
        tables += [_tokens_per_second(model, long)] if long else []
    peak = median(rate for run in runs.values() for rate in run["peak_rates"]) / 1e9
    peers = {
        name: facts for run in runs.values() for name, facts in run["peers"].items() if name != USUAL_LOOP
    }
    versions = dict.fromkeys(f"{name.partition(',')[0]} {facts['version']}" for name, facts in peers.items())
    notes = [
        "A cell of texts per second gives the median round, and then the slowest and the fastest round. A "
        "library that was far behind ran only one round. An empty cell was not measured.",
        f"The upper bound uses this CPU's measured peak of {peak:,.0f} billion operations per second.",
        f"Versions: {', '.join(versions)}.",
        *dict.fromkeys(
            f"{label(name)} could not run {_base_name(model)}: {reason}."
            for (model, _), run in runs.items()
            for name, reason in run["left_out"].items()
        ),
    ]
    return [*tables, "\n".join(notes)]


def _texts_per_second(model, runs):
    head = [
        f"{_WORKLOADS[workload].capitalize()} (mean {median(run['mean_tokens']):.0f} tokens)"
        for workload, run in runs.items()
    ]
    rows = [
        [
            label(name),
            *(_spread(run["rates"][name]) if name in run["rates"] else "" for run in runs.values()),
            _median_error(runs.values(), name),
        ]
        for name in dict.fromkeys(name for run in runs.values() for name in run["rates"])
    ]
    dtype = next(iter(runs.values()))["dtype"]
    return _table([f"Texts per second, {_base_name(model)} ({dtype})", *head, "Median error"], rows)


def _tokens_per_second(model, run):
    """Each round of long texts has its own length, and so gets its own column."""
    rounds = sorted((tokens, number) for number, tokens in enumerate(run["mean_tokens"]))
    rows = [
        [
            label(name),
            *(f"{rates[number] * tokens:,.0f}" if number < len(rates) else "" for tokens, number in rounds),
            _median_error([run], name),
        ]
        for name, rates in run["rates"].items()
    ]
    head = [f"Texts of {round(tokens, -1):,.0f} tokens" for tokens, _ in rounds]
    return _table([f"Tokens per second, {_base_name(model)} ({run['dtype']})", *head, "Median error"], rows)


def _median_error(runs, name):
    """Formats a contender's median relative error, on the workload where that is largest."""
    errors = [run["errors"][name]["median"] for run in runs if name in run["errors"]]
    return f"{max(errors):.1e}" if errors else ""


def _accuracy(runs):
    for model in dict.fromkeys(model for model, _ in runs if model != QWEN3_SHAPE):
        name = _base_name(model)
        errors = {workload: run["errors"] for (each, workload), run in runs.items() if each == model}
        worst, target = max(each[REDIS]["worst"] for each in errors.values()), _TARGET_WORST_ERRORS.get(model)
        yield Figure(f"{name}, default settings: largest relative error", [worst], "{:.1e}", at_most=target)
        for workload, found in errors.items():
            if INT8 in found:
                title = f"{name}, `--dtype int8`, {_WORKLOADS[workload]}"
                average, lowest = _TARGET_COSINES.get((model, workload), _OTHER_TARGET_COSINES)
                yield Figure(
                    f"{title}: mean cosine similarity", [found[INT8]["mean_cosine"]], "{:.5f}", average
                )
                yield Figure(
                    f"{title}: lowest cosine similarity", [found[INT8]["worst_cosine"]], "{:.4f}", lowest
                )


def _quantization(found):
    for model, run in found.items():
        ours, float16 = run["default"], run["float16"]
        for key, title, template, target in (
            ("median", "median", "{:.1e}", _TARGET_MEDIAN_ERROR),
            ("p999", "99.9th percentile", "{:.1e}", float16["p999"]),
            ("worst", "largest", "{:.1e}", float16["worst"]),
            ("over", f"fragments over 1e-3, out of {ours['texts']:,}", "{:,}", None),
        ):
            title = f"{_base_name(model)} ({run['dtype']}): {title}"
            yield Figure(title, [ours[key]], template, at_most=target, notes=(template.format(float16[key]),))


def _model_memory(found):
    for (model, workload), run in _by_model_and_workload(found).items():
        title = f"{_base_name(model)} ({run['dtype']}), on texts of up to {run['longest']:,} tokens"
        yield Figure(title, [run["peak_mib"]], "{:,.0f} MiB", at_most=_TARGET_MIB.get((model, workload)))


def _latency(results):
    if found := results.get("latency"):
        brokers, long = found["brokers"], found["long_text"]
        forward = median(run["bare_ms"] for run in brokers.values())
        yield Figure("Forward pass of one query", [forward], "{:.1f} ms")
        for kind, run in brokers.items():
            title = f"Time that an idle worker and {_BROKERS[kind]} add to that pass, from send to receive"
            yield Figure(title, [run["lone_ms"] - run["bare_ms"]], "{:.1f} ms", at_most=5)
        title = f"Forward pass of one text of {long['tokens']} tokens"
        yield Figure(f"{title}, on all cores", [long["all_cores_ms"]], "{:.0f} ms")
        yield Figure(f"{title}, on one core", [long["one_core_ms"]], "{:.0f} ms")
    if found := results.get("serve"):
        title = "Time that `serve` and HTTP add to the forward pass of one query"
        yield Figure(title, [found["lone_ms"] - found["bare_ms"]], "{:.1f} ms", at_most=2)


def _streaming(results):
    def by_broker(runs, value):
        return [value(runs[kind]) if kind in runs else None for kind in _BROKERS]

    if found := results.get("overhead"):
        rates, cpu = found["rates"], found["cpu_microseconds"]
        for title, values, *form_and_target in (
            ("messages per second", by_broker(rates, lambda run: median(run["worker"])), "{:,.0f}", 10_000),
            (
                "speedup over a minimal relay script",
                by_broker(rates, lambda run: _ratio(run, "worker", "relay")),
                "{:.2f}x",
                1,
            ),
            (
                "speedup of `--processes 2` over a minimal relay script",
                by_broker(rates, lambda run: _ratio(run, "two processes", "relay")),
                "{:.2f}x",
                1,
            ),
            ("CPU time per message", by_broker(cpu, lambda run: median(run["worker"])), "{:.0f} µs"),
        ):
            yield Figure(f"Model stubbed out: {title}", values, *form_and_target)
        relay = by_broker(cpu, lambda run: median(run["relay"]))
        yield Figure("The minimal relay script: CPU time per message", relay, "{:.0f} µs")
    if found := results.get("partitions"):
        rates = {"kafka": found["rates"]}
        setting = f"Model stubbed out, {found['partitions']} partitions"
        values = by_broker(rates, lambda run: median(run["at-least-once"]))
        yield Figure(f"{setting}: messages per second with at-least-once delivery", values, "{:,.0f}")
        values = by_broker(rates, lambda run: _ratio(run, "exactly-once", "at-least-once"))
        yield Figure(f"{setting}: exactly-once throughput relative to at-least-once", values, "{:.0%}", 0.5)
    if found := results.get("unchanged"):
        values = by_broker(found["rates"], lambda run: _ratio(run, "with", "without"))
        yield Figure(
            "Speedup from `--skip-unchanged`, when 90% of updates change nothing", values, "{:.1f}x", 5
        )
    for store, rates in results.get("sink", {}).get("rates", {}).items():
        title = (
            f"Throughput of a sink into {store}, relative to a bulk load "
            f"({median(rates['bulk']):,.0f} rows per second)"
        )
        yield Figure(title, [_ratio(rates, kind, "bulk") for kind in _BROKERS], "{:.0%}", 0.7)
    for store, runs in results.get("verify", {}).get("rates", {}).items():
        rates = by_broker(runs, lambda run: median(run["verify"]))
        yield Figure(f"`verify` with {store}: rows per second", rates, "{:,.0f}")
        title = f"`verify` with {store}: throughput relative to only reading the output and the collection"
        yield Figure(title, by_broker(runs, lambda run: _ratio(run, "verify", "bare")), "{:.0%}", 0.5)


def _edit_shares(found):
    for form, edits in found.items():
        for edit, shares in edits.items():
            # A change of metadata must send no token at all, and any token at all exceeds this target.
            target = 1e-9 if "metadata" in edit else 0.08
            title = f"{'Inserting' if 'paragraph' in edit else 'Editing'} {edit}, in {form}"
            yield Figure(title, [mean(shares), max(shares)], "{:.1%}", at_most=target)


def _cache_ratios(found):
    speedups = [_ratio(found["rates"].get(kind, {}), "memory", "none") for kind in _BROKERS]
    yield Figure(
        "Speedup over `--vector-cache none`, on a stream of edits to the text", speedups, "{:.1f}x", 10
    )
    for cache in ("memory", "a folder", "Redis"):
        ratios = [_ratio(found["new_text"].get(kind, {}), cache, "none") for kind in _BROKERS]
        title = f"Throughput with a cache in {cache} relative to no cache, on text that never repeats"
        yield Figure(title, ratios, "{:.1%}", 0.97)
        stubbed = found["stubbed_cpu_seconds"]
        added = median(a - b for a, b in zip(stubbed[cache], stubbed["none"], strict=True))
        title = f"CPU time that a cache in {cache} adds to the worker's, on such text"
        yield Figure(title, [added / found["cpu_seconds"], None], "{:.1%}", at_most=0.03)


def _tokenizing(found):
    for case, seconds in found["seconds"].items():
        target = 0.5 if case == "queries" else None
        yield Figure(case.capitalize(), [_ratio(seconds, "ours", "library")], "{:.0%}", at_most=target)


def _footprint(found, model):
    titles = {FIRST_START: "embedstream, first start with this model", REDIS: "embedstream, later starts"}
    rows = [
        [
            titles.get(name, name),
            f"{median(run['start_seconds']):.1f} s",
            f"{run['peak_mib']:.0f} MiB" if run["peak_mib"] else "",
        ]
        for name, run in found.items()
    ]
    return _table([f"With {model}", "Time from launch to the first vector", "Peak memory"], rows)


def _first_start(found):
    ratio = _ratio({name: run["start_seconds"] for name, run in found.items()}, FIRST_START, REFERENCE)
    return Figure(f"embedstream's first start relative to {REFERENCE}", [ratio], "{:.0%}", at_most=1.5)


def _profile(found):
    def cell(kernel):
        speed = f" ({kernel['of_peak']:.2f})" if "of_peak" in kernel else ""
        cost = f" [{kernel['cost']:.1f}]" if "cost" in kernel else ""
        return f"{kernel['share']:.1%}{speed}{cost}"

    rows = []
    for (model, workload), runs in _by_model_and_workload(found).items():
        for dtype, run in runs.items():
            title, kernels = f"{_base_name(model)}, {_WORKLOADS[workload]}", run["kernels"]
            precision = f"{dtype}, groups of {run['group_size']}, attention in {run['attention_dtype']}"
            precision += ", Winograd" if run.get("winograd") else ""
            whole = sum(kernel["share"] * kernel.get("of_peak", 0) for kernel in kernels.values())
            lanes = f"{run['lanes']:.0%}" if "lanes" in run else ""
            rows.append([title, precision, *map(cell, kernels.values()), f"({whole:.2f})", lanes])
    head = ["Model and texts", "Precision", *kernels, "whole pass", "inference threads' share of all cores"]
    return [
        _table(head, rows),
        "A kernel's cell gives its share of a forward pass, and in parentheses its fraction of the CPU's "
        "peak rate. A kernel with no fixed number of operations instead has its cost in brackets: how many "
        "float32 multiply-adds the core could do in the time that the kernel takes for one value.",
    ]


def _fastest_peer(rates, dtype):
    """Chooses among the peers of this dtype that ran the most rounds. Returns None if there is none."""
    peers = [name for name in rates if name in PEERS and PEERS[name].dtype == dtype]
    return min(peers, key=lambda name: (-len(rates[name]), _ratio(rates, REDIS, name)), default=None)


def _ratio(rates, ours, theirs):
    """Returns the median of the rounds' ratios, or None if either contender did not run.

    Ratios are taken round by round because the machine's speed drifts. A peer may have stopped early.
    """
    if ours not in rates or theirs not in rates:
        return None
    return median(a / b for a, b in zip(rates[ours], rates[theirs], strict=False))


def _spread(values):
    number = ("{:,.0f}" if median(values) >= 100 else "{:.1f}").format
    extremes = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(values)) + extremes


def _base_name(model):
    return model.rstrip("/").rpartition("/")[2]


def _table(head, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])
