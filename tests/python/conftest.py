import signal

import pytest

# A job in the background starts with SIGINT ignored, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """The space in its name checks that commands are printed with quotes."""
    from tiny_models import save_tiny_model

    folder = tmp_path_factory.mktemp("the target")
    save_tiny_model("qwen3", folder)
    return folder
