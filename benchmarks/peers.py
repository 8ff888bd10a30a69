"""The peers, each in an environment of its own under .cache/peers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedstream.engine.probes import PROBE_TEXTS

HOME = Path(__file__).parent.parent / ".cache" / "peers"
_PACKAGES = {
    "sentence-transformers": ["sentence-transformers"],
    "fastembed": ["fastembed"],
    "infinity": ["infinity-emb[torch,optimum]"],
}
_TEXTS_A_BATCH = (1, 2, 4, 8, 16, 32, 64, 128)
_WARM_UP = [*PROBE_TEXTS[:6], PROBE_TEXTS[-1]]


@dataclass(frozen=True)
class Kind:
    runner: str  # its class in peer_process.py
    environment: str
    sizes: tuple[int, ...]
    likely_size: int


USUAL_LOOP = "usual loop"
REFERENCE = "sentence-transformers"
KINDS = {
    REFERENCE: Kind("SentenceTransformers", "sentence-transformers", _TEXTS_A_BATCH, 8),
    "fastembed": Kind("Fastembed", "fastembed", (128, 256, 512, 1024, 2048, 4096), 512),
    "Infinity, torch": Kind("Infinity", "infinity", _TEXTS_A_BATCH, 8),
    "Infinity, ONNX": Kind("InfinityOnnx", "infinity", _TEXTS_A_BATCH, 8),
    USUAL_LOOP: Kind("UsualLoop", "sentence-transformers", (32,), 32),
}


class Peer:
    """It is stopped between turns, so that its spinning threads cost the others nothing."""

    def __init__(self, name, model):
        self.name = name
        self.kind = KINDS[name]
        self.size = self.kind.likely_size
        self.version = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        script = Path(__file__).with_name("peer_process.py")
        self.process = subprocess.Popen(
            [python_of(self.kind.environment), "-P", script, self.kind.runner, json.dumps(model)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | {"DO_NOT_TRACK": "1", "INFINITY_HOME": str(HOME / "infinity-home")},
        )

    def embed(self, texts):
        """The seconds that its own call took, and the vectors."""
        self.process.send_signal(signal.SIGCONT)
        request = {"texts": texts, "size": self.size, "warm_up": _WARM_UP}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self._log.seek(0)
            raise SystemExit(f"{self.name} failed:\n{self._log.read().decode(errors='replace')[-3000:]}")
        self.process.send_signal(signal.SIGSTOP)
        answer = json.loads(line)
        self.version = answer["version"]
        return answer["seconds"], np.array(answer["vectors"], np.float32)

    def tune(self, texts):
        """Walks from the likely size in each direction for as long as it gets faster, and keeps the best."""
        sizes, seconds = self.kind.sizes, {}

        def timed(index):
            if index not in seconds:
                self.size = sizes[index]
                seconds[index] = self.embed(texts)[0]
            return seconds[index]

        # Not from the last workload's size: all sizes that hold the whole list are equally slow.
        best = start = sizes.index(self.kind.likely_size)
        for step in (1, -1):
            while 0 <= best + step < len(sizes) and timed(best) > timed(best + step):
                best += step
            if best != start:
                break
        self.size = sizes[best]

    def close(self):
        self.process.kill()
        self.process.wait()
        self._log.close()


def python_of(environment):
    """Builds the environment on first use."""
    folder = HOME / environment
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        print(f"Installing {environment} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
        install = [uv, "pip", "install", "--python", python] if uv else [python, "-m", "pip", "install"]
        subprocess.run([*install, "-q", *_PACKAGES[environment]], check=True)
        ready.touch()
    return python


def describe_for_peers(model):
    """What a peer needs to know. Those that run ONNX get optimum's export, as the hub's files are."""
    folder = HOME / "models" / model.name.strip("/").replace("/", "--")
    if not folder.exists():
        print(f"Exporting {model.name} for the peers", file=sys.stderr)
        draft = folder.with_name(f"{folder.name}.draft")
        export = [
            "-m",
            "optimum.exporters.onnx",
            "--task",
            "feature-extraction",
            "--library-name",
            "transformers",
        ]
        command = [python_of("infinity"), *export, "--model", model.name, draft]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(f"optimum cannot export {model.name}:\n{done.stderr[-3000:]}")
        # fastembed and Infinity read the length limit from these, and not from the model's own file.
        _edit(draft / "tokenizer_config.json", max_length=model.max_tokens, model_max_length=model.max_tokens)
        _edit(draft / "config.json", max_position_embeddings=model.max_tokens)
        draft.rename(folder)
    return {
        "name": model.name,
        "onnx_folder": str(folder),
        "pooling": model.head.modes[0],
        "dimensions": model.head.dimensions,
    }


def _edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
