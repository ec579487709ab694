"""`milane convert` against coremltools and ONNX Runtime, and `milane run` on Core ML."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
from conftest import check_packages
from onnx import TensorProto, helper, numpy_helper, save
from onnx_models import prepare

SIMULATOR = ["--device", "coreml-sim"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The folders that hold the cache and temporary files."""
    for name in ("MILANE_CACHE", "TMPDIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def model(tmp_path):
    """softmax(table[ids] * scale), with names that MIL does not allow and a named dimension."""
    table = np.random.default_rng(0).standard_normal((50, 8), dtype=np.float32)
    inputs = [
        helper.make_tensor_value_info("token ids", TensorProto.INT64, ["n"]),
        helper.make_tensor_value_info("scale", TensorProto.FLOAT, [8]),
    ]
    nodes = [
        helper.make_node("Gather", ["table", "token ids"], ["rows"]),
        helper.make_node("Mul", ["rows", "scale"], ["scaled"], name="scaling"),
        helper.make_node("Softmax", ["scaled"], ["state"]),
    ]
    output = helper.make_tensor_value_info("state", TensorProto.FLOAT, ["n", 8])
    weights = [numpy_helper.from_array(table, "table")]
    graph = helper.make_graph(nodes, "g", inputs, [output], weights)
    opsets = [helper.make_opsetid("", 17)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def inputs(folder, scale=1.5):
    arrays = {"token ids": np.array([3, 49, -1]), "scale": np.full(8, scale, np.float32)}
    np.savez(folder / "in.npz", **arrays)
    return folder / "in.npz"


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 1e-2), ("f32", 1e-5)])
def test_coremltools_gets_onnx_runtimes_values(milane, model, tmp_path, precision, tolerance):
    given, out = inputs(tmp_path), tmp_path / "m.mlpackage"
    report = milane("convert", model, "--inputs", given, "--precision", precision, "--out", out)
    (function,) = report["functions"]
    names = {it["port"]: it["name"] for it in function["inputs"] + function["outputs"]}
    assert names["scale"] == "scale" and names["token ids"] == "token_ids"

    arrays = dict(np.load(given))
    (expected,) = onnxruntime.InferenceSession(model).run(None, arrays)
    arrays["token ids"] = arrays["token ids"].astype(np.int32)
    np.savez(tmp_path / "x.npz", **{names[name]: it for name, it in arrays.items()})
    np.savez(tmp_path / "y.npz", **{names["state"]: expected})
    values = ["--inputs", tmp_path / "x.npz", "--expect", tmp_path / "y.npz"]
    assert check_packages(out, *values, "--rtol", tolerance, "--atol", tolerance).with_values == 1


def test_several_sizes_make_a_package_that_passes(milane, model, tmp_path):
    out, compiled = tmp_path / "m.mlpackage", ["--compiled", tmp_path / "built", *SIMULATOR]
    report = milane("convert", model, "--dim", "n=4,16", "--out", out, *compiled)
    assert [it["inputs"][0]["shape"] for it in report["functions"]] == [[4], [16]]
    assert report["seeded"] and report["comparison"]["outputs"][0]["cosine"] > 0.9999
    assert (tmp_path / "built/m.mlmodelc").is_dir() and check_packages(out).passed == 1
    assert "--force" in milane.error("convert", model, "--dim", "n=4", "--out", out)


def test_a_refusal_writes_nothing(milane, model, tmp_path):
    def error(*flags):
        return milane.error("convert", model, "--out", tmp_path / "m.mlpackage", *flags)

    assert '["n"]' in error()
    assert '"m"' in error("--dim", "m=1")
    assert "mul [scaling] reaches" in error("--inputs", inputs(tmp_path, scale=6e4))
    assert "not in bf16" in error("--dim", "n=1", "--precision", "bf16")
    if sys.platform != "darwin":
        assert "compiler" in error("--dim", "n=1", "--compiled", tmp_path / "built")
    assert not (tmp_path / "m.mlpackage").exists() and not any((tmp_path / "TMPDIR").iterdir())


def test_each_reports_every_attempt(milane, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MILANE_SIM", "fail-accelerated-load")
    flags = ["--inputs", inputs(tmp_path), "--compute-units", "each", "--explain"]
    attempts = milane("run", model, *SIMULATOR, *flags)["attempts"]
    loads = [it["coreml_loads"][0] for it in attempts]
    assert [it["requested"] for it in loads] == ["cpu", "gpu", "ane", "all"]
    assert {it["units"] for it in loads} == {"cpu"}
    assert [bool(it["failed"]) for it in loads] == [False, True, True, True]
    assert "mul [scaling]" in {it["node"] for it in loads[0]["placement"]}


@pytest.mark.parametrize("faults", ["fail-load,fail-memory-load", "fail-compile,fail-memory-load"])
def test_a_failed_load_leaves_no_files(milane, model, tmp_path, monkeypatch, faults):
    monkeypatch.setenv("MILANE_SIM", faults)
    assert "injected fault" in milane.error("run", model, *SIMULATOR, "--inputs", inputs(tmp_path))
    assert not list(tmp_path.glob("TMPDIR/*")) and not list(tmp_path.glob("MILANE_CACHE/*/*"))


def test_an_op_that_failed_the_doctor_runs_on_the_cpu(milane, model, tmp_path):
    stored = milane("doctor", *SIMULATOR)["coreml"]["stored"]
    with open(stored, "w") as file:
        json.dump({"version": 1, "report": [["softmax", "gpu"]]}, file)
    command = ["run", model, *SIMULATOR, "--inputs", inputs(tmp_path), "--explain"]
    assert "softmax [state]: `milane doctor`" in milane.run(*command).stdout
    assert "doctor" not in milane.run(*command, "--compute-units", "ane").stdout.split("loaded")[0]


def test_an_exported_language_model_passes_in_each_storage(milane, tmp_path):
    config = {"model_type": "qwen3", "vocab_size": 96, "hidden_size": 32, "intermediate_size": 64}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"head_dim": 16, "max_position_embeddings": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    export = ["export", "--model", tmp_path / "config.json", "--scratch", "--format", "coreml"]
    for name, flags in {"f16": [], "i8": ["--quantize=int8"], "i4": ["--quantize=int4"]}.items():
        milane(*export, *flags, "--out", tmp_path / f"out/{name}.mlpackage")
    assert check_packages(tmp_path / "out").passed == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "resnet50", "vit"])
def test_real_models_convert_to_one_half_precision_program(milane, tmp_path, name):
    (model, given), out = prepare(name), tmp_path / f"{name}.mlpackage"
    report = milane("convert", model, "--inputs", given, "--out", out)
    assert len(report["functions"]) == 1 and check_packages(out).passed == 1
    assert all(it["cosine"] > 0.999 for it in report["comparison"]["outputs"])
    missing = {op for it in report["comparison"]["off_engine"] for op in it["mil_ops"]}
    assert not missing & {"conv", "matmul", "linear", "softmax", "mul", "reduce_mean"}
