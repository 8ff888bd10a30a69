"""The charts for the docs."""

from statistics import median

from matplotlib.figure import Figure

from benchmarks.names import LIMIT
from benchmarks.peers import KINDS

_OURS, _THEIRS, _SECOND = "#1f6fb2", "#a3a9b0", "#d9822b"


def draw(results, folder):
    """Each chart's title and file."""
    charts = {}
    for section, title, paint in (
        ("throughput", "Texts a second on the mix", _throughput),
        ("latency", "Latency against offered load", _latency),
    ):
        if section in results:
            figure = paint(results[section])
            figure.suptitle(title)
            for axes in figure.axes:
                axes.spines[["top", "right"]].set_visible(False)
            charts[title] = folder / f"{section}.png"
            figure.savefig(charts[title], dpi=110)
    return charts


def _throughput(found):
    runs = {model: each["mixed"]["rates"] for model, each in found["models"].items()}
    heights = [len(rates) for rates in runs.values()]
    figure = Figure((8, 1 + 0.33 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(runs), 1, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (model, rates) in zip(panels, runs.items(), strict=True):
        names = sorted(rates.keys() - {LIMIT}, key=lambda name: median(rates[name]))
        for name in names:
            middle, least, most = median(rates[name]), min(rates[name]), max(rates[name])
            colour = _THEIRS if name in KINDS else _OURS
            axes.barh(name, middle, xerr=[[middle - least], [most - middle]], color=colour)
            axes.annotate(f"{middle:.0f}", (most, name), (4, 0), textcoords="offset points", va="center")
        axes.margins(x=0.08)
        axes.set_title(model, fontsize=10)
    return figure


def _latency(found):
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for (kind, run), colour in zip(found["brokers"].items(), (_OURS, _SECOND), strict=False):
        rates = [load["rate"] for load in run["loads"]]
        for key, label, style in (("median_ms", "median", "o-"), ("p99_ms", "99th percentile", "o--")):
            waits = [load[key] for load in run["loads"]]
            axes.plot(rates, waits, style, color=colour, label=f"{kind.title()}, {label}")
    axes.set(xlabel="texts a second offered", ylabel="milliseconds, send to receive", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    return figure
