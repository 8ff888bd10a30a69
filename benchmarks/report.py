"""A run's results as Markdown: the targets first, then what each section measured."""

import re
import shutil
from statistics import median

from benchmarks.names import INT8, KAFKA, LIMIT, REDIS
from benchmarks.peers import KINDS, USUAL_LOOP

_BROKERS = {"redis": "Redis", "kafka": "Kafka"}
_BLOCK = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.S)


def markdown(results):
    blocks = [
        f"Measured on {results['machine']}. Texts: {results['corpus']}.",
        f"### Targets\n\n{results['model']}, on the mix and through Redis unless a row says otherwise.",
        _table(["Figure", "Measured", "Target", "Met"], _targets(results)),
    ]
    for section, write in _SECTIONS.items():
        if section in results:
            blocks += write(results[section])
    return "\n\n".join(blocks) + "\n"


def put_in_docs(tables, charts, page):
    images = page.parent / "images"
    images.mkdir(exist_ok=True)
    links = ""
    for title, path in charts.items():
        shutil.copy(path, images)
        links += f"\n![{title}](images/{path.name})\n"
    page.write_text(_BLOCK.sub(lambda _: tables + links, page.read_text()))


def _targets(results):
    rows = []

    def row(figure, value, form, target, least=None, most=None):
        met = value >= least if most is None else value <= most
        rows.append([figure, form.format(value), target, "yes" if met else "**no**"])

    if "throughput" in results:
        models = results["throughput"]["models"]
        first = models[results["model"]]
        mix, rates = first["mixed"], first["mixed"]["rates"]
        peer = _fastest_peer(rates)
        row(f"float32 against the fastest peer ({peer})", _ratio(rates, REDIS, peer), "{:.2f}x", "1.4x", 1.4)
        lead, where = min(
            (_ratio(run["rates"], REDIS, _fastest_peer(run["rates"])), f"{_short(model)}, {workload}")
            for model, runs in models.items()
            for workload, run in runs.items()
        )
        row(f"the same, at its least on any workload and model ({where})", lead, "{:.2f}x", "1x", 1)
        if USUAL_LOOP in rates:
            row("float32 against the usual loop", _ratio(rates, REDIS, USUAL_LOOP), "{:.1f}x", "4x", 4)
        if KAFKA in rates:
            row("through Kafka against through Redis", _ratio(rates, KAFKA, REDIS), "{:.2f}", "0.9", 0.9)
        row("float32 against the limit", _ratio(rates, REDIS, LIMIT), "{:.2f}", "0.7", 0.7)
        row("int8 against the fastest float32 peer", _ratio(rates, INT8, peer), "{:.2f}x", "2.5x", 2.5)
        row("int8 against float32, mean cosine", mix["int8"]["mean"], "{:.4f}", "0.997", 0.997)
        row("int8 against float32, worst cosine", mix["int8"]["worst"], "{:.4f}", "0.97", 0.97)
        row("int8 alone against batched, worst cosine", mix["int8"]["alone"], "{:.6f}", "0.9999", 0.9999)
        row("padding, of computed tokens", mix["padding"], "{:.1%}", "under 3%", most=0.03)
    for kind, found in results.get("latency", {}).items():
        extra = found["lone_ms"] - found["bare_ms"]
        row(f"a lone query, beyond the bare pass, {_BROKERS[kind]}", extra, "{:.1f} ms", "under 5 ms", most=5)
    for kind, rates in results.get("overhead", {}).get("rates", {}).items():
        figure = f"messages a second with a constant for the model, {_BROKERS[kind]}"
        row(figure, median(rates), "{:,.0f}", "10,000", 10_000)
    for kind, rates in results.get("unchanged", {}).get("rates", {}).items():
        figure = f"`--skip-unchanged` when 90% change nothing, {_BROKERS[kind]}"
        row(figure, _ratio(rates, "with", "without"), "{:.1f}x", "5x", 5)
    return rows


def _throughput(found):
    blocks = ["### Texts a second", "Median (least to most) of the rounds, and each peer's best batch size."]
    errors = []
    for model, runs in found["models"].items():
        head = [_short(model)]
        for workload, run in runs.items():
            rounds = len(run["rates"][REDIS])
            head.append(f"{workload}: {rounds} x {run['texts']} texts of {run['mean_tokens']:.0f} tokens")
            errors += run["errors"].values()
        rows = [[name, *(_cell(run, name) for run in runs.values())] for name in runs["mixed"]["rates"]]
        cosines = ("{mean:.4f}, {worst:.4f}".format(**run["int8"]) for run in runs.values())
        blocks.append(_table(head, [*rows, ["int8's mean and worst cosine", *cosines]]))
    products = [
        rate for runs in found["models"].values() for run in runs.values() for rate in run["product_rates"]
    ]
    versions = dict.fromkeys(
        f"{name.partition(',')[0]} {version}"
        for name, version in found["versions"].items()
        if name != USUAL_LOOP
    )
    blocks.append(
        f"Peers: {', '.join(versions)}. No float32 vector was further from the reference than a relative "
        f"{max(errors):.0e}. The fastest matrix product ({found['library']}) ran at "
        f"{_spread([rate / 1e9 for rate in products])} GFLOP/s."
    )
    return blocks


def _cell(run, name):
    if name not in run["rates"]:
        return ""
    size = run["sizes"].get(name)
    unit = " tokens" if name == "fastembed" else ""
    return _spread(run["rates"][name]) + (f", batch {size}{unit}" if size else "")


def _latency(found):
    rows = []
    for kind, run in found.items():
        lone = f"a lone query (bare pass {run['bare_ms']:.1f} ms; one broker hop {run['hop_ms']:.1f} ms)"
        rows.append([_BROKERS[kind], lone, f"{run['lone_ms']:.1f}", ""])
        for load in run["loads"]:
            offered = (
                f"the mix at {load['rate']:.0f} a second ({load['rate'] / run['capacity']:.0%} of capacity)"
            )
            rows.append([_BROKERS[kind], offered, f"{load['median_ms']:.1f}", f"{load['p99_ms']:.0f}"])
    return [
        "### Latency, send to receive",
        _table(["Broker", "Load", "Median, ms", "99th percentile, ms"], rows),
    ]


def _overhead(found):
    rows = [[_BROKERS[kind], _spread(rates)] for kind, rates in found["rates"].items()]
    head = ["Broker", f"Messages a second, in backlogs of {found['messages']:,}"]
    return ["### With a constant for the model", _table(head, rows)]


def _unchanged(found):
    rows = [
        [_BROKERS[kind], _spread(rates["with"]), _spread(rates["without"])]
        for kind, rates in found["rates"].items()
    ]
    head = [f"Backlogs of {found['updates']}", "A second, with `--skip-unchanged`", "Without"]
    return ["### Updates, 90% of which change nothing", _table(head, rows)]


def _footprint(found):
    rows = [
        [name, f"{run['start_seconds']:.1f}", f"{run['peak_mib']:.0f}" if run["peak_mib"] else ""]
        for name, run in found.items()
    ]
    return ["### Start-up and memory", _table(["", "Seconds to the first vector", "Peak memory, MiB"], rows)]


def _profile(found):
    def shares(part, title):
        names = next(iter(found.values()))[part]
        rows = [[name, *(f"{run[part][name]:.0%}" for run in found.values())] for name in names]
        return _table([title, *found], rows)

    return ["### Profile", shares("threads", "Of all cores' time"), shares("operators", "Of a forward pass")]


_SECTIONS = {
    "throughput": _throughput,
    "latency": _latency,
    "overhead": _overhead,
    "unchanged": _unchanged,
    "footprint": _footprint,
    "profile": _profile,
}


def _fastest_peer(rates):
    return max((name for name in rates if name in KINDS), key=lambda name: median(rates[name]))


def _ratio(rates, ours, theirs):
    return median(rates[ours]) / median(rates[theirs])


def _spread(values):
    form = "{:,.0f} ({:,.0f} to {:,.0f})" if median(values) >= 100 else "{:.1f} ({:.1f} to {:.1f})"
    return form.format(median(values), min(values), max(values))


def _short(model):
    return model.rstrip("/").rpartition("/")[2]


def _table(head, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])
