"""What a user installs and types works outside the checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from benchmarks.corpus import read_corpus
from tests.conformance.reference import MODERNBERT, RELATIVE_ERROR, load_reference, relative_errors
from tests.support.graphs import Sketch
from tests.support.guides import Shell
from tests.support.outside import Message
from tests.support.worker import free_port

pytestmark = pytest.mark.xdist_group("kafka-2")  # every test here, so that the wheel is built once

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def _without_pythonpath():
    """A developer's PYTHONPATH could lead to the checkout, and so hide the install."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        yield


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement, **options):
    """The dependencies, gigabytes of them, are borrowed from this environment; embedstream is not."""
    venv.create(folder / "env")
    python = folder / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, **options)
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


@pytest.mark.parametrize("installed", ["from_wheel", pytest.param("from_git", marks=pytest.mark.long)])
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
    assert "native backend on cpu" in shown


@pytest.mark.long
def test_run_embeds_with_modernbert_on_the_native_backend_from_the_wheel(
    from_wheel, tmp_path, redis_outside, names
):
    passages = read_corpus(None)["passages"]
    texts = ["Tides follow the moon.", *passages[:6], " ".join(passages[6:16])]
    redis_outside.send(names.input, [Message(b"%d" % row, text.encode()) for row, text in enumerate(texts)])
    flags = ["--broker", redis_outside.url, *names.flags, "--model", MODERNBERT, "--device", "cpu"]
    command = [from_wheel / "embedstream", "run", "--drain", *flags, "--prompt", "search_document: "]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Backend native on cpu" in done.stderr

    results = {int(each.key): json.loads(each.value) for each in redis_outside.read(names.output)}
    found = np.array([results[row]["vector"] for row in range(len(texts))])
    expected = load_reference(MODERNBERT).encode(texts, prompt="search_document: ", batch_size=1)
    assert relative_errors(found, expected).max() <= RELATIVE_ERROR


def test_without_a_compiler_the_install_works_and_says_what_is_missing(
    tmp_path, tiny_model, redis_outside, names
):
    command = install(tmp_path, ROOT, env=os.environ | {"CC": "/no/such/compiler"}) / "embedstream"
    assert not list(tmp_path.rglob("libcpu*"))
    redis_outside.send(names.input, [Message(b"a", b"the quick fox")])
    flags = ["--broker", redis_outside.url, *names.flags, "--model", tiny_model, "--device", "cpu"]

    checked = " ".join(run(command, "check", *flags, cwd=tmp_path).split())
    assert re.search("warn device cpu, with torch .* native backend would be faster.* C compiler", checked)
    log = subprocess.run(
        [command, "run", "--drain", *flags], capture_output=True, text=True, check=True
    ).stderr
    assert re.search("Backend torch on cpu .* native backend would be faster.* C compiler", log)
    assert len(redis_outside.read(names.output)) == 1


@pytest.mark.parametrize(("gpu", "takes_cpu_build"), [("false", True), ("true", False)])
def test_make_asks_for_torchs_cpu_build_only_without_a_gpu_and_goes_on_if_that_fails(
    tmp_path, gpu, takes_cpu_build
):
    for name, script in {
        "nvidia-smi": gpu,
        "python": 'echo "$@" >> "$0.calls"; false',
        "uname": "echo Linux",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (calls := tmp_path / "python.calls").touch()
    run(
        "/bin/sh", ROOT / "scripts/install-torch.sh", tmp_path / "python", "pins", env={"PATH": str(tmp_path)}
    )
    assert bool(re.search("--constraint pins .*/whl/cpu", calls.read_text())) == takes_cpu_build


# Prints each library that the loader cannot find, or finds outside the environment.
FIND_STRAYS = """
import ctypes, sys
from embedstream.backends.onnx.cuda import preload_libraries
assert preload_libraries() == ()
for name in sys.argv[1:]:
    try:
        ctypes.CDLL(name)
    except OSError:
        pass
    if not any(sys.prefix in line and name in line for line in open("/proc/self/maps")):
        print(name)
import torch  # on the libraries that ONNX Runtime has loaded
assert torch.version.cuda
"""


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_an_install_of_the_gpu_extra_lacks_no_library_but_the_driver(tiny_model, tmp_path):
    import torch

    with tempfile.TemporaryDirectory() as name:  # 6 GB, and pytest would keep it
        folder = Path(name).resolve()
        venv.create(folder)
        python, requirement = folder / "bin" / "python", f"{ROOT}[onnx-gpu]"
        installer = ["pip", "--python", python, "install", "--no-compile"]
        if find_spec("uv"):  # which links to its cache
            installer = ["uv", "pip", "install", "--python", python]
        run(sys.executable, "-m", *installer, requirement, env=os.environ | {"CC": "false"})

        (provider,) = folder.rglob("libonnxruntime_providers_cuda.so")
        linked = re.findall(r"NEEDED.*\[(lib(?:cu|nv).*)\]", run("readelf", "-d", provider))
        assert any("curand" in each for each in linked)
        opened_later = ["libcudnn.so.9"]
        assert run(python, "-c", FIND_STRAYS, *linked, *opened_later, cwd=folder).split() == ["libcuda.so.1"]

        (folder / "texts.txt").write_text("the quick fox\n")
        graph = Sketch(tiny_model, tmp_path)
        model = graph.save(last_hidden_state=graph.rows)
        flags = ["--model", model, "--backend", "onnx", "--device", "cuda", "--cache-dir", folder / "c"]
        command = [python, "-m", "embedstream", "embed", folder / "texts.txt", *flags]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if torch.cuda.is_available():
        assert len(json.loads(done.stdout)["vector"]) == 32
    else:
        assert (done.returncode, done.stdout) == (2, "")
        assert "finds no NVIDIA driver that runs CUDA 13" in done.stderr


def readme_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_readmes_commands_run_from_the_wheel(from_wheel, outside, names, postgres_store, tmp_path):
    """The folder holds two short pages in place of the manual, which would take much longer to embed."""
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "crashes.md").write_text("# Crashes\n\nIf a worker dies, another one takes over.\n")
    (tmp_path / "docs" / "bread.html").write_text("<p>Let the dough <b>rise</b>.</p>")
    _, commands, search = readme_blocks("sh")
    commands = re.sub(r"kafka://\S+", outside.url, commands[commands.index("export ") :])
    commands = re.sub(r"postgresql://\S+", postgres_store.url, commands)
    *before, up = re.sub(r" +#.*", "", commands).splitlines()
    variables = {
        "PATH": f"{from_wheel}{os.pathsep}{os.environ['PATH']}",
        "EMBEDSTREAM_INPUT": names.input,
        "EMBEDSTREAM_OUTPUT": names.output,
        "EMBEDSTREAM_PORT": str(port := free_port()),
    }
    with Shell(tmp_path, **variables) as shell:
        shell.run("\n".join([*before, f"{up} &"]))
        search = search.strip().replace("localhost:8080", f"127.0.0.1:{port}")
        reply = shell.retry(search, lambda reply: len(json.loads(reply).get("results", ())) == 2)
    first, second = json.loads(reply)["results"]
    assert (first["document_id"], second["text"]) == ("docs/crashes.md", "Let the dough rise.")


def test_the_readmes_python_runs_from_the_wheel(from_wheel, tmp_path):
    (block,) = readme_blocks("python")
    assert run(from_wheel / "python", "-c", block, cwd=tmp_path).strip() == "(2, 384)"
