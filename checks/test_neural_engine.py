"""Training and generation on the simulated Neural Engine, against the CPU in f32."""

import json

import peft
import pytest
import small_models as small
import torch
from onnx_models import prepare
from safetensors.torch import load_file

CPU = ["--device", "cpu", "--precision", "f32"]
QUIET = ["--sample-tokens", 0]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLANS = [(chip, plan) for chip in ["m1", "m2", "m3", "m4", "m5"] for plan in ["safe", "fast"]]


def engine(chip, plan="fast"):
    return ["--device", "ane-sim", "--chip", chip, "--plan", plan]


def cleanly(milane, *args):
    """Runs a command that must need no fallback."""
    done = milane.run(*args)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr


def first_step(milane, out, *flags):
    """The step's event, and the first moments, which are a tenth of the gradients."""
    steps = ["--steps", 1, "--clip", 0, "--eval-every", 0]
    cleanly(milane, "train", "--out", out, *steps, *QUIET, *flags)
    state = load_file(out / "run.state")
    moments = {name: it.double() for name, it in state.items() if name.endswith(".exp_avg")}
    return small.events(out, "step")[0], moments


def assert_same_gradients(ours, theirs, cosine):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        angle = torch.cosine_similarity(ours[name].flatten(), expected.flatten(), 0, 1e-30)
        assert angle > cosine, name
        assert ours[name].norm() / expected.norm() == pytest.approx(1, abs=0.02), name


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_gradients_on_every_chip_in_both_plans(milane, tmp_path, family):
    small.save_model(tmp_path / "base", family, hidden_size=64)
    small.save_tokens(tmp_path / "data.bin", 300)
    flags = ["--model", tmp_path / "base", "--data", tmp_path / "data.bin", "--seq", 64]
    flags += ["--batch", 2, "--accum", 2]
    _, expected = first_step(milane, tmp_path / "cpu", *flags, *CPU)
    for chip, plan in PLANS:
        step, ours = first_step(milane, tmp_path / f"{chip}-{plan}", *flags, *engine(chip, plan))
        assert step["dispatches"] >= 10
        assert_same_gradients(ours, expected, 0.999)


@pytest.mark.parametrize(("family", "vocab"), [("llama", 32000), ("qwen3", 151936)])
def test_gradients_with_the_full_vocabulary(milane, tmp_path, family, vocab):
    small.save_model(tmp_path / "base", family, vocab_size=vocab, initializer_range=0.05)
    torch.randint(32000, [200]).numpy().astype("<u2").tofile(tmp_path / "data.bin")
    flags = ["--model", tmp_path / "base", "--data", tmp_path / "data.bin", "--seq", 32]
    flags += ["--batch", 2]
    _, expected = first_step(milane, tmp_path / "cpu", *flags, *CPU)
    for chip, plan in [("m1", "safe"), ("m1", "fast"), ("m3", "safe"), ("m3", "fast")]:
        _, ours = first_step(milane, tmp_path / f"{chip}-{plan}", *flags, *engine(chip, plan))
        assert_same_gradients(ours, expected, 0.999)


def assert_same_logits(milane, tmp_path, flags, device):
    """Gives the counts of the last token."""
    logits, flags = [], ["generate", *flags, "--ignore-eos", "--temperature", 0]
    for name, hardware in [("cpu", CPU), ("engine", device)]:
        done = milane(*flags, *hardware, "--logits", tmp_path / name)
        logits.append(load_file(tmp_path / name)["logits"])
    assert small.distance(logits[1], logits[0]) < 0.02
    return done["token_counts"]


@pytest.mark.parametrize(("chip", "plan"), [("m1", "safe"), ("m3", "fast")])
def test_decoding_follows_the_cpu_as_the_cache_grows(milane, tmp_path, chip, plan):
    small.save_model(tmp_path, "qwen3")
    flags = ["--model", tmp_path, "--raw", "--prompt", "0123456789" * 25, "--max-tokens", 10]
    assert assert_same_logits(milane, tmp_path, flags, engine(chip, plan))["dispatches"] == 1


@pytest.mark.slow
def test_smollm2_decodes_in_one_dispatch_a_token(milane, tmp_path):
    flags = ["--model", SMOLLM, "--prompt", "What is the capital of France?", "--max-tokens", 6]
    assert assert_same_logits(milane, tmp_path, flags, engine("m4"))["dispatches"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["stories110m", "qwen3-0.6b"])
def test_a_token_takes_few_dispatches(milane, tmp_path, preset):
    small.byte_tokenizer().save_pretrained(tmp_path)
    flags = ["--model", preset, "--scratch", "--tokenizer", tmp_path, "--raw", "--prompt", "a"]
    done = milane("generate", *flags, "--max-tokens", 2, "--ignore-eos", *engine("m4"))
    assert 1 <= done["token_counts"]["dispatches"] <= 4


@pytest.mark.slow
def test_three_hundred_steps_end_where_the_cpu_does(milane, shared, tmp_path):
    def loss(name, device):
        flags = ["--data", shared / "data/tinyshakespeare/input.txt", "--out", tmp_path / name]
        flags += ["--steps", 300, "--batch", 4, "--seq", 64, "--eval-every", 300]
        cleanly(milane, "train", *flags, *QUIET, *device)
        return small.events(tmp_path / name, "validation")[-1]["loss"]

    expected = loss("cpu", CPU)
    for chip, plan in [("m1", "safe"), ("m3", "fast"), ("m4", "fast")]:
        assert loss(chip, engine(chip, plan)) == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_smollm2_loss_and_lora_gradients(milane, shared, tmp_path):
    """Its residual stream passes 20,000."""
    torch.manual_seed(0)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = peft.get_peft_model(small.load_model(SMOLLM), settings)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data = 0.02 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    flags = ["--model", tmp_path / "adapter", "--data", shared / "data/wikisql/valid.jsonl"]
    flags += ["--batch", 1]
    expected_step, expected = first_step(milane, tmp_path / "cpu", *flags, *CPU)
    for chip in ["m1", "m3", "m4"]:
        step, ours = first_step(milane, tmp_path / chip, *flags, *engine(chip))
        assert step["loss"] == pytest.approx(expected_step["loss"], rel=0.01)
        assert_same_gradients(ours, expected, 0.99)


@pytest.mark.slow
def test_w8a8_perplexity(milane, shared, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text((shared / "data/tinyshakespeare/input.txt").read_text()[-7000:])
    flags = ["eval", "--model", SMOLLM, "--data", text, "--seq", 256]
    ours = milane(*flags, *engine("m4"), "--quantize", "int8")
    assert ours["perplexity"] < 1.03 * milane(*flags, *CPU)["perplexity"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "resnet50", "vit"])
def test_real_graphs_pass_the_check(milane, name):
    model, inputs = prepare(name)
    flags = ["--inputs", inputs, "--precision", "f16", "--check"]
    result = milane("run", model, *flags, *engine("m4"))
    assert all(output["cosine"] > 0.999 for output in result["check"]["outputs"])


@pytest.mark.slow
def test_conformance_fails_only_where_the_docs_say(milane, shared):
    report = json.loads(milane.run("conformance", shared / "wpt", *engine("m4"), "--json").stdout)
    assert {failure["op"] for failure in report["failures"]} <= {"sigmoid", "subgraph"}
    assert report["failed"] <= 5 and report["on_device"] > 600
