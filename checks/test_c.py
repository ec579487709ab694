"""The C interface: its header, its examples and its errors, under a leak checker."""

import subprocess

import numpy as np
import pytest
from conftest import ROOT
from onnx import TensorProto, helper, numpy_helper, save

CRATE = ROOT / "crates/milane-c"
STRICT = ["-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"]
VALGRIND = ["valgrind", "-q", "--error-exitcode=99", "--leak-check=full"]
LEAKS = ["--show-leak-kinds=definite,indirect", "--errors-for-leak-kinds=definite,indirect"]
SYSTEM_LIBRARIES = ["-lssl", "-lcrypto", "-lm"]
WEIGHT = np.arange(9, dtype=np.float32).reshape(3, 3) - 4


def run(*command, **options):
    done = subprocess.run([str(it) for it in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def libraries():
    # The whole workspace, since one crate alone would compile its dependencies again.
    run("cargo", "build", "-q", "--workspace", cwd=ROOT)
    return ROOT / "target/debug"


@pytest.fixture
def program(libraries, tmp_path, monkeypatch):
    """Compiles a C file, and gives a function that runs it under valgrind."""
    monkeypatch.setenv("MILANE_CACHE", str(tmp_path / "cache"))

    def compile_c(source, static=False):
        shared = [f"-L{libraries}", "-lmilane_c", f"-Wl,-rpath,{libraries}"]
        archive = [libraries / "libmilane_c.a", "-Wl,--gc-sections", *SYSTEM_LIBRARIES]
        binary, link = tmp_path / source.stem, archive if static else shared
        run("cc", *STRICT, source, f"-I{CRATE}/include", *link, "-o", binary)
        return lambda *arguments: run(*VALGRIND, *LEAKS, binary, *arguments)

    return compile_c


@pytest.fixture(scope="module")
def language_model(milane, tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    (folder / "text.txt").write_text("to be, or not to be\n" * 200)
    (folder / "config.json").write_text(
        '{"model_type": "llama", "vocab_size": 272, "hidden_size": 16, "intermediate_size": 32,'
        ' "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}'
    )
    files = ["--model", folder / "config.json", "--data", folder / "text.txt"]
    milane("train", *files, "--seq", 8, "--steps", 30, "--lr", 0.02, "--out", folder / "run")
    return folder / "run"


def onnx_model(folder, rows):
    """y = relu(x · WEIGHT)"""
    x, y = (helper.make_tensor_value_info(it, TensorProto.FLOAT, [rows, 3]) for it in "xy")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])]
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(WEIGHT, "w")])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "m.onnx")
    return folder / "m.onnx"


def test_the_header_is_up_to_date_and_is_valid_c99_and_cpp():
    header = CRATE / "include/milane.h"
    assert run("cbindgen", "-c", "cbindgen.toml", "src/lib.rs", cwd=CRATE) == header.read_text()
    for language in (["-xc", "-std=c99"], ["-xc++", "-std=c++11"]):
        run("cc", *STRICT, "-pedantic", "-fsyntax-only", *language, header)


def test_the_graph_example(program, tmp_path):
    printed = program(CRATE / "examples/graph.c")(onnx_model(tmp_path, 2))
    expected = np.maximum(np.arange(6).reshape(2, 3) @ WEIGHT, 0)
    assert [float(it) for it in printed.split()] == expected.ravel().tolist()


def test_the_generate_example_writes_what_the_command_does(program, milane, language_model):
    printed = program(CRATE / "examples/generate.c")(language_model, "to be")
    flags = ["--prompt", "to be", "--max-tokens", 16, "--temperature", 0]
    assert printed == milane("generate", "--model", language_model, *flags)["text"] != ""


def test_the_raw_example_links_statically(program):
    example = program(CRATE / "examples/raw.c", static=True)
    assert example("ane-sim") == "y[63] = 31.5 after 1 compile\n"


def test_each_misuse_is_an_error(program, tmp_path, language_model):
    assert program(ROOT / "checks/c/misuse.c")(onnx_model(tmp_path, "n"), language_model) == ""
