"""What a user is told when the engine cannot run beside the installed torch."""

import re
import runpy
import sys

import pytest
import torch
from blockdraft.errors import UserError

SERIES = ".".join(torch.__version__.split(".")[:2])


@pytest.fixture(autouse=True)
def run_the_module_afresh(monkeypatch):
    monkeypatch.delitem(sys.modules, "blockdraft.engine", raising=False)


@pytest.mark.parametrize("version", ["2.10.0", "2.110.0", "3.0.0+cpu"])
def test_another_torch_series_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(UserError, match=re.escape(f"pip install 'torch=={SERIES}.*'")) as refusal:
        runpy.run_module("blockdraft.engine")
    assert f"torch {version} is installed" in str(refusal.value)


def test_an_engine_that_does_not_load_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "blockdraft._engine", None)
    with pytest.raises(UserError, match="install blockdraft again"):
        runpy.run_module("blockdraft.engine")
