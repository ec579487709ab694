"""The manual's `milane` commands, page by page and in order, on small stand-ins."""

import os
import re
import subprocess

import numpy as np
import onnx
import published
import pytest
import small_models as small
from conftest import ROOT

MODEL = """<ir_version: 10, opset_import: ["": 21]>
    g (float[2, 8] x) => (float[2, 8] y) { y = Tanh(x) }"""
NEEDS_A_MAC = re.compile(r"device (ane|coreml)( |$)")


@pytest.mark.parametrize(
    "pages",
    [
        "README.md",
        "docs/training.md docs/generation.md docs/coreml.md",
        "docs/onnx.md",
        "docs/monitoring.md",
    ],
)
def test_every_command_succeeds(milane, tmp_path, pages):
    # A folder comes before the Hub model of the same name.
    model = tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct"
    published.save_model(model, "qwen2")
    (model / "chat_template.jinja").write_text(small.TEMPLATE)
    small.save_chats(tmp_path / "chat.jsonl", [["Hi", "Hello."]] * 4, small.byte_tokenizer())
    for name in ["book.txt", "other-book.txt"]:
        (tmp_path / name).write_text((ROOT / "docs/training.md").read_text())
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=np.ones((2, 8), np.float32))
    (tmp_path / "milane").symlink_to(milane.path)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    for page in pages.split():
        blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
        lines = re.findall(r"^milane .*", blocks.replace("\\\n", ""), re.MULTILINE)
        commands = [line for line in lines if not NEEDS_A_MAC.search(line)]
        assert commands
        script = ["sh", "-ex", "-c", "\n".join(commands)]
        done = subprocess.run(script, cwd=tmp_path, env=env, input=b"Hi\n", capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
