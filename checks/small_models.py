"""Small random models in transformers, and what PyTorch makes of them."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TOLERANCE = 1e-4
IGNORED = -100
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": {"model_type": "llama", "rope_parameters": LLAMA3_ROPE},
    "biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
}

# A row's tokens, and its labels: the same, or IGNORED where no loss falls.
Row = tuple[list[int], list[int]]


def byte_tokenizer() -> Any:
    """One token a byte, and ChatML."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def save_model(folder: Path, family: str, **changes: Any) -> Any:
    """Grouped heads, awkward sizes, and no gain or bias at its neutral value."""
    shape = {
        "vocab_size": 263,
        "hidden_size": 32,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": 257,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**(shape | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def load_model(folder: Path | str, dtype: Any = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def save_tokens(path: Path, count: int) -> list[int]:
    ids = torch.randint(256, [count], generator=torch.Generator().manual_seed(1))
    ids.numpy().astype("<u2").tofile(path)
    return list(ids.tolist())


def save_chats(path: Path, chats: Sequence[Sequence[str]], tokenizer: Any) -> list[Row]:
    """Turns alternate from the user. In ChatML the loss falls on each answer and its end."""
    lines, rows = [], []
    for chat in chats:
        roles = ["user", "assistant"]
        turns = [{"role": roles[at % 2], "content": text} for at, text in enumerate(chat)]
        lines.append(json.dumps({"messages": turns}) + "\n")

        def encode(turns: list[dict[str, str]], opens_answer: bool = False) -> list[int]:
            options = {"add_generation_prompt": opens_answer, "return_dict": False}
            return list(tokenizer.apply_chat_template(turns, **options))

        ids = encode(turns)
        labels = [IGNORED] * len(ids)
        for at in range(1, len(turns), 2):
            start, end = len(encode(turns[:at], True)), len(encode(turns[: at + 1])) - 1
            labels[start:end] = ids[start:end]
        rows.append((ids, labels))
    path.write_text("".join(lines))
    return rows


def mean_loss(model: Any, rows: Sequence[Row]) -> Any:
    """Each row has a line to itself, padded at its end, so none can see another."""

    def padded(lines: list[list[int]], filler: int) -> Any:
        tensors = [torch.tensor(it) for it in lines]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

    total, count = torch.zeros(()), 0
    for batch in (rows[at : at + 8] for at in range(0, len(rows), 8)):
        # PyTorch's float32 sum over a real vocabulary moves some gradients by more than TOLERANCE.
        logits = model(padded([ids[:-1] for ids, _ in batch], 0)).logits.flatten(0, 1).double()
        targets = padded([labels[1:] for _, labels in batch], IGNORED).flatten()
        total = total + torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        count += int((targets != IGNORED).sum())
    return total / count


def gradients(model: Any, rows: Sequence[Row]) -> dict[str, Any]:
    """Under the names that transformers and PEFT save."""
    model.zero_grad()
    mean_loss(model, rows).backward()
    trained = [(name, it) for name, it in model.named_parameters() if it.requires_grad]
    return {name.replace(".default.", "."): it.grad.clone() for name, it in trained}


def train(
    model: Any, steps: Sequence[Sequence[Row]], lr: float, warmup: int, decay: float
) -> list[dict[str, float]]:
    """AdamW with clipping, and a warm-up and then a cosine to a tenth."""
    trained = [it for it in model.parameters() if it.requires_grad]
    groups = [
        {"params": [it for it in trained if it.ndim == 2], "weight_decay": decay},
        {"params": [it for it in trained if it.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, events = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step, rows in enumerate(steps, 1):
        fall = 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (len(steps) - warmup))
        rate = lr * (step / warmup if step <= warmup else fall)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        loss = mean_loss(model, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        events.append({"loss": loss.item(), "lr": rate, "grad_norm": norm.item()})
    return events


def events(run: Path, kind: str) -> list[dict[str, Any]]:
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def distance(ours: Any, theirs: Any) -> float:
    return float((ours - theirs).norm() / theirs.norm())


def assert_all_close(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    assert ours.keys() == theirs.keys()
    distances = {name: distance(ours[name], theirs[name]) for name in theirs}
    far = {name: it for name, it in distances.items() if not it < TOLERANCE}
    assert not far, far
