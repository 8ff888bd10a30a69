"""Writes docs/settings.md and docs/metrics.md from the declarations in the source. `make docs` runs it."""

from pathlib import Path

from embedstream.config.options import Option, options_of
from embedstream.config.settings import GROUPS
from embedstream.telemetry import metrics
from embedstream.telemetry.streams import PerRole

DOCS = Path(__file__).parent.parent / "docs"
NOTICE = "<!-- Written by `make docs`. Edit the source, not this page. -->"

SETTINGS_HEAD = f"""# Settings

{NOTICE}

You can give each setting as a flag, an environment variable or a key in a TOML file. A flag overrides a
variable, and a variable overrides the file.

| Form | Example |
|---|---|
| flag | `--max-batch-tokens 512` |
| variable | `EMBEDSTREAM_MAX_BATCH_TOKENS=512` |
| key in the file that `--config` or `EMBEDSTREAM_CONFIG` names | `max-batch-tokens = 512` |

- An unknown flag or key is an error. An unknown `EMBEDSTREAM_` variable is a warning.
- To turn an on/off setting off, use `--no-NAME`, or `false` in a variable or file.
- A setting that can repeat is a list in TOML. In a variable it is a comma-separated list, or a JSON array.
  Values that you give replace the default.
- Other users can see flags in the process list. Give a secret as a variable, or put it in a file and name
  the file with the flag that ends in `-file`.
- A command reads only the settings that it uses, so one file can serve every command.
- A file can describe [several streams](operating.md#several-streams), in `[[stream]]` sections.

The exit status is 0 on success, and 2 if the settings, the model's files or an input file are wrong.
It is 130 when Ctrl-C interrupts a command such as `tail`, and 1 for any other failure.
"""


def _cell(text: str) -> str:
    return text.replace("<", "&lt;").replace("[", "\\[")


def _setting_row(option: Option) -> str:
    flags = ", ".join(f"`--{name}`" for name in option.names + option.file_names)
    meaning = _cell(option.about.meaning) + (". Can repeat" if option.kind is tuple else "")
    if option.choices:
        meaning += ". One of " + ", ".join(f"`{choice}`" for choice in option.choices)
    return f"| {flags} | {_cell(option.default_in_words)} | {meaning} |"


def settings_page() -> str:
    lines = [SETTINGS_HEAD]
    for group in GROUPS:
        lines += [f"## {group.__doc__}\n", "| Flag | Default | Meaning |", "|---|---|---|"]
        lines += [*map(_setting_row, options_of(group)), ""]
    return "\n".join(lines)


def metrics_page() -> str:
    lines = [
        f"# Metrics\n\n{NOTICE}\n",
        "`--metrics-port` serves these metrics at `/metrics`, along with the usual `process_` metrics.",
        "[Operating](operating.md) describes the alerts. A label in parentheses appears only where it is",
        "needed: `stream` with [several streams](operating.md#several-streams), and `role` under `up`. With",
        "[several processes](operating.md#several-processes), the parent process combines the metrics of its",
        "children.\n",
        "| Name | Type | Labels | Meaning |\n|---|---|---|---|",
    ]
    for metric in vars(metrics).values():
        optional_labels = []
        if isinstance(metric, PerRole):
            optional_labels, metric = [f"(`{each.name}`)" for each in metric.variables], metric.metric
        if any(metric is declared for declared in metrics.LABEL_NAMES):
            (family,) = metric.describe()
            name = family.name + ("_total" if family.type == "counter" else "")
            labels = []
            for label in metrics.LABEL_NAMES[metric]:
                values = dict.fromkeys(sample.labels[label] for sample in metric.collect()[0].samples)
                listed = f": {', '.join(values)}" if values and not name.endswith("_info") else ""
                labels.append(f"`{label}`{listed}")
            labels += optional_labels
            lines.append(f"| `{name}` | {family.type} | {'; '.join(labels)} | {family.documentation} |")
    return "\n".join(lines) + "\n"


PAGES = {"settings.md": settings_page, "metrics.md": metrics_page}

if __name__ == "__main__":
    for file_name, page in PAGES.items():
        (DOCS / file_name).write_text(page())
