"""Gives the build backend the package's dependencies: the `run` group, and the torch series of this build."""

import tomllib
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, list[str]]:
    major, minor, *_ = version("torch").split(".")
    groups = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["dependency-groups"]
    return {"dependencies": [f"torch=={major}.{minor}.*", *groups["run"]]}
