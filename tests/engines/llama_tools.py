"""Where llama.cpp is, and its converter."""

import os
import subprocess
from pathlib import Path

ENGINES = Path(os.environ["ENGINES"])
PROGRAMS = ENGINES / "llama.cpp-build/bin"
VOCABULARY = 49152


def convert(folder: Path, out: Path, *options) -> Path:
    script = ENGINES / "llama.cpp/convert_hf_to_gguf.py"
    subprocess.run([ENGINES / "venv/bin/python", script, folder, "--outfile", out, *options], check=True)
    return out
