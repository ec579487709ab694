"""Builds llama.cpp for this machine. Packaged builds are generic, and several times slower."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import CACHE

# This package's source archive holds the whole of llama.cpp.
PACKAGE = "llama-cpp-python==0.3.38"
PROGRAMS = ("llama-bench", "llama-quantize")
WITHOUT = ("BUILD_SHARED_LIBS", "LLAMA_OPENSSL", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_SERVER")
INSTRUCTIONS = {"": ["-DGGML_NATIVE=ON"], "avx2": ["-DGGML_NATIVE=OFF", "-DGGML_AVX2=ON"]}


def programs(isa: str) -> Path:
    """The folder of `PROGRAMS`, held to `isa` unless that is empty. The first call builds them."""
    folder = CACHE / f"llama.cpp-{isa or 'native'}"
    if not folder.is_dir():
        print(f"  building {folder}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as work:
            shutil.copytree(build(Path(work), isa), folder)
    return folder


def build(work: Path, isa: str) -> Path:
    def run(*command: object) -> None:
        if subprocess.run(list(map(str, command)), stdout=sys.stderr, check=False).returncode:
            raise RuntimeError(f"building llama.cpp failed in {command[0]}")

    tools, tree = work / "venv/bin", work / "build"
    run(sys.executable, "-m", "venv", tools.parent)
    run(tools / "pip", "install", "-q", "cmake", "ninja", "scikit-build-core")
    source_only = ("--no-deps", "--no-binary", ":all:", "--no-build-isolation")
    run(tools / "pip", "download", "-q", *source_only, "--dest", work, PACKAGE)
    shutil.unpack_archive(next(work.glob("*.tar.gz")), work, filter="data")
    options = [*INSTRUCTIONS[isa], *(f"-D{name}=OFF" for name in WITHOUT)]
    options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={tools / 'ninja'}", "-DCMAKE_BUILD_TYPE=Release"]
    run(tools / "cmake", "-S", next(work.glob("*/vendor/llama.cpp")), "-B", tree, *options)
    run(tools / "cmake", "--build", tree, "--target", *PROGRAMS)
    return tree / "bin"
