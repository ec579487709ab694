"""Exports, read by transformers, the gguf package and llama.cpp; configs, against transformers."""

import json
import subprocess
from itertools import cycle
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from published import AWKWARD, save_model
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

LLAMA = Path.home() / ".cache/milane/llama/bin"
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
MODELS = {
    "smollm": {"tie_word_embeddings": True},
    "llama2": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "llama3": {"rope_parameters": LLAMA3},
    "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
    "qwen3": {"head_dim": 32},
}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
PROMPT = (
    "Permission is hereby granted, free of charge, to any person, in 1234567 ways, to deal in it"
)
GREEDY = ["--raw", "--temperature", 0, "--precision", "f32"]


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def llama(program, *args):
    command = [str(it) for it in (LLAMA / program, *args)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def assert_llama_continues_alike(milane, model, path, prompt):
    """A session file begins with a count and the tokens, all but the last that was chosen."""
    ours = milane("generate", "--model", model, "--prompt", prompt, "--max-tokens", 24, *GREEDY)
    session = path.with_suffix(".session")
    flags = ["--temp", 0, "-no-cnv", "--no-warmup", "--prompt-cache", session, "--prompt-cache-all"]
    exact = ["-t", 1, "-c", 256, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama("llama-completion", "-m", path, "-p", prompt, "-n", len(ours["ids"]) + 1, *flags, *exact)
    words = np.fromfile(session, "<i4", count=256).tolist()
    assert len(ours["ids"]) >= 8
    assert words[3 : 3 + words[2]] == ours["prompt_ids"] + ours["ids"]


@pytest.mark.parametrize(("style", "dtype"), list(zip(MODELS, cycle(DTYPES))), ids=str)
def test_a_sharded_model_and_its_template_match_transformers(milane, tmp_path, style, dtype):
    model, tokenizer = save_model(tmp_path, style, **MODELS[style])
    (tmp_path / "model.safetensors").unlink()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.data = parameter.to(dtype)
        model.save_pretrained(tmp_path, max_shard_size="60KB")
    flags = ["--prompt", PROMPT, "--max-tokens", 1, "--logits", tmp_path / "logits"]
    ids = milane("generate", "--model", tmp_path, "--precision", "f32", *flags)["prompt_ids"]
    asked = [{"role": "user", "content": PROMPT}]
    assert ids == tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    ours = load_file(tmp_path / "logits")["logits"][0]
    assert distance(ours, logits_of(model.float(), ids)[-1]) < 1e-4


def test_a_merged_export_is_the_adapted_model_with_its_chat_options(milane, tmp_path):
    model, tokenizer = save_model(tmp_path / "base", "qwen3", **MODELS["qwen3"])
    config = LoraConfig(r=4, target_modules="all-linear", use_rslora=True, init_lora_weights=False)
    adapted = get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    system, out = 'Say "{{ é }}" \\ 🙂', tmp_path / "out"
    flags = ["--adapter", tmp_path / "adapter", "--system", system, "--think", "off"]
    milane("export", "--model", tmp_path / "base", "--format", "hf", "--out", out, *flags)

    asked = [{"role": "user", "content": "hi"}]
    ids = AutoTokenizer.from_pretrained(out).apply_chat_template(asked, add_generation_prompt=True)
    expected = tokenizer.apply_chat_template(
        [{"role": "system", "content": system}, *asked],
        add_generation_prompt=True,
        enable_thinking=False,
    )["input_ids"]
    assert ids["input_ids"] == expected
    merged = AutoModelForCausalLM.from_pretrained(out)
    assert distance(logits_of(merged, expected), logits_of(adapted, expected)) < 1e-5


@pytest.mark.parametrize(("bits", "kind"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_quantized_blocks_are_the_gguf_packages(milane, tmp_path, bits, kind):
    model, _ = save_model(tmp_path, "qwen2")
    out = tmp_path / "a.gguf"
    milane("export", "--model", tmp_path, "--format", "gguf", "--quantize", bits, "--out", out)
    tensors = {it.name: it for it in gguf.GGUFReader(out).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    for name, weight in model.state_dict().items():
        tensor = tensors.pop(names.get_name(name, try_suffixes=[".weight", ".bias"]))
        assert "proj.weight" not in name or tensor.tensor_type.name == kind
        assert tensor.data.tobytes() == gguf.quantize(weight.numpy(), tensor.tensor_type).tobytes()
    assert not tensors


@pytest.mark.slow
@pytest.mark.parametrize("style", MODELS)
def test_llama_cpp_gives_the_same_tokens_and_continuation(milane, tmp_path, style):
    _, tokenizer = save_model(tmp_path, style, **MODELS[style])
    out, text = tmp_path / "a.gguf", PROMPT + AWKWARD.replace("e\u0301", "")
    milane("export", "--model", tmp_path, "--format", "gguf", "--out", out)
    assert json.loads(llama("llama-tokenize", "-m", out, "-p", text, "--ids")) == tokenizer.encode(
        text
    )
    assert_llama_continues_alike(milane, tmp_path, out, PROMPT)


@pytest.mark.slow
def test_llama_cpp_continues_a_fine_tuned_smollm2_as_we_do(milane, shared, tmp_path):
    run, out, prompt = tmp_path / "run", tmp_path / "a.gguf", "The three primary colours are"
    flags = ["--lora", 8, "--steps", 2, "--batch", 1, "--eval-every", 0, "--sample-tokens", 0]
    base, data = "HuggingFaceTB/SmolLM2-135M-Instruct", shared / "data/wikisql"
    milane("train", "--model", base, "--data", data, "--out", run, "--lr", 1e-3, *flags)
    milane("export", "--model", run, "--format", "gguf", "--out", out)
    assert_llama_continues_alike(milane, run, out, prompt)
