"""What a user installs and types works outside the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    """The dependencies, gigabytes of them, are borrowed from this environment; embedstream is not."""
    venv.create(folder / "env")
    python = folder / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-c", "import embedstream; print(embedstream.__file__)", cwd=folder)
    assert {path.name for path in packages.iterdir() if not path.suffix} == {"embedstream"}
    return python.parent


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return install(folder, *folder.glob("*.whl"))


@pytest.fixture
def from_git(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    return install(tmp_path, f"git+{ROOT.as_uri()}")


@pytest.mark.parametrize("installed", ["from_wheel", "from_git"])
def test_the_demo_runs_from_an_install(request, tmp_path, installed):
    (tmp_path / "texts.txt").write_text("Bread needs flour and yeast.\nComets orbit the sun.\n")
    arguments = ["texts.txt"] if installed == "from_git" else []
    shown = run(
        request.getfixturevalue(installed) / "embedstream",
        "demo",
        *arguments,
        "--query",
        "flat bread",
        cwd=tmp_path,
    )
    assert "yeast" in shown  # of the nearest text, and not of the query


def readme_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_readmes_commands_run_from_the_wheel(from_wheel, outside, names, tmp_path):
    (block,) = [block for block in readme_blocks("sh") if "embedstream run" in block]
    script = re.sub(r"kafka://\S+", outside.url, block[block.index("export ") :])
    # The two that run until they are stopped are told to end by themselves.
    script = script.replace("embedstream run", "embedstream run --drain").replace(
        "embedstream tail", "embedstream tail --no-follow"
    )
    environment = {
        "PATH": f"{from_wheel}{os.pathsep}{os.environ['PATH']}",
        "EMBEDSTREAM_INPUT": names.input,
        "EMBEDSTREAM_OUTPUT": names.output,
    }
    shown = run("bash", "-euo", "pipefail", "-c", script, cwd=tmp_path, env=os.environ | environment)
    (result,) = outside.read(names.output)
    assert result.key.decode() in shown


def test_the_readmes_python_runs_from_the_wheel(from_wheel, tmp_path):
    (block,) = readme_blocks("python")
    assert run(from_wheel / "python", "-c", block, cwd=tmp_path).strip() == "(2, 384)"
