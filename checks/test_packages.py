"""What the simulators are given, judged by Apple's own op definitions in coremltools."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
from conftest import Milane, check_packages
from safetensors.numpy import load_file, save_file

# Its expected values come from an approximate erf, further from the exact one than it allows.
DOUBTFUL = "axis=0 + gelu"
SMALL = ("--steps", 1, "--batch", 2, "--seq", 32, "--eval-every", 1)


@pytest.fixture
def record(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    folder = tmp_path / "programs"
    monkeypatch.setenv("MILANE_SIM_RECORD", str(folder))
    monkeypatch.setenv("MILANE_CACHE", str(tmp_path / "cache"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def text(tmp_path_factory: pytest.TempPathFactory) -> Path:
    words = np.random.default_rng(0).integers(0, 500, 6000)
    path = tmp_path_factory.mktemp("data") / "words.txt"
    path.write_text(" ".join(f"w{word}" for word in words))
    return path


def check_engine_programs(folder: Path, chip: str) -> None:
    """Earlier chips drop small products, so only the M5 computes what NumPy does."""
    checked = check_packages(folder, *(["--recorded"] if chip == "m5" else []))
    texts = list(folder.glob("*/model.mil"))
    assert texts and all(text.parent.with_suffix(".mlpackage").is_dir() for text in texts)
    assert checked.with_values == (checked.passed if chip == "m5" else 0)


def test_conformance_packages(milane: Milane, shared: Path, record: Path) -> None:
    report = milane("conformance", shared / "wpt", "--device", "coreml-sim", "--skip", DOUBTFUL)
    required = report["required"]
    assert (report["failed"], report["skipped"]) == (0, 1)
    assert required["on_device"] >= 0.95 * (required["passed"] + required["skipped"])
    checked = check_packages("--recorded", record)
    print(f"{required['on_device']} required cases wholly on Core ML; {checked}")
    assert checked.with_values >= 0.9 * checked.passed > 1000


@pytest.mark.parametrize(
    ("chip", "plan"),
    [("m5", "fast"), ("m5", "safe"), pytest.param("m1", "fast", marks=pytest.mark.slow)],
)
def test_training_and_generation_programs(
    milane: Milane, text: Path, record: Path, tmp_path: Path, chip: str, plan: str
) -> None:
    device = ("--device", "ane-sim", "--chip", chip, "--plan", plan)
    milane("train", "--data", text, "--out", tmp_path / "run", *SMALL, *device)
    milane("generate", "--model", tmp_path / "run", "--prompt", "w1 w2", "--max-tokens", 2, *device)
    check_engine_programs(record, chip)


def test_lora_and_quantized_programs(
    milane: Milane, text: Path, record: Path, tmp_path: Path
) -> None:
    run, device = tmp_path / "run", ("--device", "ane-sim", "--chip", "m5")
    milane("train", "--data", text, "--out", run, *SMALL, "--device", "cpu")
    tuning = ("--model", run, "--lora", 4, "--out", tmp_path / "tuned")
    milane("train", "--data", text, *tuning, *SMALL, *device)
    prompt = ("--prompt", "w1 w2", "--max-tokens", 2)
    milane("generate", "--model", run, *prompt, "--quantize", "int8", *device)
    check_engine_programs(record, "m5")


def test_benchmark_programs(milane: Milane, record: Path) -> None:
    milane("bench", "--device", "ane-sim", "--chip", "m4")
    check_engine_programs(record, "m4")


def rename_input(package: Path) -> None:
    path = package / "Data/com.apple.CoreML/model.mlmodel"
    model = ct.proto.Model_pb2.Model.FromString(path.read_bytes())
    model.description.input[0].name = "stranger"
    path.write_bytes(model.SerializeToString())


def negate_values(package: Path) -> None:
    path = package.with_suffix(".safetensors")
    arrays = load_file(path)
    save_file(arrays | {"y": -arrays["y"]}, path, {"function": "main"})


def lose_weights(package: Path) -> None:
    (package / "Data/com.apple.CoreML/weights/weight.bin").write_bytes(bytes(64))


@pytest.mark.parametrize(
    ("damage", "message"),
    [(rename_input, "description lists"), (negate_values, "differs"), (lose_weights, "version")],
)
def test_the_checker_can_fail(
    milane: Milane, record: Path, tmp_path: Path, damage: Callable[[Path], None], message: str
) -> None:
    def tensor(value: float) -> dict[str, object]:
        return {"descriptor": {"dataType": "float32", "shape": [16]}, "data": value}

    case = {
        "tolerance": {"metric": "ULP", "value": 0},
        "inputs": {"a": tensor(1) | {"constant": False}, "b": tensor(2) | {"constant": True}},
        "operators": [{"name": "add", "arguments": [{"a": "a"}, {"b": "b"}], "outputs": "y"}],
        "expectedOutputs": {"y": tensor(3)},
    }
    (tmp_path / "add.json").write_text(json.dumps([case]))
    milane("conformance", tmp_path / "add.json", "--device", "coreml-sim")
    [package] = record.glob("*.mlpackage")
    damage(package)
    with pytest.raises(AssertionError, match=message):
        check_packages("--recorded", record)
