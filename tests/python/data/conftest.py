import functools

import pytest
from chats import Workbench, real_template, save_tokenizer


@pytest.fixture(scope="session")
def target_with(tmp_path_factory):
    @functools.cache
    def make(template, *special):
        folder = tmp_path_factory.mktemp(template)
        return folder, save_tokenizer(folder, real_template(template), special)

    return make


@pytest.fixture
def bench_with(target_with, tmp_path):
    return lambda *arguments: Workbench(*target_with(*arguments), tmp_path)


@pytest.fixture
def bench(bench_with):
    return bench_with("qwen2_5")


@pytest.fixture
def tiny(tmp_path):
    """A target with only a config, which is enough for token ids and a server. Mock servers have its name."""
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text('{"vocab_size": 320}')
    return Workbench(tmp_path / "tiny", None, tmp_path)


@pytest.fixture
def smollm2(tmp_path):
    from blockdraft.hub import model_folder
    from transformers import AutoTokenizer

    folder = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    return Workbench(folder, AutoTokenizer.from_pretrained(folder), tmp_path)
