"""The Python package, against NumPy and the command."""

import inspect
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import milane as ml
import numpy as np
import onnxruntime
import pytest
from conftest import ROOT
from onnx import parser

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, dtype=np.float32)


@pytest.fixture
def context():
    with ml.Context("cpu") as context:
        yield context


def compute(context, function, *arrays):
    builder = context.create_graph_builder()
    named = {f"x{at}": array for at, array in enumerate(arrays)}
    inputs = [builder.input(name, it.shape, it.dtype) for name, it in named.items()]
    return context.compute(builder.build({"y": function(builder, *inputs)}), named)["y"]


def test_the_stubs_match_the_module():
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "milane._native"], check=True, cwd=ROOT)


def test_everything_public_has_a_docstring():
    classes = [ml.Context, ml.Graph, ml.GraphBuilder, ml.Tensor, ml.Generator, ml.raw.Kernel]
    items = [getattr(ml, name) for name in ml.__all__]
    items += [getattr(it, name) for it in classes for name in dir(it) if name[0] != "_"]
    assert [it for it in items if not inspect.getdoc(it)] == []


def test_the_builder_has_every_webnn_operator(context):
    names = {name.replace("_", "") for name in dir(ml.GraphBuilder)}
    operators = [name for name, it in context.op_support_limits().items() if isinstance(it, dict)]
    operators = {name.lower() for name in operators} - {"output"}
    assert len(operators) >= 95 and operators <= names


def test_webnn_cases_through_the_python_names(context, shared):
    """Every WPT case, with each option under its Python name, builds the expected types."""
    renamed = {"padding": "pads", "is_na_n": "is_nan", "gather_n_d": "gather_nd"}
    renamed |= {"scatter_n_d": "scatter_nd"}

    def snake(name):
        name = re.sub("[A-Z]", lambda it: "_" + it[0].lower(), name)
        return renamed.get(name, name)

    def argument(value, operands):
        if isinstance(value, list):
            return [argument(it, operands) for it in value]
        if isinstance(value, dict):
            return int(value["bigint"]) if "bigint" in value else float(value["number"])
        if isinstance(value, str) and re.fullmatch(r"-?(Infinity|NaN|\d+)", value):
            return float(value)
        return operands.get(value, value) if isinstance(value, str) else value

    count = 0
    for path in sorted((shared / "wpt").glob("*.json")):
        for graph in json.loads(path.read_text()):
            builder, operands = context.create_graph_builder(), {}
            for name, it in graph["inputs"].items():
                operands[name] = builder.input(
                    name, *map(it["descriptor"].get, ("shape", "dataType"))
                )
            for call in graph["operators"]:
                given = [item for it in call["arguments"] for item in it.items()]
                positional = [argument(it, operands) for key, it in given if key != "options"]
                options = dict(given).get("options", {})
                options = {snake(key): argument(it, operands) for key, it in options.items()}
                results = getattr(builder, snake(call["name"]))(*positional, **options)
                names = call["outputs"]
                names = [names] if isinstance(names, str) else names
                operands |= zip(
                    names, results if isinstance(results, list) else [results], strict=False
                )
            for name, it in graph["expectedOutputs"].items():
                wanted = it["descriptor"]["dataType"], tuple(it["descriptor"]["shape"])
                assert (operands[name].data_type, operands[name].shape) == wanted
            count += 1
    assert count > 2000


def test_operators_and_numbers(context):
    a, b = normal(3, 4), normal(4, 2)
    for function in (
        lambda a, b: (2 - a * 0.5) @ abs(b) ** 2 / 3 + 1,
        lambda a, b: np.float32(2) * -a,
    ):
        got = compute(context, lambda _, *inputs, f=function: f(*inputs), a, b)
        np.testing.assert_allclose(got, function(a, b), rtol=1e-5, strict=True)
    got = compute(context, lambda builder, a: builder.where((a > 0) & ~(a >= 1), a, -np.inf), a)
    np.testing.assert_array_equal(got, np.where((a > 0) & (a < 1), a, -np.inf))


def test_outputs_keep_their_type(context):
    big = np.array([2**53], np.int64)
    np.testing.assert_array_equal(compute(context, lambda _, x: x + 1, big), big + 1, strict=True)
    for dtype in "float16", "uint64", "int32", "uint32", "int8", "uint8":
        x = np.arange(6).astype(dtype).reshape(2, 3)
        np.testing.assert_array_equal(
            compute(context, ml.GraphBuilder.transpose, x), x.T, strict=True
        )


@pytest.mark.parametrize("size", [3, 300])
def test_any_layout_is_read_right(context, size):
    builder = context.create_graph_builder()
    graph = builder.build({"y": -builder.input("x", [size, size])})
    x = normal(2 * size, 2 * size)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, size * size, 1).reshape(size, -1)
    views = [x[::2, ::-2], x[:size, :size].T, np.broadcast_to(x[0, :size], (size, size))]
    results = []
    for view in [*views, views[0].copy(), views[0].astype(">f4"), misaligned, views[1].tolist()]:
        results.append((context.compute(graph, {"x": view})["y"], -np.float32(view)))
    for got, wanted in results:  # a later call leaves earlier results alone
        np.testing.assert_array_equal(got, wanted)


def test_mistakes_are_errors_at_the_call(context):
    builder, other = context.create_graph_builder(), context.create_graph_builder()
    x, n = builder.input("x", [2]), builder.input("n", [2], "int32")
    graph = builder.build({"x": x + 1, "again": x, "same": x})
    for mistake, words in [
        (lambda: x + n, "float32.*int32"),
        (lambda: x + other.input("x", [2]), "another builder"),
        (lambda: n * 0.5, "not a value of int32"),
        (lambda: builder.matmul(x, x, label="mine"), r"matmul \[mine\]"),
        (lambda: builder.relu(np.ones(2)), "expected an operand"),
        (lambda: builder.constant([1.5], data_type="int32"), "cannot hold"),
        (lambda: builder.input("d", [2], np.float64), "float64"),
        (lambda: bool(x > 0), "no value"),
        (lambda: context.compute(graph, {"x": normal(2)}), '"n"'),
        (lambda: context.compute(graph, {"x": np.ones(2), "n": [1, 2]}), "float64"),
        (lambda: context.compute(graph, {"x": normal(3), "n": [1, 2]}), r"\[3\]"),
        (lambda: ml.Context("cpu").compute(graph, {}), "another context"),
        (lambda: context.write_tensor(context.create_tensor([2, 3]), normal(3, 2)), "shape"),
        (lambda: ml.Context(thread=1), "no option"),
    ]:
        with pytest.raises(TypeError, match=words):
            mistake()
    outputs = context.compute(graph, {"x": [1, 2], "n": [0, 0]})
    assert {name: list(it) for name, it in outputs.items()} == {
        "x": [2, 3],
        "again": [1, 2],
        "same": [1, 2],
    }
    with pytest.raises(ValueError, match="gpu"):
        ml.Context("gpu")
    with pytest.raises(ml.FileError, match="absent.onnx"):
        context.load("absent.onnx")
    if sys.platform != "darwin":
        with pytest.raises(ml.NotSupportedError):
            ml.Context("ane")
    assert not ml.Context("ane-sim").accelerated
    context.close()
    with pytest.raises(ValueError, match="closed"):
        context.compute(graph, {"x": [1, 2], "n": [0, 0]})


def test_named_dimensions_from_several_threads(context, tmp_path):
    builder, rows = context.create_graph_builder(), ml.Dim("rows", 50)
    x = builder.input("x", [rows, 4])
    y = builder.reshape(builder.concat([x, x * x], 0), [4 * rows, 2])
    assert y.shape == (rows * 4, 2)
    builder.build({"y": y}).save(tmp_path / "graph")
    graph = context.load(tmp_path / "graph")
    arrays = [normal(count % 7, 4) for count in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: context.compute(graph, {"x": x})["y"], arrays)
    for x, y in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(y, np.concatenate([x, x * x]).reshape(-1, 2))


def test_a_graph_says_what_it_takes_and_reads_an_npz_file(tmp_path):
    context = ml.Context(precision="auto")
    builder = context.create_graph_builder()
    graph = builder.build({"y": -builder.input("x", [ml.Dim("n", 4)])})
    assert repr(graph) == "Graph(x: float32[n]) -> (y: float32[n])"
    with pytest.raises(TypeError, match="`shapes` must give"):
        graph.explain()
    assert graph.explain({"x": [2]})["pieces"]
    np.savez(tmp_path / "in.npz", x=np.float32([1, 2]))
    assert context.compute(graph, np.load(tmp_path / "in.npz"))["y"].tolist() == [-1, -2]


def test_an_onnx_model_keeps_its_dimensions_open(context, tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]>
    g (float[n, 6] past, float[m, 6] x, bool["n + m"] mask) => (float[] y, bool[] kept) {
        all = Concat<axis=0>(past, x)
        rows = Shape<end=1>(all)
        rest = Constant<value_ints=[2, -1]>()
        shape = Concat<axis=0>(rows, rest)
        cube = Reshape(all, shape)
        axes = Constant<value_ints=[1, 2]>()
        column = Unsqueeze(mask, axes)
        zero = Constant<value_float=0.0>()
        y = Where(column, cube, zero)
        kept = Not(mask)
    }"""
    path = tmp_path / "m.onnx"
    path.write_bytes(parser.parse_model(text).SerializeToString())
    graph, session = context.load(path), onnxruntime.InferenceSession(path)
    for n, m in (1, 3), (5, 1):
        inputs = {"past": normal(n, 6), "x": normal(m, 6), "mask": normal(n + m) > 0}
        pairs = zip(context.compute(graph, inputs).values(), session.run(None, inputs), strict=True)
        for got, wanted in pairs:
            np.testing.assert_array_equal(got, wanted, strict=True)
    assert context.load(path, {"n": 2, "m": 3}).outputs["y"] == ("float32", (5, 2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "bert", "gpt2"])
def test_real_models_take_any_batch_and_length(context, name):
    from onnx_models import pair_tokens, prepare

    path = prepare(name)[0]
    graph, session = context.load(path), onnxruntime.InferenceSession(path)
    for shape in (1, 7), (3, 33):
        inputs = {key: it for key, it in pair_tokens(*shape).items() if key in graph.inputs}
        got = next(iter(context.compute(graph, inputs).values()))
        wanted = session.run(None, inputs)[0]
        assert np.linalg.norm(got - wanted) <= 1e-4 * np.linalg.norm(wanted)


def test_explain_check_and_statistics():
    context = ml.Context("ane-sim", chip="m1", precision="f16")
    builder, x = context.create_graph_builder(), normal(64, 256)
    y = builder.relu(builder.input("x", x.shape) @ builder.constant(normal(256, 512) / 16))
    graph = builder.build({"y": y})
    assert "simulated" in str(graph.explain()) and graph.explain()["pieces"]
    assert graph.check({"x": x})["passed"]
    assert "dispatches" in context.statistics()


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "sums.txt"
    path.write_text("".join(f"{a} plus {b} is {a + b}.\n" for a in range(40) for b in range(40)))
    return path


SMALL = {"seq": 32, "batch": 2, "threads": 1}


def test_training_and_generation_match_the_command(milane, corpus, tmp_path):
    events = []
    run = ml.train(corpus, out=tmp_path / "py", steps=6, on_event=events.append, **SMALL)["out"]
    flags = [it for key, value in SMALL.items() for it in (f"--{key}", value)]
    milane("train", "--data", corpus, "--out", tmp_path / "cli", "--steps", 6, *flags)
    assert [it["step"] for it in events if it["event"] == "step"] == [1, 2, 3, 4, 5, 6]
    weights = [(tmp_path / it / "model.safetensors").read_bytes() for it in ("py", "cli")]
    assert weights[0] == weights[1]
    assert ml.evaluate(run, corpus, seq=32) == milane(
        "eval", "--model", run, "--data", corpus, "--seq", 32
    )

    wanted = milane(
        "generate", "--model", run, "--prompt", "1 plus", "--max-tokens", 9, "--seed", 3
    )
    generator = ml.Generator(run)
    assert str(ml.generate(run, "1 plus", max_tokens=9, seed=3)) == wanted["text"]
    for _ in generator.stream("2"):
        break  # leaving a stream frees the generator
    assert "".join(generator.stream(wanted["prompt_ids"], max_tokens=9, seed=3)) == wanted["text"]
    assert (
        ml.export(run, "gguf", tmp_path / "m.gguf")["bytes"] == (tmp_path / "m.gguf").stat().st_size
    )
    with pytest.raises(ValueError, match="only for --format coreml"):
        ml.export(run, "hf", tmp_path / "hf", context=8)
    with pytest.raises(TypeError, match="precision"):
        ml.export(run, "hf", tmp_path / "hf", precision="f16")
    assert ml.evaluate(run, corpus, seq=32, plan="safe", precision="auto")["tokens"]
    with pytest.raises(TypeError, match="decode"):
        generator.generate(b"1 plus")
    with pytest.raises(ValueError, match="steps"):
        ml.train(corpus, steps=-1)


def test_ctrl_c_saves_the_run_and_other_threads_go_on(corpus, tmp_path):
    # A shell's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    has_begun = threading.Event()
    threading.Thread(
        target=lambda: has_begun.wait() and os.kill(os.getpid(), signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        notice = lambda event: event["event"] == "step" and has_begun.set()  # noqa: E731
        ml.train(corpus, out=tmp_path / "run", steps=10_000, on_event=notice, **SMALL)
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    last = max(json.loads(line).get("step", 0) for line in lines)
    assert ml.train(out=tmp_path / "run", resume=True, stop_after=last + 1)["step"] == last + 1
