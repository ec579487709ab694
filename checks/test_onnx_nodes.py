"""The backend node tests of the onnx package, through `milane run`."""

import re
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

# The only reasons for which a test may be refused.
REFUSALS = {
    "op": "these ops are not supported",
    "type": "the element type .* is not supported|only tensors are supported"
    "|which NumPy cannot hold|its type is",
    "bfloat16 arithmetic": "bfloat16",
    "random": "random dropout is not supported",
}


# Cases whose stored result we do not give, and why. The test fails if this list is too long or
# too short.
DIFFERENCES = {
    "logsoftmax_small_log_probability_.*_expanded": "log(sum(exp)) is 0, as in ONNX Runtime",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the case counts taps beyond the padding; ONNX Runtime does not"
    ),
    "attention_4d_causal_fp16_expanded": "rounding after each op costs one unit in the last place",
}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1


def outcome(milane, case, folder):
    """'passed', or the kind of refusal."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, expected = ([as_array(it) for it in values] for values in case.data_sets[0])
    given = {}
    for port, value in zip(model.graph.input, inputs, strict=True):
        if is_plain(value) and value.dtype.kind in "biuf":
            given[port.name] = value
        elif isinstance(value, np.ndarray):  # .npz cannot hold it
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, port.name))
    # Nor can it hold 4-bit or bfloat16 results, so they are widened, exactly.
    for at, port in enumerate(model.graph.output):
        ty = port.type.tensor_type
        if ty.elem_type in (
            onnx.TensorProto.INT4,
            onnx.TensorProto.UINT4,
            onnx.TensorProto.BFLOAT16,
        ):
            wide, ty.elem_type = f"{port.name} widened", onnx.TensorProto.FLOAT
            model.graph.node.append(onnx.helper.make_node("Cast", [port.name], [wide], to=1))
            port.name, expected[at] = wide, expected[at].astype(np.float32)
    path, npz, out = (folder / f"{case.name}{end}" for end in (".onnx", ".npz", ".out.npz"))
    path.write_bytes(model.SerializeToString())
    np.savez(npz, **given)
    done = milane.run("run", path, "--inputs", npz, "--outputs", out, "--threads", 1)
    if done.returncode != 0:
        assert done.returncode == 1, done.stderr
        kinds = [kind for kind, words in REFUSALS.items() if re.search(words, done.stderr)]
        assert kinds, done.stderr
        return kinds[0]
    with np.load(out) as results:
        for port, wanted in zip(model.graph.output, expected, strict=True):
            got = results[port.name]
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=case.atol)
            else:
                np.testing.assert_array_equal(got, wanted)
    return "passed"


def test_each_case_passes_or_is_refused_cleanly(milane, tmp_path, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    failures = {}

    def attempt(case):
        try:
            return outcome(milane, case, tmp_path)
        except AssertionError as error:
            failures[case.name] = " ".join(str(error).split())[:400]
            return "differs"

    with ThreadPoolExecutor(2) as pool:
        counts = Counter(pool.map(attempt, cases))
    with capsys.disabled():
        print(f"\nONNX node tests: {dict(counts)}")
    known = {case.name for case in cases if re.search("|".join(DIFFERENCES), case.name)}
    unknown = [f"{name}: {cause}" for name, cause in failures.items() if name not in known]
    assert not unknown, "\n".join(unknown)
    assert known == set(failures)
    assert counts["passed"] > len(cases) / 2
