import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from embedstream.config import options
from tests.support.outside import Message

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/prometheus/alerts.yml"
RULE_TESTS = ROOT / "tests/deploy/alerts_test.yml"
MANUAL = ROOT / "docs/operating.md"
GUIDE = ROOT / "docs/guides/deploying.md"
# Of docker, pip, apt-get, useradd and Kafka's tools; and of our commands, beside the settings.
OTHER_FLAGS = {
    "no-deps",
    "from-env-file",
    *["build", "from", "timeout", "start-period", "index-url", "no-install-recommends", "uid", "create-home"],
    *["bootstrap-server", "list", "create", "if-not-exists", "topic", "partitions", "watch", "config"],
}


def rules():
    return yaml.safe_load(RULES.read_text())["groups"][0]["rules"]


def panels():
    return json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]


def dashboard_queries():
    return [target["expr"] for panel in panels() for target in panel["targets"]]


def all_text():
    paths = [MANUAL, GUIDE, *(ROOT / "deploy").rglob("*")]
    return "\n".join(path.read_text() for path in paths if path.is_file())


def test_prometheus_accepts_its_configuration_and_each_alert_fires_only_when_it_should(tool):
    tool("promtool", "check", "config", "deploy/prometheus/prometheus.yml")
    tool("promtool", "test", "rules", *RULE_TESTS.parent.glob("*_test.yml"))


def test_each_alert_has_a_unit_test_and_a_documented_fix():
    for path in (RULE_TESTS, MANUAL):
        assert set(re.findall(r"Embedstream[A-Z]\w+", path.read_text())) == {
            rule["alert"] for rule in rules() if "alert" in rule
        }


def test_the_dashboards_queries_parse(tool, tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in dashboard_queries()]
    recorded = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": recorded}]}))
    assert f"{len(queries)} rules found" in tool("promtool", "check", "rules", tmp_path / "rules.yml")


@pytest.mark.parametrize("under_up", [False, True], ids=["separate processes", "up"])
def test_the_dashboard_keeps_the_roles_apart(tool, tmp_path, under_up):
    series = []
    for role, ready, lag, per_minute in [("worker", 1, 7, 60), ("sink", 0, 500, 6000), ("server", 1, 0, 0)]:
        target = f'job="a",instance="{"up" if under_up else role}"'
        labels = f'{target},role="{role}"' if under_up else target
        series += [
            {"series": f'embedstream_role_info{{{target},role="{role}"}}', "values": "1x10"},
            {"series": f"embedstream_ready{{{labels}}}", "values": f"{ready}x10"},
            {"series": f"embedstream_lag_messages{{{labels}}}", "values": f"{lag}x10"},
            {"series": f"embedstream_freshness_seconds{{{labels}}}", "values": f"{lag}x10"},
            {"series": f"embedstream_messages_total{{{labels}}}", "values": f"0+{per_minute}x10"},
        ]
    expected = {
        "Workers ready": 1,
        "Sinks ready": 0,
        "Servers ready": 1,
        "Freshness": 500,
        "Messages per second": 1,
        "Input lag": 7,
        "Time to clear the lag": 7,
    }
    queries = {panel["title"]: panel["targets"][0]["expr"] for panel in panels()}
    checks = [
        {
            "expr": queries[title].replace("$job", "a").replace("$__rate_interval", "4m"),
            "eval_time": "10m",
            "exp_samples": [{"labels": "{}", "value": value}],
        }
        for title, value in expected.items()
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    assert "SUCCESS" in tool("promtool", "test", "rules", tmp_path / "test.yml")


def test_every_flag_and_variable_that_is_named_exists():
    assert options.unknown_variables(dict.fromkeys(re.findall(r"EMBEDSTREAM_\w+", all_text()), "")) == []
    assert set(re.findall(r"(?<![\w-])--([a-z][\w-]+)", all_text())) - OTHER_FLAGS <= set(options.all_names())


def test_a_live_scrape_is_well_formed_and_has_every_metric_and_label_that_is_named(
    tool, redis_outside, names, tiny_model, start_worker
):
    tool("promtool", "--version")
    redis_outside.send(names.input, [Message(b"1", b"a text")])
    flags = ["--broker", redis_outside.url, *names.flags, "--model", tiny_model]
    worker = start_worker(*flags, metrics=True)
    worker.until(lambda: worker.metric("embedstream_messages_total", outcome="embedded"))
    assert [worker.get(route)[0] for route in ("/healthz", "/readyz")] == [200, 200]
    scrape = worker.get("/metrics")[1]
    tool("promtool", "check", "metrics", stdin=scrape)

    families = list(text_string_to_metric_families(scrape))
    samples = [sample for family in families for sample in family.samples]
    # A name that follows a colon is part of a recording rule's name.
    assert set(re.findall(r"(?<![\w:])(?:embedstream|process)_\w+", all_text())) <= {
        each.name for each in (*families, *samples)
    }
    recorded = {rule["record"]: rule["expr"] for rule in rules() if "record" in rule}
    for query in dashboard_queries() + [rule["expr"] for rule in rules()]:
        query += "".join(expr for name, expr in recorded.items() if name in query)
        labels = {pair for sample in samples if sample.name in query for pair in sample.labels.items()}
        # Other roles report their own names, and the user labels a job that scales to zero.
        labels |= {("role", "sink"), ("role", "server"), ("role", "worker"), ("scales_to_zero", "true")}
        grouped = {name for listed in re.findall(r"by \((.*?)\)", query) for name in listed.split(", ")}
        # Prometheus adds the first two, and a worker with several streams the third.
        assert grouped - {"job", "instance", "stream"} <= {name for name, _ in labels}
        assert set(re.findall(r'(\w+)="(\w+)"', query)) <= labels
