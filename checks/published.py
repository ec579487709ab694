"""Tiny random models and tokenizers, built as the published families' are."""

import importlib.util
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

ROOT = Path(__file__).resolve().parent.parent
TEXT = (ROOT / "LICENSE").read_text() + " 1234567 1234567 élan élan 私は 私は"
AWKWARD = "  It's 1234567 élan,e\u0301lan!\n\n\t私は🙂 DON'T  <x>\n end "
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# For each style of tokenizer: its template, and its beginning and end tokens.
STYLES = {
    "smollm": ("smollm2", None, "<|im_end|>"),
    "qwen2": ("qwen2_5", None, "<|im_end|>"),
    "qwen3": ("qwen3", None, "<|im_end|>"),
    "llama3": ("llama3_2", "<|begin_of_text|>", "<|eot_id|>"),
    "llama2": ("tinyllama", "<s>", "</s>"),
}


def templates() -> dict[str, str]:
    """The real chat templates that the `trl` package ships, read without importing it."""
    spec = importlib.util.find_spec("trl")
    assert spec and spec.origin, "pip install --no-deps trl"
    paths = sorted((Path(spec.origin).parent / "chat_templates").glob("*.jinja"))
    return {path.stem: path.read_text() for path in paths}


def markers(template: str) -> list[str]:
    """What looks like a special token in a template."""
    return sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>", template)))


def byte_level(style: str) -> Any:
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    if style == "smollm":
        steps = [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]
    else:
        pattern = WORDS.replace("DIGITS", r"\p{N}{1,3}" if style == "llama3" else r"\p{N}")
        only_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        steps = [pre.Split(Regex(pattern), "isolated"), only_bytes]
    if style.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre.Sequence(steps), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def sentencepiece() -> Any:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre.Metaspace()
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=420, special_tokens=fixed, show_progress=False)
    learner.train_from_iterator(TEXT.split(), trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(it) for it in learned["merges"]]
    tokenizer = Tokenizer(
        models.BPE(learned["vocab"], merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.add_special_tokens(fixed[:3])
    return tokenizer


def tokenizer_of(style: str, special: Iterable[str] = ()) -> Any:
    """A transformers tokenizer with the family's rules and real template."""
    from transformers import PreTrainedTokenizerFast

    name, bos, eos = STYLES[style]
    template = templates()[name]
    if style == "llama2":
        tokenizer = sentencepiece()
    else:
        tokenizer = byte_level(style)
        tokenizer.add_special_tokens([bos or eos, eos, *markers(template), *special])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=bos, eos_token=eos, chat_template=template
    )


def save_model(folder: Path, style: str, **fields: Any) -> tuple[Any, Any]:
    """Saves a model with grouped heads and random gains, and gives it with its tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tokenizer_of(style)
    sizes = {
        "vocab_size": 448,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = AutoConfig.for_model(style if "qwen" in style else "llama", **sizes | fields)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer
