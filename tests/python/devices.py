"""Devices as parameters of a test. Without a GPU, its cases are skipped visibly."""

import pytest
import torch

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
ON_GPU = pytest.param("cuda:0", marks=NEEDS_GPU)
DEVICES = ["cpu", ON_GPU]
