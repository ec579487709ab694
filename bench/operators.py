#!/usr/bin/env python3
"""Times each WebNN operator alone, on a large tensor, beside ONNX Runtime."""

import argparse
import os
import re
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from harness import ROOT, Bench, Table
from runtimes import Contest

OPSET = 21
MATRIX = (2048, 1024)
IMAGE = (1, 64, 160, 200)
RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Input:
    """An operand that is given at each run. Any other is a constant of the model."""

    shape: tuple[int, ...] = MATRIX
    low: float = -2
    high: float = 2
    dtype: Any = np.float32

    def make(self) -> Any:
        return RNG.uniform(self.low, self.high, self.shape).astype(self.dtype)


class Case:
    """One ONNX node, under the name of the WebNN operator that it becomes."""

    def __init__(self, name: str, op: str, *operands: Any, outputs: int = 1, **attributes: Any):
        self.name, self.operands = name, operands
        inputs = ["" if it is None else f"x{slot}" for slot, it in enumerate(operands)]
        results = [f"y{slot}" for slot in range(outputs)]
        self.node = onnx.helper.make_node(op, inputs, results, **attributes)

    def save(self, path: Path) -> dict[str, Any]:
        """Writes the model, and gives its inputs."""
        named = {name: it for name, it in zip(self.node.input, self.operands, strict=True) if name}
        inputs = {name: it.make() for name, it in named.items() if isinstance(it, Input)}
        helper, code = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype
        graph = helper.make_graph(
            [self.node],
            self.name,
            [
                helper.make_tensor_value_info(k, code(it.dtype), it.shape)
                for k, it in inputs.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in self.node.output],
            [
                onnx.numpy_helper.from_array(np.asarray(it), name)
                for name, it in named.items()
                if name not in inputs
            ],
        )
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10
        )
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return inputs


def weights(*shape: int) -> Any:
    return Input(shape, -0.1, 0.1).make()


def onnx_name(name: str) -> str:
    name = name.replace("lesser", "less").removeprefix("logical")
    special = {"roundEven": "Round", "isInfinite": "IsInf", "prelu": "PRelu", "matmul": "MatMul"}
    return special.get(name, name[0].upper() + name[1:])


def same(name: str, *operands: Any, **attributes: Any) -> Case:
    """A case whose ONNX op is named after the first word of `name`."""
    return Case(name, onnx_name(name.split(",")[0]), *operands, **attributes)


X, POSITIVE, TRUTH = Input(), Input(low=0.5), Input(low=-1, dtype=np.bool_)
PICTURE = Input(IMAGE)


def elementwise() -> Iterator[Case]:
    unary = """abs ceil cos elu erf exp floor gelu hardSigmoid hardSwish identity isInfinite isNaN
        leakyRelu neg relu roundEven sigmoid sign sin softplus softsign tanh"""
    yield from (same(name, X) for name in unary.split())
    yield from (same(name, POSITIVE) for name in ("log", "reciprocal", "sqrt"))
    yield same("tan", Input(low=-1, high=1))
    binary = "add sub mul max min prelu equal greater greaterOrEqual lesser lesserOrEqual"
    yield from (same(name, X, X) for name in binary.split())
    yield same("div", X, POSITIVE)
    yield same("pow", POSITIVE, X)
    yield same("add, a row", X, Input(MATRIX[1:]))
    yield same("add, a column", X, Input((MATRIX[0], 1)))
    yield same("add, short rows", Input((700_000, 3)), Input((3,)))
    yield same("mul, a scalar", X, np.float32(2))
    yield same("add, int64", *[Input(low=-9, high=9, dtype=np.int64)] * 2)
    yield from (same(name, TRUTH, TRUTH) for name in ("logicalAnd", "logicalOr", "logicalXor"))
    yield same("logicalNot", TRUTH)
    yield same("where", TRUTH, X, X)
    yield Case("clamp", "Clip", X, np.float32(-1), np.float32(1))
    yield same("cast, to float16", X, to=onnx.TensorProto.FLOAT16)
    yield same("cast, to int32", X, to=onnx.TensorProto.INT32)
    yield same(
        "cast, from uint8", Input(low=0, high=255, dtype=np.uint8), to=onnx.TensorProto.FLOAT
    )
    yield same("quantizeLinear", X, np.float32(0.02), np.int8(3))
    yield same(
        "dequantizeLinear", Input(low=-99, high=99, dtype=np.int8), np.float32(0.02), np.int8(3)
    )


def reductions() -> Iterator[Case]:
    for axis, along in enumerate(("columns", "rows")):
        for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split():  # noqa: SIM905
            name = f"reduce{kind.replace('Prod', 'Product')}, {along}"
            yield Case(name, f"Reduce{kind}", Input(low=0.99, high=1.01), [axis])
        yield from (
            same(f"{name}, {along}", X, axis=axis) for name in ("argMax", "argMin", "softmax")
        )
        yield Case(f"cumulativeSum, {along}", "CumSum", X, np.int64(axis))
    yield same("reduceSum, all", POSITIVE)
    yield same("reduceMean, short rows", Input((200_000, 10)), [1])
    yield same("softmax, short rows", Input((200_000, 10)))
    yield same("layerNormalization", X, weights(MATRIX[1]), weights(MATRIX[1]))
    yield same("instanceNormalization", PICTURE, weights(64), weights(64))
    yield same(
        "batchNormalization", PICTURE, weights(64), weights(64), weights(64), weights(64) + 1
    )


def movement() -> Iterator[Case]:
    rows, columns = MATRIX
    yield same("reshape", X, [columns, rows])
    yield same("transpose", X)
    yield same("transpose, channels last", PICTURE, perm=[0, 2, 3, 1])
    yield same("transpose, heads", Input((4, 512, 16, 64)), perm=[0, 2, 1, 3])
    yield same("expand", Input((rows, 1)), list(MATRIX))
    yield same("tile", Input((512, 256)), [4, 4])
    yield same("concat", X, X, axis=1)
    yield same("split", X, outputs=2, axis=1, num_outputs=2)
    yield same("slice", X, [1, 1], [rows, columns])
    yield same("slice, strided", X, [0, 0], list(MATRIX), [0, 1], [1, 2])
    yield Case("reverse", "Slice", X, [-1], [-columns - 1], [1], [-1])
    for mode in ("constant", "edge", "reflect"):
        yield same(f"pad, {mode}", PICTURE, [0, 0, 2, 2] * 2, mode=mode)
    yield Case("triangular", "Trilu", X)
    index = partial(Input, low=0, high=columns, dtype=np.int64)
    yield same("gather, rows", X, index((rows,)))
    yield same("gather, columns", X, index((columns,)), axis=1)
    yield same("gatherElements", X, index(), axis=1)
    yield same("gatherND", X, index((500_000, 2)))
    shuffled = RNG.permuted(np.tile(np.arange(columns), (rows, 1)), axis=1)
    yield same("scatterElements", X, shuffled, X, axis=1)
    yield same("scatterND", X, shuffled[0, :, None], Input((columns, columns)))
    for mode in ("nearest", "linear"):
        scales = np.array([1, 1, 2, 2], np.float32)
        yield Case(
            f"resample2d, {mode}", "Resize", Input((1, 64, 80, 100)), None, scales, mode=mode
        )


def products() -> Iterator[Case]:
    square = Input((512, 512))
    padded: dict[str, Any] = {"pads": [1] * 4}
    yield same("matmul", square, square)
    yield same("matmul, batched", Input((96, 128, 64)), Input((96, 64, 128)))
    yield same("matmul, one row", Input((1, 2048)), weights(2048, 2048))
    yield same("gemm", square, weights(1024, 512), weights(1024), transB=1)
    yield Case("conv2d, 3 × 3", "Conv", PICTURE, weights(64, 64, 3, 3), weights(64), **padded)
    yield Case("conv2d, 1 × 1", "Conv", PICTURE, weights(64, 64, 1, 1))
    yield Case("conv2d, grouped", "Conv", PICTURE, weights(64, 8, 3, 3), group=8, **padded)
    yield Case("conv2d, depthwise", "Conv", PICTURE, weights(64, 1, 3, 3), group=64, **padded)
    yield Case(
        "conv2d, 3 channels",
        "Conv",
        Input((1, 3, 320, 400)),
        weights(32, 3, 3, 3),
        strides=[2, 2],
        **padded,
    )
    yield Case(
        "convTranspose2d",
        "ConvTranspose",
        Input((1, 64, 80, 100)),
        weights(64, 32, 4, 4),
        strides=[2, 2],
        **padded,
    )
    for name, op in (("average", "AveragePool"), ("l2", "LpPool"), ("max", "MaxPool")):
        yield Case(f"{name}Pool2d", op, PICTURE, kernel_shape=[3, 3], strides=[2, 2], **padded)
    yield Case("averagePool2d, global", "GlobalAveragePool", Input((16, 2048, 7, 7)))
    for name, gates in (("lstm", 4), ("gru", 3)):
        matrices = [weights(1, gates * 256, 256) for _ in range(2)]
        for title, shape in ((name, (64, 16, 256)), (f"{name}Cell", (1, 256, 256))):
            yield Case(
                title,
                name.upper(),
                Input(shape),
                *matrices,
                weights(1, gates * 512),
                hidden_size=256,
            )


def timings(bench: Bench, pattern: str = "") -> Iterator[tuple[str, float, float]]:
    """For each case, its name, milane's milliseconds and ONNX Runtime's."""
    model = bench.scratch / "operator.onnx"
    for case in (*elementwise(), *reductions(), *movement(), *products()):
        if re.search(pattern, case.name):
            contest = Contest(bench, model, case.save(model), turn_ms=40)
            turns = [(contest.onnx_runtime(), contest.milane("f32")) for _ in range(bench.rounds)]
            peer, ours = (
                statistics.median(it.median for it in side) for side in zip(*turns, strict=True)
            )
            yield case.name, ours, peer


def summary(bench: Bench) -> list[str]:
    ratios = {name: peer / ours for name, ours, peer in timings(bench)}
    slower = "; ".join(f"{name} {ratio:.2f}x" for name, ratio in ratios.items() if ratio < 0.9)
    return [
        str(len(ratios)),
        f"{statistics.geometric_mean(ratios.values()):.2f}x",
        slower or "none",
    ]


HEADER = ["Work", "Cases", "Over ONNX Runtime, geometric mean", "Under 0.9x"]
TABLES = [Table("operators", HEADER, {"One operator": summary})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over names")
    parser.add_argument("--milane", type=Path, default=ROOT / "target/release/milane")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side")
    args = parser.parse_args()
    print("| Operator | milane, ms | ONNX Runtime, ms | Ratio |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args.milane, args.threads, args.rounds, False, Path(scratch))
        for name, ours, peer in timings(bench, args.pattern):
            print(f"| {name} | {ours:.3f} | {peer:.3f} | {peer / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
