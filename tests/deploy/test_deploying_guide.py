"""Runs every command of the deploying guide that needs neither a Docker engine nor a cluster."""

import re
import shlex
from pathlib import Path

import yaml

from tests.support.guides import Shell, code_blocks
from tests.support.worker import free_port

ROOT = Path(__file__).parents[2]
GUIDE = "deploying.md"


def test_the_worker_passes_its_check_answers_its_probes_and_stops_cleanly(
    redis_outside, names, tiny_model, tmp_path
):
    port = free_port()
    replacements = {
        "kafka://localhost:9092": redis_outside.url,
        "localhost:9400": f"127.0.0.1:{port}",
        "PORT=9400": f"PORT={port}",
    }
    start, probes, *_ = code_blocks(GUIDE, "sh", replacements)
    variables = {
        "EMBEDSTREAM_INPUT": names.input,
        "EMBEDSTREAM_OUTPUT": names.output,
        "EMBEDSTREAM_MODEL": str(tiny_model),
        "EMBEDSTREAM_METRICS_HOST": "127.0.0.1",
    }
    with Shell(tmp_path, **variables) as shell:
        (checked,) = shell.run(start)
        assert "Ready to run" in checked
        _, _, metrics = [shell.retry(line) for line in probes.splitlines()]
        assert "embedstream_ready 1" in metrics

        (worker,) = shell.jobs
        worker.terminate()
        assert worker.wait(60) == 0


def test_the_compose_file_and_the_overlay_render_and_every_named_path_exists(tool, tmp_path):
    rendered = []
    for line in "".join(code_blocks(GUIDE, "sh")[2:]).splitlines():
        match shlex.split(line, comments=True):
            case ["docker", "compose", "-f", path, "config"]:
                rendered.append(tool("docker-compose", "-f", path, "config"))
            case ["kubectl", "kustomize", path]:
                rendered.append(tool("kubectl", "kustomize", path))
            # The guide says that these three have not been run.
            case (
                ["docker", "build", "-f", path, *_]
                | ["docker", "compose", "-f", path, "up", "--build"]
                | ["kubectl", "apply", "-k", path]
            ):
                assert (ROOT / path).exists()
            case ["kubectl", "create", "secret", *words, "search.env"]:
                (path := tmp_path / "search.env").write_text("store=redis://store\napi-key=a-key\n")
                made = tool("kubectl", "create", "secret", *words, path, "--dry-run=client", "-oyaml")
                secret = yaml.safe_load(made)
            case _:
                raise AssertionError(f"No test covers this command: {line}")

    stack, manifests, with_search = rendered
    assert all(f'published: "{port}"' in stack for port in (9092, 5432, 8080, 9090, 3000))
    assert all(f"kind: {kind}" in manifests for kind in ("Deployment", "ScaledObject"))
    required = re.findall(rf"key: (\S+)\s+name: {secret['metadata']['name']}\n", with_search)
    assert set(required) == secret["data"].keys()
