"""Fails if an include in src/ points up the layers, or brings in a library that its layer must not know.

It also fails if a folder of the engine or of the Python package has grown too long to read as a table of contents.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = (
    "base",
    "kernels",
    "ops",
    "data",
    "target",
    "drafter",
    "generate",
    "eval",
    "features",
    "train",
    "tools",
    "compat",
)
MOST_UNITS = 16  # in one folder; a header and its source are one
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')
PYTHON_HEADERS = ("Python.h", "nanobind/", "pybind11/")
TORCH_HEADERS = ("ATen/", "c10/", "torch/")


def fault(layer: str, header: str) -> str | None:
    folder = header.partition("/")[0]
    if folder == "..":
        return "headers are named from src/"
    if layer != "compat" and (Path("src/compat") / header).exists():
        return "compat is only for programs written against a release"
    if folder in LAYERS[LAYERS.index(layer) + 1 :]:
        return f"{layer} lies below {folder}"
    if header.startswith(PYTHON_HEADERS):
        return "the engine knows no Python"
    if layer == "kernels" and header.startswith(TORCH_HEADERS):
        return "kernels take pointers, not tensors"
    return None


def crowded_folders(root: Path) -> Iterator[str]:
    for folder in sorted(path for path in root.glob("**/") if path.name != "__pycache__"):
        if len({path.stem for path in folder.iterdir() if path.is_file() and path.name[0] != "_"}) > MOST_UNITS:
            yield f"{folder}: holds more than {MOST_UNITS} units, so split it"


def faults(source: Path) -> Iterator[str]:
    yield from crowded_folders(source)
    for path in sorted(path for path in source.rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")):
        layer = path.relative_to(source).parts[0]
        if layer not in LAYERS:
            yield f"{path}: belongs to no layer"
            continue
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if (include := INCLUDE.match(line)) and (reason := fault(layer, include[1])):
                yield f"{path}:{number}: includes {include[1]}, but {reason}"


if __name__ == "__main__":
    sys.exit("\n".join([*faults(Path("src")), *crowded_folders(Path("python/blockdraft"))]) or None)
