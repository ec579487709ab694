"""Small ONNX models against ONNX Runtime, and files that must be refused."""

import io
import os
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, dtype=np.float32)


def model(text, opset=21, **initializers):
    head = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    parsed = parser.parse_model(head + text)
    for name, array in initializers.items():
        parsed.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return parsed


@pytest.fixture
def files(tmp_path):
    """Saves a model and its inputs, and gives the arguments that run them."""

    def save(proto, **inputs):
        (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
        np.savez(tmp_path / "in.npz", **inputs)
        return "run", tmp_path / "m.onnx", "--inputs", tmp_path / "in.npz"

    return save


@pytest.fixture
def agrees(milane, files, tmp_path):
    def compare(proto, **inputs):
        milane(*files(proto, **inputs), "--outputs", tmp_path / "out.npz")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(tmp_path / "m.onnx", options)
        ours = np.load(tmp_path / "out.npz")
        for port, wanted in zip(session.get_outputs(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(ours[port.name], wanted, rtol=1e-4, atol=1e-5, strict=True)
        return ours["y"]

    return compare


def unary(body, opset=21, **initializers):
    return model(f"g (float[] x) => (float[] y) {{ {body} }}", opset, **initializers)


def test_reshape_follows_allowzero(milane, files, agrees):
    assert agrees(unary("y = Reshape<allowzero=1>(x, s)", s=[0]), x=normal(3, 0)).shape == (0,)
    y = agrees(unary("y = Reshape(x, s)", s=[0, 0, 2, 2, 2]), x=normal(1, 5, 2, 4))
    assert y.shape == (1, 5, 2, 2, 2)
    twice = unary("y = Reshape(x, s)", s=[-1, -1])
    assert "more than one -1" in milane.error(*files(twice, x=normal(2, 2)))


def test_resize_with_empty_scales(agrees):
    resize = unary('y = Resize(x, "", none, sizes)', 13, none=normal(0), sizes=[1, 1, 4, 4])
    assert agrees(resize, x=normal(1, 1, 2, 2)).shape == (1, 1, 4, 4)


def test_an_empty_resize_builds_no_table(milane, files):
    sizes = [1, 1, 2_000_000_000, 0]
    resize = unary('y = Resize<mode="linear">(x, "", "", sizes)', 13, sizes=sizes)
    result = milane(*files(resize, x=normal(1, 1, 2, 2)))
    assert result["outputs"] == [["y", f"float32{sizes}"]]


SINGLE_OPS = [
    ("y = Softmax(x)", 11, {}),
    ("y = LogSoftmax<axis=2>(x)", 12, {}),
    ("y = Hardmax(x)", 11, {}),
    ("y = Softmax<axis=1>(x)", 13, {}),
    ("y = ReduceSum<axes=[1,-1], keepdims=0>(x)", 11, {}),
    ("u = Unsqueeze<axes=[-1,0]>(x) y = Squeeze(u)", 11, {}),
    ("y, z = Split<axis=2, split=[2,5]>(x)", 11, {}),
    ("y = Slice(x, a, b, c, d)", 13, dict(a=[-1, 9], b=[-99, 1], c=[3, 2], d=[-2, -3])),
    ('y = Pad<mode="reflect">(x, p)', 13, dict(p=[0, 0, 3, -1, 0, 1, 2, 4])),
    ('y = Pad<mode="wrap">(x, p)', 19, dict(p=[0, 1, 3, 0, 0, 0, 2, 4])),
    ("y = MaxPool<kernel_shape=[2,3], strides=[3,2], pads=[1,1,1,1], ceil_mode=1>(x)", 22, {}),
    ("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,0,1,2], ceil_mode=1>(x)", 22, {}),
    (
        'y = Conv<auto_pad="SAME_LOWER", strides=[2,3], group=2>(x, w)',
        11,
        dict(w=normal(6, 2, 2, 4)),
    ),
    (
        "y = ConvTranspose<strides=[3,2], pads=[1,0,0,2], output_padding=[2,1]>(x, w, b)",
        11,
        dict(w=normal(4, 3, 3, 3), b=normal(3)),
    ),
    (
        "v = Unsqueeze(x, a) y = ConvTranspose<strides=[2,1,2], pads=[1,0,0,0,1,1]>(v, w)",
        13,
        dict(a=[1], w=normal(1, 2, 3, 2, 2)),
    ),
    (
        "v = Unsqueeze(x, a) "
        "y = Conv<strides=[2,1,2], dilations=[2,1,1], pads=[1,0,0,2,1,1]>(v, w, b)",
        13,
        dict(a=[1], w=normal(3, 1, 3, 2, 2), b=normal(3)),
    ),
    ('y = Resize<mode="linear">(x, "", s)', 13, dict(s=np.float32([1, 1, 2, 3]))),
    ('y = Resize<mode="cubic">(x, "", s)', 13, dict(s=np.float32([1, 1, 0.6, 1.7]))),
    (
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", s)',
        13,
        dict(s=np.float32([1, 1, 3, 2])),
    ),
    ('y = Einsum<equation="b...ij,kj,k->i...b">(x, w, v)', 12, dict(w=normal(3, 6), v=normal(3))),
    ("y, i = TopK<axis=2, largest=0>(x, k)", 11, dict(k=[3])),
    ("y = GatherElements<axis=1>(x, i)", 13, dict(i=RNG.integers(-4, 4, (1, 5, 3, 2)))),
    ("y = GatherND<batch_dims=2>(x, i)", 13, dict(i=RNG.integers(-6, 6, (2, 4, 3, 2)))),
    ("a = Mul(x, c) b = Atan(a) s = Asinh(a) y = Add(b, s)", 13, dict(c=np.float32(1e3))),
]


@pytest.mark.parametrize(("body", "opset", "initializers"), SINGLE_OPS)
def test_options_that_the_node_tests_leave_out(agrees, body, opset, initializers):
    agrees(unary(body, opset, **initializers), x=normal(2, 4, 7, 6))


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_rows_of_different_lengths(agrees, op, gates):
    layer = f'y, h = {op}<hidden_size=3, direction="bidirectional">(x, w, r, b, n)'
    weights = dict(w=normal(2, gates * 3, 4), r=normal(2, gates * 3, 3), b=normal(2, gates * 6))
    text = f"g (float[] x) => (float[] y, float[] h) {{ {layer} }}"
    agrees(model(text, n=np.int32([5, 2]), **weights), x=normal(5, 2, 4))


def test_integer_products_are_exact_at_any_depth(agrees):
    weights = RNG.integers(200, 256, (3000, 5), dtype=np.uint8)
    product = model("g (uint8[] x) => (int32[] y) { y = MatMulInteger(x, w) }", w=weights)
    x = RNG.integers(200, 256, (3, 3000), dtype=np.uint8)
    np.testing.assert_array_equal(agrees(product, x=x), x.astype(np.int32) @ weights)


def test_a_qdq_model(agrees):
    body = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        f = DequantizeLinear<axis=0>(w, ws) y = Conv(d, f)"""
    weights = dict(w=RNG.integers(-127, 128, (5, 4, 3, 3), dtype=np.int8), ws=normal(5) / 99)
    agrees(unary(body, s=np.float32(0.02), z=np.uint8(120), **weights), x=normal(2, 4, 7, 6))


def test_functions_branches_and_nodes_out_of_order(agrees):
    text = """g (float[] x) => (float[] y) {
        y = If(is_matrix) <
            then_branch = a () => (float[] t) { t = local.Leak<slope=0.5>(doubled) },
            else_branch = b () => (float[] e) { e = Neg(doubled) }>
        is_matrix = Equal(rank, two)
        doubled = Add(x, x)
        shape = Shape(x)
        rank = Size(shape)
    }
    <domain: "local", opset_import: ["": 21]>
    Leak<slope>(v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }"""
    agrees(model(text, two=np.int64(2)), x=normal(3, 4))
    agrees(model(text, two=np.int64(2)), x=normal(3))


def test_one_error_lists_every_unsupported_op(milane, files):
    body = "a = Det(x) b = NonZero(a) c = Det(b) y = local.Mine(c)"
    message = milane.error(*files(unary(body), x=normal(2, 2)))
    assert "m.onnx: these ops are not supported: Det (2), NonZero (1), local.Mine (1)" in message


@pytest.mark.parametrize(
    ("proto", "words"),
    [
        (unary("y = Add(x, z) z = Relu(y)"), "cycle"),
        (unary("y = Add(x, nothing)"), '"nothing"'),
        (unary("y = Relu<beta=1>(x)"), 'attribute "beta"'),
        (unary("y = Relu(x)", 99), "opset 99"),
        (unary("y = Expand(x, s)", s=[2**40, 2**40, 2]), "more than"),
        (unary("y = Tile(x, s)", s=[2**62]), "more than"),
        (unary("d = Cast<to=11>(x) y = Cast<to=1>(d)"), "float64"),
        (model("g (float[3] x) => (float[3] y) { y = Relu(x) }"), "float32[3], not float32[2]"),
        (model("g (float[2] x, float[2] z) => (float[2] y) { y = Add(x, z) }"), '"z"'),
        (
            model("""g (float[] x) => (float[] y) { y = local.Loop(x) }
            <domain: "local", opset_import: ["local": 1]> Loop(v) => (w) { w = local.Loop(v) }"""),
            "32 deep",
        ),
    ],
)
def test_bad_models_name_the_file_and_the_cause(milane, files, proto, words):
    message = milane.error(*files(proto, x=normal(2)))
    assert "m.onnx" in message and words in message


@pytest.mark.slow
def test_small_files_that_would_grow_without_bound(milane, files):
    head = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    doubling = "F{1}(v) => (w) {{ a = local.F{0}(v) w = local.F{0}(a) }}"
    text = "g (float[] x) => (float[] y) { y = local.F30(x) }"
    text += head + "F0(v) => (w) { w = Neg(v) }"
    text += "".join(head + doubling.format(at, at + 1) for at in range(30))
    assert "past 2000000 nodes" in milane.error(*files(model(text), x=normal(2)))
    resizes = "".join(f'a{at} = Resize<mode="cubic">(x, "", "", s) ' for at in range(100))
    tables = unary(resizes + "y = Neg(x)", s=[2**23])
    assert "the tables" in milane.error(*files(tables, x=normal(8)))


def test_a_wrong_name_gets_the_right_ones(milane, files, tmp_path):
    proto = model("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    arguments = files(proto, arr_0=normal(2))
    assert 'after its inputs, ["x"]' in milane.error(*arguments)
    convert = "convert", arguments[1], "--out", tmp_path / "m.mlpackage", "--dim", "m=1"
    assert 'named "m", only ["n"]' in milane.error(*convert)


def test_cut_off_files(milane, files):
    arguments = files(unary("y = Add(x, w)", w=normal(99)), x=normal(99))
    for path in arguments[1], arguments[3]:
        whole = path.read_bytes()
        for length in 0, 7, len(whole) // 2, len(whole) - 1:
            path.write_bytes(whole[:length])
            assert f"{path}: this is not a whole" in milane.error(*arguments)
        path.write_bytes(whole)


def test_an_array_that_claims_more_than_it_holds(milane, files):
    arguments = files(unary("y = Relu(x)"), x=normal(2))
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**30,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(arguments[3], "w") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(8))
    assert "but 8 were given" in milane.error(*arguments)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"{" * 64, "not supported"),
        (b"{'descr': '<f4', 'fortran_order': False, 'shape': (9, 2426047410323587071)}", "large"),
    ],
)
def test_a_header_that_would_break_the_parser_is_refused(milane, files, header, cause):
    arguments = files(unary("y = Relu(x)"), x=normal(2))
    with zipfile.ZipFile(arguments[3], "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\x01\x00" + bytes([len(header), 0]) + header)
    assert cause in milane.error(*arguments)


def test_arrays_in_any_order_and_compressed(milane, files, tmp_path):
    arguments, x = files(unary("y = Neg(x)")), normal(3, 4, 5)
    for saved in np.asfortranarray(x), x.astype(">f4"):
        np.savez_compressed(arguments[3], x=saved)
        milane(*arguments, "--outputs", tmp_path / "out.npz")
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], -x)
    assert "would replace" in milane.error(*arguments, "--outputs", arguments[3])


def test_external_data_stays_inside_the_folder(milane, tmp_path):
    folder, weights = tmp_path / "model", normal(500)
    folder.mkdir()
    path = folder / "m.onnx"
    proto = model("g () => (float[] y) { y = Neg(w) }", w=weights)
    onnx.save(proto, path, save_as_external_data=True, location="w.bin")
    milane("run", path, "--outputs", tmp_path / "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], -weights)

    (tmp_path / "w.bin").write_bytes(weights.tobytes())
    os.symlink(tmp_path / "w.bin", folder / "link.bin")
    (folder / "short.bin").write_bytes(bytes(10))
    outside = "inside the model's folder"
    refusals = {"../w.bin": outside, str(tmp_path / "w.bin"): outside, "link.bin": outside}
    for location, words in (refusals | {"short.bin": "cut off", "no.bin": "beside it"}).items():
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        assert words in milane.error("run", path)
