"""Checkpoints of llama2.c and maderix/ANE, against their own forward passes spelled in NumPy."""

import json
import struct
from dataclasses import dataclass

import numpy as np
import pytest
from published import TEXT, sentencepiece
from safetensors.numpy import load_file

WIDTH, HIDDEN, LAYERS, HEADS, VOCAB, SEQ = 32, 48, 2, 4, 420, 64
PROMPT = "Permission is hereby granted, free of charge, é🙂"
PER_LAYER = ["q", "k", "v", "o", "gate", "down", "up", "norm1", "norm2"]


@dataclass
class Model:
    kv_heads: int = HEADS
    head_dim: int = WIDTH // HEADS
    rope: bool = True
    # maderix/ANE's dynamic trainer scales its branches, and repeats its key/value heads in turn.
    dynamic: bool = False
    tied: bool = True

    def random(self, seed, mean=0.0):
        rng = np.random.default_rng(seed)
        q, kv = HEADS * self.head_dim, self.kv_heads * self.head_dim
        shapes = [(q, WIDTH), (kv, WIDTH), (kv, WIDTH), (WIDTH, q), (HIDDEN, WIDTH)]
        shapes += [(WIDTH, HIDDEN), (HIDDEN, WIDTH), (WIDTH,), (WIDTH,)]
        named = {name: (LAYERS, *shape) for name, shape in zip(PER_LAYER, shapes, strict=True)}
        named |= {"norm": (WIDTH,), "embedding": (VOCAB, WIDTH), "classifier": (VOCAB, WIDTH)}
        return {
            name: rng.normal(mean + ("norm" in name), 0.3, shape).astype("<f4")
            for name, shape in named.items()
        }

    def logits(self, w, ids):
        def norm(x, gain):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain

        def heads(x, rotate):
            x = x.reshape(len(ids), -1, self.head_dim).transpose(1, 0, 2)
            if rotate:
                rates = 1e4 ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
                turns = np.exp(1j * np.outer(np.arange(len(ids)), rates))
                x = np.ascontiguousarray((x[..., 0::2] + 1j * x[..., 1::2]) * turns).view(float)
            group = HEADS // len(x)
            return np.tile(x, (group, 1, 1)) if self.dynamic else np.repeat(x, group, 0)

        alpha = (2 * LAYERS) ** -0.5 if self.dynamic else 1
        x = w["embedding"][ids].astype(float)
        for at in range(LAYERS):
            h = norm(x, w["norm1"][at])
            q, k, v = (heads(h @ w[it][at].T, self.rope and it != "v") for it in "qkv")
            scores = np.tril(np.exp(q @ k.transpose(0, 2, 1) / self.head_dim**0.5))
            mixed = (scores / scores.sum(-1, keepdims=True)) @ v
            x = x + alpha * np.hstack(list(mixed)) @ w["o"][at].T
            h = norm(x, w["norm2"][at])
            gate = h @ w["gate"][at].T
            x = x + alpha * (gate / (1 + np.exp(-gate)) * (h @ w["up"][at].T)) @ w["down"][at].T
        return norm(x, w["norm"]) @ w["embedding" if self.tied else "classifier"].T


def llama2c_file(model, w, version):
    vocab = VOCAB if model.tied or version else -VOCAB
    header = struct.pack("<7i", WIDTH, HIDDEN, LAYERS, HEADS, model.kv_heads, vocab, SEQ)
    if version:
        header = (struct.pack("<2i", 0x616B3432, 1) + header + bytes([model.tied])).ljust(
            256, b"\0"
        )
        order = "norm1 norm2 norm embedding q k v o gate down up"
    else:
        order = "embedding norm1 q k v o norm2 gate down up norm tables"
    angles = np.outer(np.arange(SEQ), 1e4 ** (-np.arange(0, model.head_dim, 2) / model.head_dim))
    w = w | {"tables": np.stack([np.cos(angles), np.sin(angles)]).astype("<f4")}
    names = order.split() + ([] if model.tied else ["classifier"])
    return header + b"".join(w[it].tobytes() for it in names)


def maderix_file(model, w, m, v, updates):
    version, q_dim = (4 if model.dynamic else 2), HEADS * model.head_dim
    sizes = [model.kv_heads, model.head_dim, q_dim] if model.dynamic else [0, 0, 0]
    shape = [LAYERS, VOCAB, WIDTH, HIDDEN, HEADS, SEQ]
    fields = [0x424C5A54, version, 10 * updates, 9999, *shape, 3e-4, 5.0, 0, 0, 0, 0, 0]
    parts = []
    for at in range(LAYERS):
        parts += [w[name][at] for name in PER_LAYER]
        parts += [it[name][at] for name in PER_LAYER for it in (m, v)]
    parts += [it[name] for name in ["norm", "embedding"] for it in (w, m, v)]
    header = struct.pack("<10i2f3d6i", *fields, updates, *sizes)
    return header + b"".join(it.tobytes() for it in parts)


@pytest.fixture
def folder(tmp_path):
    """A folder with llama2.c's `tokenizer.bin`."""
    vocab = sentencepiece().get_vocab()
    pieces = [it.replace("▁", " ").encode() for it in sorted(vocab, key=vocab.get)]
    records = [struct.pack("<fi", -at, len(it)) + it for at, it in enumerate(pieces)]
    (tmp_path / "tokenizer.bin").write_bytes(struct.pack("<i", 16) + b"".join(records))
    return tmp_path


def assert_same_logits(milane, path, model, w):
    out = path.parent / "logits"
    flags = ["--max-tokens", 8, "--ignore-eos", "--precision", "f32", "--logits", out]
    done = milane("generate", "--model", path, "--prompt", PROMPT, *flags)
    assert done["prompt_ids"] == [1, *sentencepiece().encode(PROMPT).ids]
    expected = model.logits(w, done["prompt_ids"] + done["ids"][:-1])[-8:]
    assert np.linalg.norm(load_file(out)["logits"] - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("model", [Model(), Model(kv_heads=2, tied=False)], ids=["tied", "grouped"])
def test_llama2c_checkpoints_come_in_and_go_out(milane, folder, model, version):
    w, path, out = model.random(0), folder / "model.bin", folder / "out.bin"
    path.write_bytes(llama2c_file(model, w, version))
    assert_same_logits(milane, path, model, w)
    milane("export", "--model", path, "--format", "llama2c", "--out", out)
    expected = llama2c_file(model, w, 0)
    assert out.read_bytes()[:28] == expected[:28]
    values = np.frombuffer(expected, "<f4", offset=28)
    np.testing.assert_allclose(np.fromfile(out, "<f4", offset=28), values, rtol=0, atol=1e-5)
    assert_same_logits(milane, out, model, w)


MADERIX = {"static": Model(rope=False), "dynamic": Model(kv_heads=2, head_dim=16, dynamic=True)}


@pytest.mark.parametrize("model", MADERIX.values(), ids=MADERIX)
def test_maderix_checkpoints_compute_the_same_also_once_exported(milane, folder, model):
    w, path = model.random(0), folder / "checkpoint.bin"
    path.write_bytes(maderix_file(model, w, w, w, 7))
    assert_same_logits(milane, path, model, w)
    milane("export", "--model", path, "--format", "hf", "--out", folder / "hf")
    assert_same_logits(milane, folder / "hf", model, w)
    path.write_bytes(path.read_bytes()[:-4])
    assert "checkpoint.bin: is cut off" in milane.error("generate", "--model", path)


def test_training_goes_on_with_a_maderix_checkpoints_moments_and_step(milane, folder):
    """Moments that dwarf the gradient decide the next update alone."""
    model, updates, path = MADERIX["dynamic"], 7, folder / "checkpoint.bin"
    w, m = model.random(0), model.random(1)
    v = {name: it * it for name, it in model.random(2, mean=3.0).items()}
    path.write_bytes(maderix_file(model, w, m, v, updates))
    (folder / "a.txt").write_text(TEXT)
    flags = ["--seq", 16, "--batch", 1, "--weight-decay", 0, "--clip", 1e-9, "--lr", 1]
    run = ["--data", folder / "a.txt", "--out", folder / "run", "--steps", updates + 1]
    assert milane("train", "--model", path, *run, *flags)["step"] == updates + 1

    events = (folder / "run/metrics.jsonl").read_text().splitlines()
    [rate] = [it["lr"] for it in map(json.loads, events) if it["event"] == "step"]
    for name in w:
        mean = 0.9 * m[name] / (1 - 0.9 ** (updates + 1))
        square = 0.95 * v[name] / (1 - 0.95 ** (updates + 1))
        # We step the matrices that hold the branches' scale, and not what they were before.
        unfolded = (2 * LAYERS) ** 0.5 if name in ["o", "down"] else 1
        w[name] = w[name] - unfolded * rate * mean / np.sqrt(square)
    assert_same_logits(milane, folder / "run", model, w)
