"""How the build chooses its nvcc and its architectures."""

import subprocess
import sys
from pathlib import Path

import pytest

TOOLCHAIN = Path(__file__).parents[2] / "cmake/cuda_toolchain.cmake"


def run_cmake(folder, script):
    """With only `folder`/path on the PATH."""
    (folder / "script.cmake").write_text(f'cmake_minimum_required(VERSION 3.29)\ninclude("{TOOLCHAIN}")\n{script}')
    words = [Path(sys.executable).with_name("cmake"), "-P", folder / "script.cmake"]
    return subprocess.run(words, env={"PATH": str(folder / "path")}, capture_output=True, text=True)


def write_nvcc(folder, release):
    folder.mkdir(parents=True)
    (folder / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'\n")
    (folder / "nvcc").chmod(0o755)


@pytest.mark.parametrize(
    ("cards", "architectures"),
    [("9.0 9.0", "90"), ("6.1 12.0 7.5 8.9", "120;89"), ("7.5", "80;89;90;100;120"), ("", "80;89;90;100;120")],
)
def test_cards_below_sm_80_are_left_out(tmp_path, cards, architectures):
    listed = cards.replace(" ", "\n")
    result = run_cmake(tmp_path, f'architectures_of_cards("{listed}" found)\nmessage("${{found}}")')
    assert result.stderr.strip() == architectures


@pytest.mark.parametrize(("on_path", "chosen"), [("13.0", "path"), ("12.8", "wheels/bin"), (None, "wheels/bin")])
def test_the_wheels_nvcc_serves_where_the_path_has_no_nvcc_13(tmp_path, on_path, chosen):
    write_nvcc(tmp_path / "wheels/bin", "13.0")
    if on_path:
        write_nvcc(tmp_path / "path", on_path)
    result = run_cmake(tmp_path, f'find_nvcc("{tmp_path}/wheels")\nmessage("${{CMAKE_CUDA_COMPILER}}")')
    assert result.stderr.strip() == str(tmp_path / chosen / "nvcc")


def test_no_nvcc_is_an_error(tmp_path):
    result = run_cmake(tmp_path, f'find_nvcc("{tmp_path}/wheels")')
    assert result.returncode != 0 and "cuda-toolkit[nvcc" in result.stderr
