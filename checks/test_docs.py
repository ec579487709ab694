"""The manual's examples run, and its lists and links match the product."""

import re
import shlex
import subprocess
import sys

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page", [it for it in PAGES if blocks(it, "python")], ids=lambda it: it.name
)
def test_python_examples_run(page, tmp_path):
    program = "\n".join(blocks(page, "python"))
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_commands_use_flags_that_exist(milane):
    lines = [
        it for page in PAGES for it in "".join(blocks(page, "sh")).replace("\\\n", "").split("\n")
    ]
    commands = [shlex.split(it, comments=True) for it in lines if it.startswith("milane ")]
    assert commands
    for _, name, *words in commands:
        usage = milane.run(name, "--help")
        assert usage.returncode == 0, name
        for flag in (word for word in words if word.startswith("--")):
            assert re.search(rf"{flag.split('=')[0]}\b", usage.stdout), (name, flag)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in titles]
                assert anchor in slugs, (page.name, path, anchor)
