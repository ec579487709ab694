"""The commands of the pages on training and generation, in order, on small stand-ins."""

import os
import re
import subprocess

import small_models as small
from conftest import ROOT


def test_every_command_succeeds(milane, tmp_path):
    # A folder comes before the Hub model of the same name.
    small.save_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama")
    small.save_chats(tmp_path / "chat.jsonl", [["Hi", "Hello."]] * 4, small.byte_tokenizer())
    for name in ["book.txt", "other-book.txt"]:
        (tmp_path / name).write_text((ROOT / "docs/training.md").read_text())
    (tmp_path / "milane").symlink_to(milane.path)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    for page in ["training.md", "generation.md"]:
        blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
        assert blocks
        script = ["sh", "-ex", "-c", "".join(blocks)]
        done = subprocess.run(script, cwd=tmp_path, env=env, input=b"Hi\n", capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
