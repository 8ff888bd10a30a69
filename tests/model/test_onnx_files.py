import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from embedstream.errors import ModelError


def save_graph(path, value=1.0):
    weights = numpy_helper.from_array(np.full(1000, value, np.float32), "weights")
    output = helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, [1000])
    graph = helper.make_graph(
        [helper.make_node("Neg", ["weights"], ["output"])], "g", [], [output], [weights]
    )
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".onnx_data").unlink(missing_ok=True)
    onnx.save(helper.make_model(graph), path, save_as_external_data=True, location=f"{path.name}_data")


@pytest.fixture
def folder(folder):
    for name in ("model_fp16.onnx", "model.onnx"):
        save_graph(folder / "onnx" / name)
    return folder


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        (None, "model.onnx"),
        ("model_fp16.onnx", "model_fp16.onnx"),
        ("./onnx/model_fp16.onnx", "model_fp16.onnx"),
    ],
)
def test_the_float32_graph_is_taken_unless_another_is_named(folder, read, flag, name):
    files = read(folder, backend="onnx", onnx_file=flag).fetch_onnx()
    assert (files.graph, files.data) == (folder / "onnx" / name, (folder / "onnx" / f"{name}_data",))


def test_among_variants_alone_none_is_guessed(folder, read):
    (folder / "onnx/model.onnx").rename(folder / "onnx/model_q4.onnx")
    with pytest.raises(ModelError, match=r"--onnx-file one of: onnx/model_fp16\.onnx, onnx/model_q4\.onnx"):
        read(folder).fetch_onnx()


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx_data"])
def test_a_cut_off_graph_or_data_file_is_named(folder, refusal, name):
    os.truncate(folder / "onnx" / name, 50)
    assert f"{name} is cut off" in refusal(folder, backend="onnx")


def test_a_missing_data_file_is_named(folder, refusal):
    (folder / "onnx/model.onnx_data").unlink()
    assert "model.onnx_data is missing" in refusal(folder, backend="onnx")


def test_torch_refuses_a_model_that_has_only_onnx_weights(folder, refusal):
    (folder / "model.safetensors").unlink()
    assert "has only ONNX weights" in refusal(folder, backend="torch")


def test_a_graph_that_came_with_the_model_has_its_own_fingerprint_which_covers_its_data(folder, read):
    model = read(folder)
    before = model.fingerprint(model.fetch_onnx())
    save_graph(folder / "onnx/model.onnx", value=2.0)
    assert len({model.fingerprint(), before, model.fingerprint(model.fetch_onnx())}) == 3
