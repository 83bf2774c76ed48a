"""The project's own tools."""

import runpy
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"


def test_the_command_reference_is_current():
    tool = runpy.run_path(f"{TOOLS}/command_reference.py")
    assert tool["PAGE"].read_text() == tool["reference"](), "docs/commands.md is out of date: run make format"


def test_the_engines_settings_are_current():
    assert not list(runpy.run_path(f"{TOOLS}/generate_settings.py")["stale_files"]()), "Run make format"


def test_the_engines_stub_is_current():
    tool = runpy.run_path(f"{TOOLS}/generate_stubs.py")
    assert tool["STUB"].read_text() == tool["stub"](), "_engine.pyi is out of date: run make format"


@pytest.mark.parametrize(
    ("path", "line", "faults"),
    [
        ("ops/rowwise/norm.cpp", '#include "base/error.h"', 0),
        ("ops/rowwise/norm.cpp", "#include <ATen/ATen.h>", 0),
        ("ops/rowwise/norm.cpp", '#include "train/plan/plan.h"', 1),
        ("ops/rowwise/norm.cpp", '#include "../train/plan/plan.h"', 1),
        ("kernels/attention/forward.cu", "#  include <ATen/ATen.h>", 1),
        ("train/plan/plan.h", "#include <nanobind/nanobind.h>", 1),
        ("misc/helpers.h", "", 1),
    ],
)
def test_the_layer_check(tmp_path, path, line, faults):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(line)
    assert len(list(runpy.run_path(f"{TOOLS}/check_layers.py")["faults"](tmp_path))) == faults
