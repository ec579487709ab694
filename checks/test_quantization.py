"""What `--quantize` costs a real model, beside what llama.cpp's Q4_0 costs it."""

import math

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOWS, SEQ = 32, 256


def perplexity(model, ids):
    """Over the windows that `milane eval` cuts, in which every token but the first is a target."""
    windows = torch.tensor(ids).unfold(0, SEQ + 1, SEQ)
    cross_entropy = torch.nn.functional.cross_entropy
    losses = [cross_entropy(model(it[None, :-1]).logits[0], it[1:]).item() for it in windows]
    return math.exp(np.mean(losses))


@pytest.mark.slow
@torch.no_grad()
def test_int8_costs_under_one_percent_and_int4_less_than_q4_0(milane, shared, tmp_path):
    text = (shared / "data/tinyshakespeare/input.txt").read_text()
    ids = AutoTokenizer.from_pretrained(MODEL)(text[:50_000]).input_ids[: WINDOWS * SEQ + 1]
    data = tmp_path / "tokens.bin"
    np.array(ids, dtype="<u2").tofile(data)

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    exact = perplexity(model, ids)
    for weight in (it for it in model.parameters() if it.ndim == 2):
        blocks = quants.quantize(weight.numpy(), GGMLQuantizationType.Q4_0)
        weight.copy_(torch.from_numpy(quants.dequantize(blocks, GGMLQuantizationType.Q4_0)))

    def ours(*flags):
        return milane("eval", "--model", MODEL, "--data", data, "--seq", SEQ, *flags)["perplexity"]

    assert ours() == pytest.approx(exact, rel=0.005)
    assert ours("--quantize", "int8") <= 1.01 * exact
    assert ours("--quantize", "int4") <= perplexity(model, ids)
