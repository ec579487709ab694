"""Fixtures for the checks against Python oracles."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Milane:
    """The `milane` command."""

    path: Path

    def run(self, *args: object, stdin: str = "") -> subprocess.CompletedProcess[str]:
        """Runs it, whatever its exit status."""
        command = [str(arg) for arg in (self.path, *args)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)

    def __call__(self, *args: object, stdin: str = "") -> Any:
        """Runs it with `--json`, requires success, and gives the result."""
        done = self.run(*args, "--json", stdin=stdin)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def error(self, *args: object) -> str:
        """Requires a clean failure, and gives the message."""
        done = self.run(*args)
        assert done.returncode == 1, done.stderr
        return done.stderr


@pytest.fixture(scope="session")
def milane() -> Milane:
    path = Path(os.environ.get("MILANE", ROOT / "target/debug/milane")).resolve()
    assert path.is_file(), f"{path} is missing: run `cargo build`, or set MILANE"
    return Milane(path)


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder of outside data that lies beside the checkout."""
    path = ROOT.parent / "shared"
    if not path.is_dir():
        pytest.skip("needs ../shared")
    return path


@dataclass(frozen=True)
class Checked:
    """How many packages passed tools/check_mlpackage.py, and how many with all their values."""

    passed: int
    with_values: int


def check_packages(*arguments: object) -> Checked:
    """Requires that the checker finds no fault. Takes packages, folders of them, and flags."""
    command = [str(arg) for arg in (sys.executable, ROOT / "tools/check_mlpackage.py", *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    faults = [line for line in done.stdout.splitlines() if line.startswith("FAIL")]
    counts = re.search(r"^(\d+) passed, (\d+) of them", done.stdout, re.MULTILINE)
    assert counts and done.returncode in (0, 3), "\n".join(faults) or done.stderr
    return Checked(int(counts[1]), int(counts[2]))
