import argparse
import json
import re
import shutil
import string
import tomllib
from pathlib import Path

import pytest
import yaml

from embedstream.cli import main
from embedstream.config import options
from embedstream.config.settings import GROUPS

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
DOCKERFILES = ["Dockerfile", "Dockerfile.cuda"]


def settings_from(environment):
    assert options.unknown_variables(environment) == []
    return options.read_settings(argparse.Namespace(config=None), environment, GROUPS)


def image_environment(dockerfile):
    return dict(re.findall(r"(EMBEDSTREAM_\w+)=(\S+)", (DEPLOY / dockerfile).read_text()))


def render(tool, overlay):
    documents = yaml.safe_load_all(tool("kubectl", "kustomize", DEPLOY / "kubernetes" / overlay))
    by_kind = {document["kind"]: document for document in documents}
    return (
        by_kind,
        by_kind["Deployment"]["spec"]["template"]["spec"],
        settings_from(by_kind["ConfigMap"]["data"]),
    )


@pytest.mark.parametrize("dockerfile", DOCKERFILES)
def test_an_image_copies_what_the_context_holds_and_runs_without_root(dockerfile):
    text = (DEPLOY / dockerfile).read_text()
    copied = {name for line in re.findall(r"^COPY (?!--)(.*)", text, re.M) for name in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / name).exists() for name in copied)
    (extras,) = re.findall(r'pip install "\.\[(.*)\]"', text)
    extras = string.Template(extras).substitute(dict(re.findall(r"^ARG (\w+)=(.*)", text, re.M)))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    other_runtime = "onnx" if dockerfile.endswith("cuda") else "onnx-gpu"
    assert set(extras.split(",")) == declared.keys() - {"dev", other_runtime}
    assert text.index("PIP_CONSTRAINT=/src/constraints.txt") < text.index("RUN pip install")
    assert text.index(" gcc ") < text.index('pip install ".') < text.index("load_kernels()")
    assert re.search(r"^USER [1-9]", text, re.M)
    assert f"VOLUME {re.search(r'HF_HOME=(/[a-z]+)', text)[1]}\n" in text
    assert f"EXPOSE {settings_from(image_environment(dockerfile)).metrics_port}\n" in text


def test_the_cuda_image_has_the_gpu_extra_and_finds_the_driver_where_gke_mounts_it():
    build, _, final = (DEPLOY / "Dockerfile.cuda").read_text().rpartition("\nFROM ")
    assert "\nARG ONNX=onnx-gpu\n" in build
    assert "/usr/local/nvidia/lib64" in re.search(r" LD_LIBRARY_PATH=(\S+)", final)[1].split(":")


def test_the_compose_stack_is_valid_and_its_parts_find_each_other(tool):
    stack = json.loads(tool("docker-compose", "-f", "deploy/compose.yaml", "config", "--format", "json"))
    services, worker = stack["services"], stack["services"]["worker"]
    dockerfile = Path(worker["build"]["context"], worker["build"]["dockerfile"])
    settings = settings_from(image_environment(dockerfile) | worker["environment"])

    assert (
        settings.broker.removeprefix("kafka")
        in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    )
    assert settings.input in services["input-topic"]["command"]
    assert float(worker["stop_grace_period"].removesuffix("s")) >= settings.shutdown_timeout + 5
    jobs = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    assert [job["dns_sd_configs"] for job in jobs] == [
        [{"names": ["worker", "sink", "server"], "type": "A", "port": settings.metrics_port}]
    ]
    assert services["sink"]["environment"] == services["server"]["environment"] == worker["environment"]
    assert settings.store_address.split("/")[2] in services
    assert (
        services["server"]["command"][-1]
        == str(services["server"]["ports"][0]["target"])
        == str(settings.metrics_port)
    )
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(v["source"]).exists() for v in service.get("volumes", []) if v["type"] == "bind")


@pytest.mark.parametrize("overlay", ["base", "kafka", "redis", "gpu"])
def test_a_pod_has_probes_on_its_metrics_port_and_time_to_drain(tool, overlay):
    by_kind, pod, settings = render(tool, overlay)
    (container,) = pod["containers"]
    assert container["envFrom"][0]["configMapRef"]["name"] == by_kind["ConfigMap"]["metadata"]["name"]
    assert container["ports"] == [{"name": "metrics", "containerPort": settings.metrics_port}]
    for probe, route in {"startup": "/healthz", "liveness": "/healthz", "readiness": "/readyz"}.items():
        assert container[f"{probe}Probe"]["httpGet"] == {"path": route, "port": "metrics"}
    assert pod["terminationGracePeriodSeconds"] >= settings.shutdown_timeout + 5
    assert pod["enableServiceLinks"] is False
    assert f"USER {pod['securityContext']['runAsUser']}:" in (DEPLOY / "Dockerfile").read_text()
    assert int(container["resources"]["limits"]["cpu"]) >= settings.processes
    on_gpu = overlay == "gpu"
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == on_gpu
    assert (settings.device == "cuda") == ("-cuda:" in container["image"]) == on_gpu


@pytest.mark.parametrize("overlay", ["kafka", "gpu"])
def test_keda_watches_the_kafka_group_from_where_the_workers_start(tool, overlay):
    by_kind, _, settings = render(tool, overlay)
    (trigger,) = by_kind["ScaledObject"]["spec"]["triggers"]
    watched = trigger["metadata"]
    assert f"{trigger['type']}://{watched['bootstrapServers']}" == settings.broker
    assert (watched["topic"], watched["consumerGroup"]) == (settings.input, settings.group)
    assert watched["offsetResetPolicy"] == "earliest"
    assert int(watched["lagThreshold"]) > settings.max_in_flight * settings.processes


def test_keda_watches_the_redis_groups_unread_and_pending_entries(tool):
    by_kind, _, settings = render(tool, "redis")
    unread, pending = (trigger["metadata"] for trigger in by_kind["ScaledObject"]["spec"]["triggers"])
    for watched in (unread, pending):
        assert f"redis://{watched['address']}" == settings.broker
        assert (watched["stream"], watched["consumerGroup"]) == (settings.input, settings.group)
    assert {"lagCount", "activationLagCount"} <= unread.keys()
    assert int(pending["pendingEntriesCount"]) > settings.max_in_flight


@pytest.fixture(params=["kafka", "redis", "gpu"])
def with_search(request, tool, tmp_path):
    """The objects of a workers' overlay, and those of the `search` overlay on top of it, by kind and name."""
    root = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes")
    path = root / "search/kustomization.yaml"
    path.write_text(path.read_text().replace("- ../kafka", f"- ../{request.param}"))
    rendered = (
        yaml.safe_load_all(tool("kubectl", "kustomize", root / name)) for name in (request.param, "search")
    )
    return [{(each["kind"], each["metadata"]["name"]): each for each in objects} for objects in rendered]


def test_the_search_overlay_leaves_the_workers_alone_and_each_selector_finds_only_its_own_pods(with_search):
    workers, everything = with_search
    assert workers.items() <= everything.items()
    released_selector = {"matchLabels": {"app.kubernetes.io/name": "embedstream"}}
    assert workers["Deployment", "embedstream"]["spec"]["selector"] == released_selector
    pods = {
        name: each["spec"]["template"] for (kind, name), each in everything.items() if kind == "Deployment"
    }
    assert pods.keys() == {"embedstream", "embedstream-sink", "embedstream-server"}
    for (kind, name), each in everything.items():
        if kind in ("Deployment", "Service"):
            selector = each["spec"]["selector"].get("matchLabels", each["spec"]["selector"])
            [found] = [pod for pod in pods if selector.items() <= pods[pod]["metadata"]["labels"].items()]
            assert found == name.removesuffix("-metrics")
            [port] = pods[found]["spec"]["containers"][0]["ports"]
            assert all(served["targetPort"] == port["name"] for served in each["spec"].get("ports", []))
        elif kind != "ConfigMap":
            assert each["spec"]["scaleTargetRef"]["name"] == name
            assert "replicas" not in everything["Deployment", name]["spec"]


def test_the_sink_and_the_server_have_probes_limits_and_their_secrets(with_search):
    _, everything = with_search
    [(config_name, config)] = [
        (name, each["data"]) for (kind, name), each in everything.items() if kind == "ConfigMap"
    ]
    worker = everything["Deployment", "embedstream"]["spec"]["template"]["spec"]
    secrets = {"store": "postgresql://host/db", "api-key": "a-key"}
    for role, command in {"sink": "sink", "server": "serve"}.items():
        pod = everything["Deployment", f"embedstream-{role}"]["spec"]["template"]["spec"]
        [container] = pod["containers"]
        assert container["envFrom"][0]["configMapRef"]["name"] == config_name
        references = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in container["env"]}
        required = {name: secrets[at["key"]] for name, at in references.items() if not at.get("optional")}
        name, groups, arguments = main._parse(container["args"])
        settings = options.read_settings(arguments, config | required, groups)
        assert (name, settings.store) == (command, secrets["store"])
        if role == "server":
            assert (settings.host, settings.api_key, settings.device) == ("0.0.0.0", "a-key", "cpu")
        port = settings.port if role == "server" else settings.metrics_port
        assert container["ports"] == [{"name": "http", "containerPort": port}]
        for probe, route in {"startup": "/healthz", "liveness": "/healthz", "readiness": "/readyz"}.items():
            assert container[f"{probe}Probe"]["httpGet"] == {"path": route, "port": "http"}
        assert "memory" in container["resources"]["limits"]
        assert all(pod[key] == worker[key] for key in ("securityContext", "enableServiceLinks", "volumes"))
        assert all(container[key] == worker["containers"][0][key] for key in ("image", "securityContext"))


def test_the_workflows_are_valid_and_one_calls_the_ci_script(tool):
    workflow = ROOT / ".github/workflows/ci.yml"
    tool("actionlint", *workflow.parent.iterdir())
    assert yaml.safe_load(workflow.read_text())["jobs"]["test"]["steps"][-2:] == [
        {"run": ".ci/run"},
        {"if": "github.event_name == 'schedule'", "run": "make test-long"},
    ]
    assert yaml.safe_load(workflow.read_text())["jobs"]["lowest"]["steps"][-1] == {"run": "make test-lowest"}
