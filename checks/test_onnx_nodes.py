"""The backend node tests of the onnx package, through `milane run`, and damaged copies of them."""

import os
import random
import re
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import milane as ml
import numpy as np
import onnx
import pytest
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


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def test_each_case_passes_or_is_refused_cleanly(milane, cases, tmp_path, capsys):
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
    known = "|".join(DIFFERENCES)
    unknown = [f"{name}: {cause}" for name, cause in failures.items() if not re.search(known, name)]
    assert not unknown, "\n".join(unknown)
    assert all(any(re.search(pattern, name) for name in failures) for pattern in DIFFERENCES)
    assert counts["passed"] > len(cases) / 2


ODD = [0, 1, 2, 3, 5, -1, -2, -9, 2**31 - 1, 2**31, 2**63 - 1, -(2**63)]


def damage(graph, rng):
    """Changes one number, list or connection."""
    node, port = rng.choice(graph.node), rng.choice([*graph.input, *graph.output])
    dims = port.type.tensor_type.shape.dim
    lists = [dims, node.input, node.output, *(it.ints for it in node.attribute)]
    numbers = [it.ints for it in node.attribute] + [it.int64_data for it in graph.initializer]
    some_list, some_numbers = rng.choice(lists), rng.choice(numbers or [[]])
    match rng.randrange(8):
        case 0 if some_list:
            del some_list[rng.randrange(len(some_list))]
        case 1 if some_list:
            some_list.extend([rng.choice(some_list)])
        case 2 | 3 if some_numbers:
            some_numbers[rng.randrange(len(some_numbers))] = rng.choice(ODD)
        case 4 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i, attribute.f = rng.choice(ODD), rng.choice([0, -1, np.inf, np.nan])
        case 5 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
        case 6 if dims:
            rng.choice(dims).dim_param = rng.choice("ab")
        case _ if dims:
            rng.choice(dims).dim_value = rng.choice([0, 1, 2, 3, 2**31, 2**62])


def test_a_damaged_model_is_refused_or_loads(cases, tmp_path):
    """A panic is no `Exception`, so it fails the test. `MILANE_MUTATIONS` sets the rounds."""
    by_op = {}
    for case in (it for it in cases if len(it.model.graph.node) == 1):
        graph = case.model.graph
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        for port, value in zip(graph.input, case.data_sets[0][0], strict=True):
            if is_plain(value) and value.dtype == np.int64 and value.size <= 16:
                constant = onnx.helper.make_tensor(port.name, 7, value.shape, value.ravel())
                model.graph.initializer.append(constant)
        by_op.setdefault(graph.node[0].op_type, []).append(model.SerializeToString())
    rng, context, path = random.Random(0), ml.Context("cpu", threads=1), tmp_path / "m.onnx"
    rounds, refused = int(os.environ.get("MILANE_MUTATIONS", 4000)), 0
    for _ in range(rounds):
        model = onnx.ModelProto.FromString(rng.choice(rng.choice(list(by_op.values()))))
        for _ in range(rng.randint(1, 3)):
            damage(model.graph, rng)
        path.write_bytes(model.SerializeToString())
        try:
            context.load(path)
        except (ml.Error, TypeError):
            refused += 1
    assert rounds / 4 < refused < rounds
