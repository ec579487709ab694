"""Token ids, rendered chats and loss masks, against transformers."""

import json
from datetime import datetime

import pytest
from jinja2 import TemplateError
from published import AWKWARD, STYLES, TEXT, markers, templates, tokenizer_of
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Météo <now>",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where"}},
            "required": ["city"],
        },
    },
}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


PLAIN = [
    turn("user", "Question one?"),
    turn("assistant", "Answer one, é."),
    turn("user", "Question two?"),
    turn("assistant", "Answer two."),
]
CHATS = [
    {"messages": PLAIN},
    {"messages": [turn("system", "Instructions."), *PLAIN]},
    {"messages": [PLAIN[0], {**PLAIN[1], "reasoning_content": "Hm."}, *PLAIN[2:]]},
    {
        "messages": [
            PLAIN[0],
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "Result."),
            PLAIN[3],
        ],
        "tools": [TOOL],
    },
]
# Those of models that have the Llama or Qwen architectures.
FAMILIES = (
    "llama",
    "qwen2",
    "qwen3",
    "smollm",
    "tinyllama",
    "deepseek_r1",
    "mistral",
    "phi",
    "olmo",
)
TEMPLATES = templates()
NAMES = [it for it in TEMPLATES if it.startswith(FAMILIES) and not it.endswith("_training")]
NAMES += ["qwen3_training", "llama3_training"]


class TrainingDay(datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2024, 7, 26)


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", TrainingDay)


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def rows_of(milane, tokenizer, data, *flags):
    return milane("data", "--data", data, "--tokenizer", tokenizer, "--rows", 10**9, *flags)["rows"]


def ids_of(row):
    return [it for passage in row for it in passage["ids"]]


def text_ids(milane, tokenizer, path):
    """The ids of the part of a text that is trained on. Its windows overlap by one."""
    rows = [ids_of(it) for it in rows_of(milane, tokenizer, path, "--seq", 4096)]
    return rows[0][:1] + [it for row in rows for it in row[1:]]


def assert_begins(expected, ids):
    assert len(ids) >= 0.95 * len(expected)
    assert ids == expected[: len(ids)]


@pytest.mark.parametrize("style", STYLES)
def test_a_long_text_has_the_same_ids(milane, tmp_path, style):
    tokenizer = tokenizer_of(style)
    tokenizer.save_pretrained(tmp_path)
    text = (AWKWARD + TEXT + tokenizer.eos_token) * 250
    (tmp_path / "a.txt").write_text(text)
    assert_begins(tokenizer.encode(text), text_ids(milane, tmp_path, tmp_path / "a.txt"))


def test_transformers_reads_the_tokenizer_that_we_learn(milane, tmp_path):
    data, run = tmp_path / "a.txt", tmp_path / "run"
    data.write_text((TEXT + AWKWARD) * 20)
    milane("train", "--data", data, "--out", run, "--steps", 1, "--batch", 1, "--seq", 8)
    tokenizer = AutoTokenizer.from_pretrained(run)
    ids = tokenizer.encode(data.read_text())
    assert_begins(ids, text_ids(milane, run, data))
    assert tokenizer.decode(ids) == data.read_text()


@pytest.fixture(scope="module")
def any_marker(tmp_path_factory):
    """A tokenizer that knows every template's special tokens, and its folder."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = tokenizer_of("llama3", markers("".join(TEMPLATES.values())))
    tokenizer.save_pretrained(folder)
    return tokenizer, folder


def render(tokenizer, template, chat, **more):
    options = {"chat_template": template, "tools": chat.get("tools"), "tokenize": False}
    return tokenizer.apply_chat_template(chat["messages"], **options | more)


@pytest.mark.parametrize("name", NAMES)
def test_a_real_template_gives_the_same_text_and_trains_on_answers(milane, any_marker, name):
    tokenizer, folder = any_marker
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    cases = []
    for chat in CHATS:
        try:
            text = render(tokenizer, TEMPLATES[name], chat)
        except (TemplateError, TypeError):
            continue
        if "Answer two." in text and ("tools" not in chat or "Zürich" in text):
            cases.append((chat, text))
    data = write_lines(folder / "a.jsonl", [chat for chat, _ in cases])
    for row, (chat, expected) in zip(
        rows_of(milane, folder, data, "--seq", 9999), cases, strict=True
    ):
        text = "".join(it["text"] for it in row)
        # A row stops at the last answer's end token.
        assert expected.startswith(text) or text == expected.rstrip() + tokenizer.eos_token
        assert ids_of(row) == tokenizer.encode(text, add_special_tokens=False)
        first, second = (it["text"] for it in row if it["trained"])
        assert ("Zürich" if "tools" in chat else "Answer one, é.") in first
        assert "Answer two." in second and not second.endswith("Answer two.")
        for prompt in ["Question", "Instructions", "Result", "assistant"]:
            assert prompt not in first + second


@pytest.mark.parametrize(
    ("style", "flags", "last"),
    [
        ("qwen2", [], "Answer two.<|im_end|>"),
        ("qwen3", [], "<think>\n\n</think>\n\nAnswer two.<|im_end|>"),
        ("qwen3", ["--think", "off"], "Answer two.<|im_end|>"),
        ("smollm", ["--system", "Be brief."], "Answer two.<|im_end|>"),
        ("llama3", [], "Answer two.<|eot_id|>"),
        ("llama2", [], "Answer two.</s>"),
    ],
)
def test_the_loss_is_on_exactly_the_answers_and_their_ends(milane, tmp_path, style, flags, last):
    tokenizer = tokenizer_of(style)
    tokenizer.save_pretrained(tmp_path)
    [row] = rows_of(milane, tmp_path, write_lines(tmp_path / "a.jsonl", CHATS[:1]), *flags)
    trained = [it["text"] for it in row if it["trained"]]
    assert trained == ["Answer one, é." + tokenizer.eos_token, last]
    messages = [turn("system", flags[1]), *PLAIN] if "--system" in flags else PLAIN
    more = {"enable_thinking": False} if "--think" in flags else {}
    assert_begins(tokenizer.apply_chat_template(messages, **more)["input_ids"], ids_of(row))


@pytest.mark.slow
def test_smollm2_has_the_same_ids_on_real_text_and_chats(milane, shared, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plays = (shared / "data/tinyshakespeare/input.txt").read_text()
    text = AWKWARD + "".join(map(chr, range(14, 1000))) + plays
    (tmp_path / "a.txt").write_text(text)
    ids = text_ids(milane, name, tmp_path / "a.txt")
    # `AutoTokenizer` picks a class that leaves out the rule for digits in `tokenizer.json`.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    assert_begins(tokenizer.encode(text), ids)

    lines = (shared / "data/self-instruct/chat.jsonl").read_text().splitlines()
    chats = [json.loads(it) for it in lines]
    write_lines(tmp_path / "valid.jsonl", chats[:1])
    write_lines(tmp_path / "train.jsonl", chats)
    for row, chat in zip(rows_of(milane, name, tmp_path), chats, strict=True):
        messages = chat["messages"]
        assert ids_of(row) == tokenizer.apply_chat_template(messages)["input_ids"][:-1]
        assert row[1]["text"].strip() == (messages[1]["content"] + "<|im_end|>").strip()
