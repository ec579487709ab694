"""Real models as PyTorch exports them, with inputs. Each is made once and kept in a cache."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(os.environ.get("MILANE_ONNX_MODELS", Path.home() / ".cache/milane/onnx"))
Inputs = dict[str, np.ndarray]


def tokens(batch: int, length: int) -> Inputs:
    """Random ids; every second row ends in padding."""
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.ones_like(ids)
    mask[1::2, length * 2 // 3 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def pair_tokens(batch: int, length: int) -> Inputs:
    return tokens(batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def image() -> Inputs:
    return {"pixel_values": normal(1, 3, 224, 224)}


def speech() -> Inputs:
    prompt = np.array([[50258, 50259, 50359, 50363, 440]])
    return {"input_features": normal(1, 80, 3000), "decoder_input_ids": prompt}


# The Hub id, the transformers class, and inputs.
MODELS: dict[str, tuple[str, str, Callable[[], Inputs]]] = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "", lambda: pair_tokens(2, 24)),
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification", image),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", image),
    "bert": ("google-bert/bert-base-uncased", "AutoModel", lambda: pair_tokens(2, 24)),
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM", lambda: tokens(2, 24)),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", speech),
}


def export(hub_id: str, class_name: str, inputs: Inputs, target: Path) -> None:
    import torch
    import transformers

    model: Any = getattr(transformers, class_name).from_pretrained(hub_id).eval()
    model.config.use_cache = False
    text = "input_ids" in inputs
    named = {name: {0: "batch", 1: "length"} for name in inputs} if text else None
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    torch.onnx.export(model, (), target, kwargs=tensors, dynamic_shapes=named, verbose=False)


def prepare(name: str) -> tuple[Path, Path]:
    """The model's file and an .npz of inputs."""
    hub_id, class_name, make_inputs = MODELS[name]
    model, inputs = FOLDER / f"{name}.onnx", FOLDER / f"{name}.npz"
    if not inputs.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        arrays: dict[str, Any] = make_inputs()
        if class_name:
            export(hub_id, class_name, arrays, model)
        else:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(hub_id, "onnx/model.onnx"), model)
        np.savez(inputs, **arrays)
    return model, inputs


if __name__ == "__main__":
    for wanted in sys.argv[1:] or MODELS:
        print(*prepare(wanted))
