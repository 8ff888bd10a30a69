"""Graphs that take a while to make, made once and kept.

A child process makes them, so the worker never holds torch's memory. An entry is a folder that
appears whole or not at all, and is never changed, so reading one takes no lock.
"""

import atexit
import contextlib
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import onnxruntime
from filelock import FileLock

from embedstream.engine.backends.onnx_session import Graph
from embedstream.errors import EmbedstreamError, ModelError
from embedstream.model import Model
from embedstream.model.cache import digest_of, write_if_possible
from embedstream.settings import ModelSettings

log = logging.getLogger(__name__)

PLAIN, FAST, WEIGHTS = "plain.onnx", "fast.onnx", "weights.bin"
_FORMAT = 2  # raise it whenever the same order would give another graph


@dataclass(frozen=True)
class Export:
    settings: ModelSettings
    weights_digest: str
    longest: int  # the length, in tokens, that it is checked up to

    noun = "ONNX export"
    cure = "Give --backend torch."


@dataclass(frozen=True)
class Quantize:
    settings: ModelSettings
    source: Graph
    pairs_saturate: bool

    noun = "int8 graph"
    cure = "Leave --dtype out, to run it in float32."


class NotMade(ModelError):
    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(f"{cause}\n{cure}")
        self.cause = cause


@dataclass(frozen=True)
class Failure:
    """What the child answers in place of None. A lasting one would come again on another try."""

    cause: str
    lasting: bool = False


def made(model: Model, order: Export | Quantize, key: Any) -> Path:
    """The folder of the order's graphs. `key` holds all that they depend on."""
    name = f"{type(order).__name__.lower()}-{digest_of([_FORMAT, key])[:24]}"
    entry = model.cache_dir / "onnx" / name
    if os.path.isdir(entry):
        return entry
    try:
        _raise_if_failed_before(model, order, entry)
        if not _can_write(entry.parent):
            log.warning(
                "%s is read-only, so the %s is made at every start. Give --cache-dir a writable folder.",
                model.cache_dir,
                order.noun,
            )
            entry = Path(tempfile.mkdtemp(prefix="embedstream-")) / name
            atexit.register(shutil.rmtree, entry.parent, ignore_errors=True)
        log.info("Making the %s of %s. It is kept in %s.", order.noun, model.name, entry)
        with FileLock(entry.with_suffix(".lock")):
            if not entry.is_dir():  # another worker may have held the lock to make it
                _raise_if_failed_before(model, order, entry)
                _make(model, order, entry)
    except OSError as error:
        cause = f"The {order.noun} of {model.name} cannot be saved: {error}."
        raise NotMade(cause, "Give --cache-dir a folder that is writable and has room.") from None
    return entry


def _make(model: Model, order: Export | Quantize, entry: Path) -> None:
    draft = entry.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)  # left by a worker that was killed
    draft.mkdir()
    try:
        failure = _run_child(order, draft)
        if failure is None:
            _flush(draft)
            draft.rename(entry)
            return
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if isinstance(failure, EmbedstreamError):
        raise failure
    if failure.lasting:
        write_if_possible(_failure_note(entry), failure.cause.encode(errors="replace"))
    raise NotMade(f"The {order.noun} of {model.name} failed: {failure.cause}", order.cure)


def _run_child(order: Export | Quantize, draft: Path) -> Failure | EmbedstreamError | None:
    command = [sys.executable, "-P", "-m", "embedstream.engine.backends.onnx_child"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with (
        tempfile.TemporaryFile(dir=draft) as noise,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=noise, env=environment
        ) as child,
    ):
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            with contextlib.suppress(BrokenPipeError):  # its status says more
                # The pipe is left open: the child ends when it closes, however we end.
                os.write(child.stdin.fileno(), pickle.dumps((order, draft)))
            answer = child.stdout.read()
        except BaseException:
            child.kill()
            raise
        status = child.wait()
        noise.seek(0)
        log.debug("Output while making the %s: %s", order.noun, noise.read()[-4000:].decode(errors="replace"))
    if not answer:
        return Failure(f"its process ended with status {status}, perhaps for lack of memory.")
    failure: Failure | EmbedstreamError | None = pickle.loads(answer)
    return failure


def _flush(folder: Path) -> None:
    """After a power cut, the rename must not have reached the disk before the weights."""
    for path in folder.iterdir():
        path.chmod(0o644)  # a cache that one user fills may be read by another
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _can_write(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return True
    return False


def _raise_if_failed_before(model: Model, order: Export | Quantize, entry: Path) -> None:
    note = _failure_note(entry)
    if os.path.isfile(note):
        cause = note.read_text(errors="replace")
        cause = f"The {order.noun} of {model.name} failed before: {cause} (Delete {note} to try again.)"
        raise NotMade(cause, order.cure)


def _failure_note(entry: Path) -> Path:
    """A new release of any of the libraries gets a new try."""
    versions = [metadata.version(name) for name in ("torch", "transformers", "onnxscript")]
    return entry.with_suffix(f".{digest_of([*versions, onnxruntime.__version__])[:8]}.failed")
