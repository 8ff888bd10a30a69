import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SEARCH_PATH = os.pathsep.join([str(ROOT / ".cache/tools/bin"), os.environ.get("PATH", "")])


def command_for(name):
    if found := shutil.which(name, path=SEARCH_PATH):
        return [found]
    if name == "docker-compose" and shutil.which("docker"):
        plugin = ["docker", "compose"]
        if subprocess.run([*plugin, "version"], capture_output=True).returncode == 0:
            return plugin
    missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return missing(f"{name} is missing; scripts/install-deploy-tools.sh installs it")


@pytest.fixture(scope="session")
def tool():
    """Runs a tool in the repository's root, and gives its output. It must succeed."""

    def run(name, *arguments, stdin=""):
        done = subprocess.run(
            [*command_for(name), *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"KUBECONFIG": os.devnull},  # never a developer's cluster
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
