"""Devices as parameters of a test. Without a GPU, its cases are skipped visibly."""

import pytest
from blockdraft.engine import engine

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(engine.gpu_count() == 0, reason="needs a GPU")]
ON_GPU = pytest.param("cuda:0", marks=NEEDS_GPU)
DEVICES = ["cpu", ON_GPU]
