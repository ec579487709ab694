"""fuzz/seed.py MILANE WPT_DIR: fills fuzz/corpus from WebNN's and ONNX's test cases."""

import hashlib
import io
import os
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

MARK = b"WEIGHTS"
MAX_BYTES = 8192
Seeds = Iterator[tuple[str, bytes]]


def webnn(milane: str, cases: str, folder: Path) -> Seeds:
    command = [milane, "conformance", cases, "--device", "ane-sim", "--also", "coreml-sim"]
    recording = os.environ | {"MILANE_SIM_RECORD": str(folder)}
    subprocess.run([*command, "--keep", folder / "graphs"], env=recording)
    for path in folder.glob("graphs/*"):
        file = path.read_bytes()
        end = 8 + int.from_bytes(file[:8], "little")
        yield "graph_file", file[8:end] + MARK + file[end:]
    for data in folder.glob("*.mlpackage/Data/com.apple.CoreML"):
        weights = (data / "weights/weight.bin").read_bytes()
        yield "mlpackage", (data / "model.mlmodel").read_bytes() + MARK + weights
    for path in folder.glob("*/model.mil"):
        yield "mil_text", with_one_weight_file(path)
    for path in folder.glob("*/weights/*"):
        blob = path.read_bytes()
        yield "weight_blob", bytes([0, (len(blob) - 128) // 2 % 256, 64]) + blob


def with_one_weight_file(program: Path) -> bytes:
    """Each of its files holds a header and one record, which says where its data starts."""
    text, joined = program.read_text(), struct.pack("<II56x", 1, 2)
    for path in program.parent.glob("weights/*"):
        record, at = bytearray(path.read_bytes()[64:]), len(joined)
        struct.pack_into("<Q", record, 16, at + 64)
        joined += record + bytes(-len(record) % 64)
        place = '"), offset = uint64('
        text = text.replace(f"{path.name}{place}64", f"w.bin{place}{at}")
    return text.encode() + MARK + joined


def onnx_nodes() -> Seeds:
    """Small inputs become constants, since many decide a shape."""
    for case in collect_testcases(None):
        graph = case.model.graph
        for port, value in zip(graph.input, case.data_sets[0][0], strict=True):
            if isinstance(value, np.ndarray | np.generic) and value.size <= 8:
                graph.initializer.append(onnx.numpy_helper.from_array(np.array(value), port.name))
        yield "onnx", case.model.SerializeToString()


def arrays() -> Seeds:
    for dtype in ["<f4", ">f2", "<i8", "u1", "?", "<f8", "U1", "i4,f4"]:
        cube = np.zeros((2, 3, 2), dtype)
        for array in [cube, cube.T, cube[:0], cube[0, 0, 0]]:
            for save in [np.save, np.savez, np.savez_compressed]:
                save(file := io.BytesIO(), array)
                yield "npz", file.getvalue()


def main(milane: str, cases: str) -> None:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for target, seed in [*webnn(milane, cases, Path(folder)), *onnx_nodes(), *arrays()]:
            path = Path(__file__).parent / "corpus" / target / hashlib.sha1(seed).hexdigest()
            if len(seed) <= MAX_BYTES and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(seed)
                counts[target] += 1
    print(dict(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
