"""Operators and models at sizes that kernels cut into blocks and tasks, at each instruction set.

Small cases never reach a second block, and each set cuts in other places.
`MILANE_SEEDS=N` draws more cases.
"""

import os
import platform

import numpy as np
import onnx
import onnxruntime
import pytest
import small_models as small
from onnx import helper, numpy_helper
from test_generation import assert_same_logits
from test_training import our_gradients, random_adapter, two_windows

ISAS = ["", "scalar", *(["avx2"] if platform.machine() == "x86_64" else [])]
SEEDS = range(int(os.environ.get("MILANE_SEEDS", 4)))
CASES_OF_EACH_KIND = 8
MOST_PRODUCTS = 2e8


class Model:
    """Independent random cases, each an output of one ONNX model."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.outputs = [], {}, {}, {}

    def sizes(self, *most, budget=MOST_PRODUCTS):
        """One size up to each bound, mostly odd ones near it, with a product within the budget."""
        while True:
            sizes = [int(bound ** (self.rng.random() ** 0.4)) for bound in most]
            if np.prod(sizes, dtype=float) <= budget:
                return sizes

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def operand(self, *shape, constant=False, scale=1.0):
        name = f"x{len(self.constants) + len(self.inputs)}"
        values = (scale * self.rng.standard_normal(shape)).astype(np.float32)
        (self.constants if constant else self.inputs)[name] = values
        return name

    def weight(self, *shape):
        return self.operand(*shape, constant=self.pick(True, True, False))

    def op(self, kind, *operands, **attributes):
        name = f"y{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, operands, [name], **attributes))
        return name

    def ending(self, y, *shape):
        """What products and convolutions apply as they store."""
        if self.pick(True, False):
            y = self.op("Add", y, self.operand(*shape))
        return self.op(self.pick("Identity", "Relu", "Gelu"), y)

    def add(self, case):
        first = len(self.nodes)
        output, operands = case(self), self.inputs | self.constants
        self.outputs[output] = [
            (
                node.op_type,
                [operands[name].shape for name in node.input if name in operands],
                {it.name: helper.get_attribute_value(it) for it in node.attribute},
            )
            for node in self.nodes[first:]
        ]

    def save(self, path):
        def port(name, shape=None):
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        graph = helper.make_graph(
            self.nodes,
            "cases",
            [port(name, values.shape) for name, values in self.inputs.items()],
            [port(name) for name in self.outputs],
            [numpy_helper.from_array(values, name) for name, values in self.constants.items()],
        )
        opsets = [helper.make_opsetid("", 21)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def gemm(model):
    m, k, n = model.sizes(model.pick(8, 2000), 8000, 2000)
    turn_a, turn_b = model.pick(0, 0, 1), model.pick(0, 1)
    a, b = model.operand(*[m, k][:: 1 - 2 * turn_a]), model.weight(*[k, n][:: 1 - 2 * turn_b])
    return model.ending(model.op("Gemm", a, b, model.weight(n), transA=turn_a, transB=turn_b), m, n)


def batched(model):
    count, m, k, n = model.sizes(20, 300, 4000, 400, budget=5e7)
    b = model.weight(model.pick(count, 1), k, n)
    return model.ending(model.op("MatMul", model.operand(count, m, k), b), n)


def convolution(model):
    size, stride, dilation = model.pick(1, 2, 3, 3, 5, 7), model.pick(1, 1, 2), model.pick(1, 1, 2)
    groups, most = model.pick((1, 600), (1, 600), (3, 70), (16, 10), (model.sizes(500)[0], 1))
    budget = MOST_PRODUCTS / size**2 / groups / (20 if most == 1 else 1)
    images, inputs, outputs, *sides = model.sizes(4, most, most, 120, 120, budget=budget)
    if most == 600 and model.pick(True, False):
        inputs, outputs = (-(-it // 16) * 16 for it in (inputs, outputs))
    x = model.operand(images, groups * inputs, *(it + (size - 1) * dilation for it in sides))
    pads = [model.pick(0, size // 2) for _ in range(4)]
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": pads, "group": groups}
    bias = model.weight(groups * outputs)
    if stride == 1 and model.pick(True, False, False):
        weight = model.weight(groups * inputs, outputs, size, size)
        return model.op("ConvTranspose", x, weight, bias, **window | {"strides": [2, 1]})
    y = model.op("Conv", x, model.weight(groups * outputs, inputs, size, size), bias, **window)
    return model.ending(y, groups * outputs, 1, 1)


def separable(model):
    inputs, wide, *sides = model.sizes(200, 900, 100, 100, budget=5e7)
    size, stride = model.pick(3, 5, 7), model.pick(1, 2)
    y = model.op("Conv", model.operand(1, inputs, *sides), model.weight(wide, inputs, 1, 1))
    window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": wide}
    return model.op("Conv", model.op("Relu", y), model.weight(wide, 1, size, size), **window)


def attention(model):
    heads, queries, keys, size = model.sizes(8, model.pick(2, 900), 3000, 260, budget=5e7)
    q = model.operand(1, heads, queries, size, scale=size**-0.5)
    k, v = (model.operand(1, heads, keys, size) for _ in "kv")
    scores = model.op("MatMul", q, model.op("Transpose", k, perm=[0, 1, 3, 2]))
    if model.pick(True, False):
        scores = model.op("Add", scores, model.weight(model.pick(1, queries), keys))
    return model.op("MatMul", model.op("Softmax", scores), v)


def along_an_axis(model):
    shape, axis = model.sizes(300, 6000, 600, budget=1e6), model.pick(0, 1, 2)
    x = model.op("Transpose", model.operand(*shape[::-1]), perm=[2, 1, 0])
    kind = model.pick("Softmax", "LayerNormalization", "ReduceL2", "ReduceMax", "CumSum")
    if kind == "Softmax":
        return model.op(kind, x, axis=axis)
    if kind == "LayerNormalization":
        return model.op(kind, x, model.weight(*shape[axis:]), axis=axis)
    return model.op(
        kind,
        x,
        model.op("Constant", **{"value_int": axis} if kind == "CumSum" else {"value_ints": [axis]}),
    )


def broadcasting(model):
    shape = model.sizes(40, 300, 20_000, budget=1e6)
    y = model.operand(*shape)
    for _ in range(model.pick(1, 1, 3)):
        other = model.weight(*(model.pick(1, size) for size in shape))
        y = model.op(model.pick("Add", "Mul", "Max"), y, other)
    return y


KINDS = [
    gemm,
    gemm,
    batched,
    convolution,
    convolution,
    separable,
    attention,
    along_an_axis,
    broadcasting,
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_results_match_onnx_runtime(milane, monkeypatch, tmp_path, seed):
    model, (path, inputs, outputs) = (
        Model(seed),
        (tmp_path / it for it in ("m.onnx", "in.npz", "out.npz")),
    )
    for case in KINDS * CASES_OF_EACH_KIND:
        model.add(case)
    model.save(path)
    np.savez(inputs, **model.inputs)
    theirs = onnxruntime.InferenceSession(path).run(list(model.outputs), model.inputs)
    for isa in ISAS:
        monkeypatch.setenv("MILANE_ISA", isa)
        for precision, tolerance in (("f32", 1e-4), ("bf16", 3e-2)):
            flags = ["--precision", precision, "--threads", model.pick(1, 2, 5)]
            milane("run", path, "--inputs", inputs, "--outputs", outputs, *flags)
            ours = np.load(outputs)
            for (name, case), wanted in zip(model.outputs.items(), theirs, strict=True):
                # The largest error, since one wrong edge hardly moves a norm.
                error, size = np.abs(ours[name] - wanted).max(), max(np.abs(wanted).max(), 1)
                assert error <= tolerance * size, (isa, flags, case)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_language_models_match_pytorch(milane, monkeypatch, tmp_path, seed):
    draw, base = Model(seed), tmp_path / "base"
    width, hidden, vocabulary, seq, head = draw.sizes(900, 5000, 9000, 700, 70, budget=1e14)
    shared, width = draw.pick(1, 2, 3), 8 * (width // 8 + 4)
    shape = {
        "hidden_size": width * shared,
        "intermediate_size": hidden + 8,
        "vocab_size": vocabulary + 262,
        "head_dim": 2 * head + 2,
        "num_attention_heads": 2 * shared,
        "initializer_range": (width * shared) ** -0.5,
    }
    model = small.save_model(base, draw.pick("llama", "biased", "qwen3"), **shape)
    rows, flags = two_windows(tmp_path / "data.bin", seq + 8)
    source = ["--model", base]
    if seed % 2:
        model = random_adapter(small.load_model(base), tmp_path / "adapter", r=draw.pick(3, 8, 70))
        source += ["--adapter", tmp_path / "adapter"]
    theirs = small.gradients(model, rows)
    for isa in ISAS:
        monkeypatch.setenv("MILANE_ISA", isa)
        threads = ["--threads", draw.pick(1, 2, 5)]
        assert_same_logits(milane, tmp_path, model, "x" * seq, 3, *source, "--raw", *threads)
        for precision, tolerance in (("f32", small.TOLERANCE), ("bf16", 0.05), ("int8", 0.15)):
            step = [*source, *flags, *threads, "--batch", 2, "--force"]
            ours = our_gradients(milane, tmp_path / "run", *step, precision=precision)
            for name, wanted in theirs.items():
                assert small.distance(ours[name], wanted) < tolerance, (isa, precision, shape, name)
