import pickle
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantkit.errors import ModelError
from quantkit.graph import limits
from quantkit.graph.load import fingerprint, input_specs, is_quantized, load
from quantkit.graph.save import to_proto
from quantkit.graph.session import Session
from tests.graph.support import normalized, ops, parse, random_feed, run

CONV = "(float[N,8,5,5] x) => (float[N,8,3,3] y) { c = Conv(x, w) y = Relu(c) }"


@pytest.fixture
def model():
    return parse(CONV, w=(8, 8, 3, 3))


@pytest.fixture
def external(model, tmp_path):
    """The path of the model, saved with its weights in weights.bin."""
    path = tmp_path / "modèle" / "m.onnx"
    path.parent.mkdir()
    onnx.save(
        onnx.load_from_string(model.SerializeToString()), path, save_as_external_data=True, location="weights.bin"
    )
    return path


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = str(location)
    path.write_bytes(proto.SerializeToString())


def assert_same_answer(loaded, model):
    feed = random_feed(model)
    np.testing.assert_allclose(Session(loaded).run(feed)["y"], run(model, feed)[0], atol=1e-5)


def test_external_data_is_found_from_another_working_directory(model, external, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = load("modèle/m.onnx")
    monkeypatch.chdir(tmp_path.parent)
    assert_same_answer(loaded, model)
    assert_same_answer(load(ir.load(external)), model)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, how):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    if how == "link":
        external.with_name("weights.bin").symlink_to(outside)
    else:
        relocate(external, "../weights.bin" if how == "relative" else outside)
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(external)


def test_a_download_cache_of_links_is_read(model, external, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(list(external.parent.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{number}")))
    assert_same_answer(load(snapshot / "m.onnx"), model)


def test_external_data_that_is_short_missing_or_nowhere(external):
    with pytest.raises(ModelError, match="Give the model's path"):
        load(onnx.load(external, load_external_data=False))
    external.with_name("weights.bin").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=r"weights\.bin.*truncated or a Git LFS pointer"):
        load(external)
    external.with_name("weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin.*missing"):
        load(external)


def test_every_truncation_is_refused(tmp_path):
    model = parse(CONV, w=(8, 8, 1, 1))
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            load(tmp_path / "m.onnx")


def test_files_that_are_not_onnx_say_what_they_are(tmp_path):
    (tmp_path / "lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    (tmp_path / "old.pt").write_bytes(pickle.dumps({"weights": [1.0]}, protocol=2))
    with zipfile.ZipFile(tmp_path / "new.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    cases = {
        "lfs.onnx": "git lfs pull",
        "old.pt": "PyTorch",
        "new.pt": "PyTorch",
        "absent": "Cannot read",
        ".": "Cannot read",
    }
    for name, message in cases.items():
        with pytest.raises(ModelError, match=message):
            load(tmp_path / name)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", "nothing computes 'ghost'"),
        ("z = Relu(x)", "nothing computes 'y'"),
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Relu(x) y = Tanh(x)", "not valid ONNX"),
        ("[pool] y = MaxPool(x)", "'pool'.*kernel_shape"),
        ("[conv] y = Conv(x)", "'conv'"),
        ("y = Expand(x, huge)", "over the limit"),
    ],
)
def test_invalid_graphs(body, message):
    with pytest.raises(ModelError, match=message):
        load(parse(f"(float[1,1,1] x) => (float[?,?,?] y) {{ {body} }}", huge=np.array([2**20] * 3)))


def test_weights_that_do_not_fill_their_shape(model):
    model.graph.initializer[0].raw_data = bytes(12)
    with pytest.raises(ModelError, match="'w' cannot be read"):
        load(model)


def test_names_that_are_not_utf8(model):
    damaged = onnx.load_from_string(model.SerializeToString().replace(b"Relu", b"R\xe9lu"))
    with pytest.raises(ModelError, match="not UTF-8"):
        load(damaged)


def test_opsets_out_of_range(model):
    model.opset_import[0].version = 6
    with pytest.raises(ModelError, match="opset 6"):
        load(model)
    assert_same_answer(load(parse(CONV, onnx.defs.onnx_opset_version(), w=(8, 8, 3, 3))), parse(CONV, w=(8, 8, 3, 3)))


def test_limits_on_inputs_and_nodes(model, monkeypatch):
    with pytest.raises(ModelError, match=r"'x' has 3 x 100000 x 100000 elements"):
        load(parse("(float[N,3,100000,100000] x) => (float[?,?,?,?] y) { y = Relu(x) }"))
    monkeypatch.setattr(limits, "MAX_NODES", 1)
    with pytest.raises(ModelError, match="more than 1 nodes"):
        load(model)


def with_functions(functions, body="y = com.example.F0(x)"):
    header = '<domain: "com.example", opset_import: ["": 17, "com.example": 1]>'
    return parse(
        f"(float[1,8,5,5] x) => (float[?,?,?,?] y) {{ {body} }}" + "".join(header + text for text in functions),
        w=(8, 8, 1, 1),
    )


def test_functions_are_inlined_and_their_layers_normalized():
    block = """F0 <slope> (v, k) => (out) {
        c = Conv(v, k) two = Constant<value_float=2.0>() m = Mul(c, two) out = LeakyRelu<alpha: float = @slope>(m)
    }"""
    model = with_functions([block], "c = com.example.F0<slope=0.1>(x, w) y = com.example.F0<slope=0.5>(c, w)")
    normal = normalized(model)
    assert (ops(normal), len(normal.functions)) == ("Conv LeakyRelu Conv LeakyRelu", 0)


def test_functions_that_never_end_or_multiply_are_refused(monkeypatch):
    with pytest.raises(ModelError, match="calls itself"):
        load(with_functions(["F0 (v) => (out) { out = com.example.F0(v) }"]))
    monkeypatch.setattr(limits, "MAX_NODES", 1000)
    doubling = [f"F{n} (v) => (out) {{ a = com.example.F{n + 1}(v) out = com.example.F{n + 1}(a) }}" for n in range(15)]
    with pytest.raises(ModelError, match="more than 1,000 nodes"):
        load(with_functions(doubling))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_are_expanded(indices):
    model = parse("(float[2,3] x) => (float[2,3] y) { y = Add(x, s) }")
    values = onnx.numpy_helper.from_array(np.array([7, 9], np.float32), "s")
    positions = onnx.numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, positions, [2, 3]))
    assert Session(load(model)).run({"x": np.zeros((2, 3), np.float32)})["y"].tolist() == [[0, 7, 0], [0, 0, 9]]
    assert len(model.graph.sparse_initializer) == 1
    model.graph.sparse_initializer[0].dims[:] = [2**20, 2**20]
    with pytest.raises(ModelError, match="over the limit"):
        load(model)


def test_nodes_are_sorted_and_get_unique_names():
    text = "(float[3] x) => (float[3] y) { [twin] y = Relu(c) [twin] a = Tanh(x) b = Abs(a) [twin_1] c = Neg(b) }"
    proto = to_proto(load(parse(text)))
    assert ops(proto) == "Tanh Abs Neg Relu"
    assert [node.name for node in proto.graph.node] == ["twin", "Abs", "twin_1", "twin_2"]


def test_input_specs_leave_out_weights_and_free_sizes():
    model = parse("(uint8[N,3,7] x, int64[] n, float[3] w) => (uint8[N,3,7] y) { y = Identity(x) }", w=(3,))
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = -1
    specs = [(spec.name, spec.dtype, spec.shape) for spec in input_specs(load(model))]
    assert specs == [("x", np.uint8, (None, 3, None)), ("n", np.int64, None)]


def test_fingerprint_follows_the_function_and_not_the_file(model, external):
    known = fingerprint(load(model))
    model.doc_string = "Edited"
    assert fingerprint(load(external)) == fingerprint(load(model)) == known
    assert fingerprint(load(parse(CONV.replace("Relu", "Tanh"), w=(8, 8, 3, 3)))) != known
    assert fingerprint(load(parse(CONV, w=np.ones((8, 8, 3, 3))))) != known


def test_quantized_models_load_and_are_recognised(model):
    text = """(uint8[1,4] x) => (float[1,4] y) {
        q = com.microsoft.QLinearAdd(x, s, z, x, s, z, s, z) y = DequantizeLinear(q, s, z)
    }"""
    loaded = load(parse(text, s=0.5, z=np.uint8(0)))
    assert is_quantized(loaded)
    assert not is_quantized(load(model))
    assert Session(loaded).run({"x": np.array([[0, 1, 2, 200]], np.uint8)})["y"].tolist() == [[0, 1, 2, 127.5]]
