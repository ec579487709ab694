"""Whole ONNX models, against ONNX Runtime and OpenVINO."""

import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from harness import ROOT, Bench, Table
from runtimes import Contest

sys.path.append(str(ROOT / "checks"))
from onnx_models import FOLDER, MODELS, Inputs, export, image, normal, prepare, speech, tokens  # noqa: E402

RESNET_18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
# Image classifiers that get random weights: their kind in transformers, and their settings.
UNTRAINED: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet18": ("resnet", RESNET_18),
    "resnet18-odd": ("resnet", RESNET_18),
    "mobilenet": ("mobilenet_v2", {}),
    "convnext": ("convnext", {"layer_scale_init_value": 0.1}),
}


def export_untrained(name: str, inputs: Inputs, target: Path) -> None:
    import torch
    import transformers

    kind, settings = UNTRAINED[name]
    config = transformers.AutoConfig.for_model(kind, num_labels=1000, **settings)
    model = transformers.AutoModelForImageClassification.from_config(config)
    pixels = torch.from_numpy(inputs["pixel_values"])
    # One pass in training mode gives batch norm statistics that keep activations from vanishing.
    with torch.no_grad():
        model.train()(pixels)
    torch.onnx.export(model.eval(), (pixels,), target, input_names=list(inputs), verbose=False)


def text(batch: int, length: int, with_types: bool = True) -> Inputs:
    """Rows with no padding."""
    ids = tokens(batch, length)["input_ids"]
    types = {"token_type_ids": ids * 0} if with_types else {}
    return {"input_ids": ids, "attention_mask": ids * 0 + 1} | types


@dataclass(frozen=True)
class Work:
    model: str
    inputs: Callable[[], Inputs]
    threads: int = 0

    def file(self) -> Path:
        if self.model in MODELS:
            return prepare(self.model)[0]
        path = FOLDER / f"{self.model}.onnx"
        FOLDER.mkdir(parents=True, exist_ok=True)
        if not path.exists() and self.model in UNTRAINED:
            export_untrained(self.model, self.inputs(), path)
        elif not path.exists():
            export(f"facebook/{self.model}", "AutoModel", self.inputs(), path)
        return path

    def measure(self, bench: Bench) -> list[str]:
        contest = Contest(bench, self.file(), self.inputs(), threads=self.threads)
        samples = bench.alternate(
            {
                "ONNX Runtime": contest.onnx_runtime,
                "OpenVINO f32": partial(contest.openvino, "f32"),
                "milane f32": partial(contest.milane, "f32"),
                "OpenVINO bf16": partial(contest.openvino, "bf16"),
                "milane bf16": partial(contest.milane, "bf16"),
            }
        )
        ort, peer_f32, f32, peer_bf16, bf16 = (sample.median for sample in samples.values())
        loads = {name: statistics.median(times) for name, times in contest.load_ms.items()}
        load, peer_load = loads["milane f32"], min(loads["ONNX Runtime"], loads["OpenVINO f32"])
        return [
            *(f"{ms:#.3g}".rstrip(".") if ms < 999 else f"{ms:,.0f}" for ms in (f32, bf16)),
            *(f"{it:.2f}x" for it in (ort / f32, ort / bf16, peer_f32 / f32, peer_bf16 / bf16)),
            f"{contest.limit_ms('f32') / f32:.0%}, {contest.limit_ms('bf16') / bf16:.0%}",
            f"{load:.0f}",
            f"{peer_load / load:.1f}x",
        ]

    def measure_avx2(self, bench: Bench) -> list[str]:
        """OpenVINO reads its limit when it starts, so it gets a process of its own."""
        contest = Contest(bench, self.file(), self.inputs(), isa="avx2")
        contest.onnx_runtime()
        limit = ("ONEDNN_MAX_CPU_ISA", "AVX2")
        with ProcessPoolExecutor(1, get_context("spawn"), os.putenv, limit) as child:
            turns = {
                "OpenVINO": lambda: child.submit(contest.openvino, "f32").result(),
                "milane": lambda: contest.milane("f32"),
            }
            peer, ours = (sample.median for sample in bench.alternate(turns).values())
        share = contest.limit_ms("f32") / ours
        return [f"{ours:.2f}", f"{peer:.2f}", f"{peer / ours:.2f}x", f"{share:.0%}"]


HEADER = [
    "Model",
    "f32, ms",
    "bf16, ms",
    "f32 over ONNX Runtime",
    "bf16 over ONNX Runtime's f32",
    "f32 over OpenVINO",
    "bf16 over OpenVINO",
    "Limit reached",
    "Load, ms",
    "Load over the faster peer",
]
MAIN = {
    "MiniLM, 1 × 16": Work("minilm", partial(text, 1, 16)),
    "MiniLM, 1 × 128": Work("minilm", partial(text, 1, 128)),
    "MiniLM, 16 × 128": Work("minilm", partial(text, 16, 128)),
    "ResNet-50": Work("resnet50", image),
    "ViT-B/16": Work("vit", image),
}
WIDE = {
    "GPT-2, 1 × 128": Work("gpt2", partial(text, 1, 128, with_types=False)),
    "BERT, 1 × 128": Work("bert", partial(text, 1, 128)),
    "DINOv2-S": Work("dinov2-small", image),
    "Whisper-tiny, 30 s and 5 tokens": Work("whisper", speech),
    "ResNet-18": Work("resnet18", image),
    "MobileNetV2": Work("mobilenet", image),
    "ConvNeXt-T": Work("convnext", image),
    "MiniLM, 3 × 37": Work("minilm", partial(text, 3, 37)),
    "MiniLM, 64 × 32": Work("minilm", partial(text, 64, 32)),
    "MiniLM, 1 × 512": Work("minilm", partial(text, 1, 512)),
    "ResNet-18, 3 images of 161 × 203": Work(
        "resnet18-odd", lambda: {"pixel_values": normal(3, 3, 161, 203)}
    ),
    "MiniLM, 1 × 128, one thread": Work("minilm", partial(text, 1, 128), threads=1),
    "ResNet-50, one thread": Work("resnet50", image, threads=1),
}
TABLES = [
    Table(name, HEADER, {row: work.measure for row, work in rows.items()})
    for name, rows in (("graphs", MAIN), ("more-graphs", WIDE))
]
TABLES.append(
    Table(
        "avx2-graphs",
        ["Model, in f32 with AVX2", "milane, ms", "OpenVINO, ms", "Speed-up", "Limit reached"],
        {
            row: (MAIN | WIDE)[row].measure_avx2
            for row in ("MiniLM, 1 × 128", "ResNet-50", "ViT-B/16", "MobileNetV2")
        },
    )
)
