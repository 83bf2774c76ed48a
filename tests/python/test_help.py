"""--help and --version."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from blockdraft.cli import COMMANDS, build_app
from blockdraft.commands.bench import WORKLOADS
from blockdraft.engine import engine
from typer.testing import CliRunner

SLOW_IMPORTS = {"torch", "blockdraft._engine", "transformers", "datasets", "pyarrow", "numpy", "matplotlib", "httpx"}
LIST_IMPORTS = """
import atexit, sys
from blockdraft.cli import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main()
"""


@pytest.mark.parametrize("words", ["--version", "--help", *(f"{name} --help" for name in COMMANDS)])
def test_help_imports_no_large_package(words):
    answer = subprocess.run([sys.executable, "-c", LIST_IMPORTS, *words.split()], capture_output=True, text=True)
    assert answer.returncode == 0 and "blockdraft" in answer.stdout
    imported = set(answer.stderr.split())
    assert "typer" in imported and not imported & SLOW_IMPORTS


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert CliRunner().invoke(build_app(), ["--version"]).stdout == f"blockdraft {project['version']}\n"


def test_help_leads_with_the_common_flags_and_hides_the_idle_one():
    text = CliRunner().invoke(build_app(["train"]), ["train", "--help"], env={"COLUMNS": "200"}).stdout
    flags = re.findall(r"^\W[ *]+--([a-z-]+)", re.sub(r"\x1b\[[0-9;]*m", "", text), re.MULTILINE)
    assert flags[:3] == ["target", "data", "out"]
    assert {"recipe", "epochs", "lr", "precision", "config"} < set(flags[:13])
    assert {"stall-timeout", "target-precision"} < set(flags[13:])
    assert "deterministic" not in text


def test_bench_lists_the_engines_workloads():
    assert list(WORKLOADS) == engine.workload_names()
