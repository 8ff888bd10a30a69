"""The process that `onnx_cache` starts. An order comes on standard input, and the answer goes out."""

import os
import pickle
import sys
import threading
import traceback
from pathlib import Path

from embedstream.engine.backends.base import OutOfMemory
from embedstream.engine.backends.onnx_cache import Export, Failure, Quantize
from embedstream.engine.backends.onnx_session import is_out_of_memory, summary
from embedstream.errors import EmbedstreamError
from embedstream.model import load_model


def main() -> None:
    order, folder = pickle.load(sys.stdin.buffer)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print
    threading.Thread(target=_end_with_parent, daemon=True).start()
    answers.write(pickle.dumps(_carry_out(order, folder)))
    answers.flush()
    os._exit(0)  # unloading torch takes a second, and nothing is left to save


def _carry_out(order: Export | Quantize, folder: Path) -> Failure | EmbedstreamError | None:
    try:
        model = load_model(order.settings)
        if isinstance(order, Export):
            from embedstream.engine.backends.onnx_export import export

            return export(model, order, folder)
        from embedstream.engine.backends.onnx_calibration import calibrate

        return calibrate(model, order, folder)
    except EmbedstreamError as error:
        return error
    except Exception as error:
        traceback.print_exc()
        while isinstance(error.__cause__, Exception):  # the exporter wraps the cause in pages of advice
            error = error.__cause__
        passing = isinstance(error, OSError | OutOfMemory | ImportError) or is_out_of_memory(error)
        return Failure(f"{type(error).__name__}: {summary(error)}", lasting=not passing)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main()
