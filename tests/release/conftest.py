import shutil
import signal

import pytest
import torch
from release_probes import RECORDED

# A job in the background starts with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """On tensors this small, more threads only wait for each other."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=sorted(path.name for path in RECORDED.iterdir()))
def release(request):
    """Each release in turn, unless the test is parametrised with its own."""
    return request.param


@pytest.fixture
def recorded(release, tmp_path, monkeypatch):
    """The release's folder. The test runs in a copy of it, because the recorded commands use relative paths."""
    monkeypatch.chdir(shutil.copytree(RECORDED / release, tmp_path / "copy"))
    return RECORDED / release
