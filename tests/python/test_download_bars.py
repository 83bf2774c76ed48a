import sys

import huggingface_hub
import pytest
from blockdraft.hub import model_folder
from huggingface_hub.utils import are_progress_bars_disabled


@pytest.mark.parametrize("cached", ["nothing", "config.json", "model.safetensors"])
def test_a_terminal_shows_bars_only_for_weights_that_are_not_cached(monkeypatch, tmp_path, cached):
    shown = []

    def download(name, *, local_files_only=False, **patterns):
        if not local_files_only:
            shown.append(not are_progress_bars_disabled())
        elif cached == "nothing":
            raise huggingface_hub.errors.LocalEntryNotFoundError(name)
        return tmp_path

    (tmp_path / cached).touch()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert model_folder("owner/model") == tmp_path
    assert shown == [cached != "model.safetensors"]
