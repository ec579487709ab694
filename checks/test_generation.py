"""Generation against transformers."""

import json

import pytest
import small_models as small
import torch
import transformers
from safetensors.torch import load_file

F32 = ["--device", "cpu", "--precision", "f32"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France, and what is it known for?",
    "Write a Python function that reverses a string.",
    "Explain gravity to a child.",
    "Translate 'good morning' into Spanish, German and Japanese.",
    "List five uses of a paper clip.",
    "Write a short poem about the sea.",
    "What is 17 × 23? Show your work.",
    "Summarize the plot of Hamlet.",
    "How do I boil an egg? 🥚",
    "Tell me a story about a robot who learns to paint.",
]


def assert_same_logits(milane, tmp_path, model, prompt, count, *flags):
    """Ours come a token at a time through the cache, and theirs from one pass."""
    path = tmp_path / "logits.safetensors"
    flags = [*flags, "--prompt", prompt, "--max-tokens", count, "--ignore-eos", "--logits", path]
    done = milane("generate", *flags, *F32)
    ids = done["prompt_ids"] + done["ids"]
    with torch.no_grad():
        expected = model(torch.tensor([ids[:-1]])).logits[0, -count:]
    for ours, theirs in zip(load_file(path)["logits"], expected, strict=True):
        assert small.distance(ours, theirs) < small.TOLERANCE


@pytest.mark.parametrize("family", small.FAMILIES)
def test_logits(milane, tmp_path, family):
    model = small.save_model(tmp_path, family)
    assert_same_logits(milane, tmp_path, model, PROMPTS[0], 8, "--model", tmp_path)


def test_logits_after_chunks_and_a_growing_cache(milane, tmp_path):
    model = small.save_model(tmp_path, "qwen3")
    prompt = (" ".join(PROMPTS[:6]) * 3)[:500]
    assert_same_logits(milane, tmp_path, model, prompt, 30, "--model", tmp_path, "--raw")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_logits_of_narrow_shards(milane, tmp_path, dtype):
    folder = tmp_path / "narrow"
    small.save_model(tmp_path, "llama").to(dtype).save_pretrained(folder, max_shard_size="20KB")
    flags = ["--model", folder, "--tokenizer", tmp_path]
    assert_same_logits(milane, tmp_path, small.load_model(folder), PROMPTS[1], 4, *flags)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000}},
        {"rope_theta": 500000, "rope_scaling": None},
        {"rope_theta": 500000, "rope_scaling": small.LLAMA3_ROPE},
        {"rope_theta": 500000, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ],
)
def test_each_spelling_of_rope(milane, tmp_path, rope):
    small.save_model(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | rope))
    model = small.load_model(tmp_path)
    assert_same_logits(milane, tmp_path, model, PROMPTS[3], 4, "--model", tmp_path)


@pytest.mark.slow
def test_smollm_logits(milane, tmp_path):
    assert_same_logits(milane, tmp_path, small.load_model(SMOLLM), PROMPTS[0], 8, "--model", SMOLLM)


@pytest.mark.slow
def test_smollm_greedy_text(milane):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    chats = [[{"role": "user", "content": it}] for it in PROMPTS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    outputs = small.load_model(SMOLLM).generate(**inputs, max_new_tokens=64, do_sample=False)
    length = inputs["input_ids"].shape[1]
    for prompt, mask, ids in zip(PROMPTS, inputs["attention_mask"], outputs.tolist(), strict=True):
        flags = ["--prompt", prompt, "--max-tokens", 64, "--temperature", 0]
        done = milane("generate", "--model", SMOLLM, *flags, *F32)
        answer = [*ids[length:], tokenizer.eos_token_id]
        assert done["prompt_ids"] == ids[length - int(mask.sum()) : length]
        assert done["ids"] == answer[: answer.index(tokenizer.eos_token_id)]
        assert done["text"] == tokenizer.decode(done["ids"])
