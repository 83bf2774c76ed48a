"""Nothing that happens to the cache, the server, the sources or the date keeps a run from resuming."""

import random
import shutil
from datetime import datetime

import blockdraft
import pytest
from blockdraft.data import chunks
from blockdraft.data.storage import run_rows
from blockdraft.data.templates import clock
from blockdraft.errors import UserError
from chats import VOCABULARY, save_tokenizer, stop_early, write_lines
from mock_server import MockServer
from tiny_models import save_tiny_model

DATED = (
    "{{ strftime_now('%d %B') }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
PROMPTS = [{"prompt": f"Number {index}"} for index in range(12)]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    save_tiny_model("qwen3", folder, vocab_size=VOCABULARY)
    save_tokenizer(folder, DATED)
    return folder


@pytest.fixture
def set_day(monkeypatch):
    def set_to(day):
        class Fixed(datetime):
            @classmethod
            def now(cls):
                return cls(2025, 3, day)

        for module in (clock, run_rows):
            monkeypatch.setattr(module, "datetime", Fixed)

    set_to(1)
    return set_to


@pytest.fixture
def mock():
    """It never answers the same twice, and fails its third request."""
    draw = random.Random(0)
    server = MockServer("vllm", lambda prompt: [draw.randrange(3, 250) for _ in range(8)], lambda ids: "")
    server.fault = lambda prompt: (500, {}) if len(server.requests) == 3 else None
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def job(target, mock, tmp_path, set_day):
    data = {"data": write_lines(tmp_path / "prompts.jsonl", PROMPTS), "cache_dir": tmp_path / "cache"}
    data["eval_data"] = write_lines(tmp_path / "eval.jsonl", [{"prompt": "Other"}])
    server = {"server": mock.url, "server_requests": 1, "server_retries": 0, "max_new_tokens": 8}
    sizes = {"layers": 1, "block_size": 4, "batch_tokens": 64, "anchors": 4, "accumulate": 1, "steps": 12}
    return {"target": target, "out": tmp_path / "run", "device": "cpu", "optimizer": "adamw"} | data | server | sizes


def weights(out):
    return (out / "drafter/model.safetensors").read_bytes()


@pytest.mark.parametrize("sources", ["copied", "gone"])
def test_the_folder_alone_resumes_on_another_day(job, mock, set_day, tmp_path, sources):
    stop_early(job)
    moved = shutil.copytree(job["out"], tmp_path / "moved")
    blockdraft.train(**job)
    shutil.rmtree(job["cache_dir"])
    set_day(2)
    if sources == "gone":
        job["data"].unlink()
        job["eval_data"].unlink()
    else:
        job["data"] = shutil.copy(job["data"], tmp_path / "moved/rows")
    summary = blockdraft.train(**job | {"out": moved, "server": None})
    assert summary["resumed_from"] > 0
    assert (summary["data"]["rows"], len(mock.requests)) == (len(PROMPTS) - 1, len(PROMPTS))
    assert weights(moved) == weights(job["out"])


@pytest.mark.parametrize("loss", ["damaged", "absent"])
def test_a_run_that_lacks_its_rows_takes_the_caches_and_retries_nothing(job, mock, loss):
    stop_early(job)
    [file] = (job["out"] / "rows").rglob("*.arrow")
    intact = file.read_bytes()
    if loss == "damaged":
        file.write_bytes(intact[::-1])
    else:
        shutil.rmtree(job["out"] / "rows")
    assert blockdraft.train(**job)["resumed_from"] > 0
    assert (file.read_bytes(), len(mock.requests)) == (intact, len(PROMPTS))


def test_changed_data_is_still_refused(job):
    stop_early(job)
    write_lines(job["data"], PROMPTS[:5])
    with pytest.raises(UserError, match="--data has other content"):
        blockdraft.train(**job)


def test_large_rows_are_linked(job, monkeypatch):
    monkeypatch.setattr(chunks, "COPIED_BYTES", 0)
    stop_early(job)
    [own], [cached] = (job["out"] / "rows").rglob("*.arrow"), job["cache_dir"].rglob("*.arrow")
    assert own.samefile(cached)


def test_a_cache_that_is_removed_while_the_target_loads_is_not_missed(job, monkeypatch):
    save = run_rows.RunRows.save
    monkeypatch.setattr(chunks, "COPIED_BYTES", 0)
    with monkeypatch.context() as patch:
        patch.setattr(run_rows.RunRows, "save", lambda self: shutil.rmtree(job["cache_dir"]) or save(self))
        stop_early(job)
    assert blockdraft.train(**job)["resumed_from"] > 0


def test_a_cache_that_is_damaged_while_the_target_loads_does_not_reach_the_run(job, monkeypatch):
    def damage_and_save(self, save=run_rows.RunRows.save):
        for file in [*job["cache_dir"].rglob("*.arrow"), *job["cache_dir"].rglob("*.json")]:
            file.write_bytes(file.read_bytes()[::-1])
        save(self)

    with monkeypatch.context() as patch:
        patch.setattr(run_rows.RunRows, "save", damage_and_save)
        stop_early(job)
    shutil.rmtree(job["cache_dir"])
    assert blockdraft.train(**job)["resumed_from"] > 0


def test_regenerate_keeps_the_date_that_it_began_with(bench, mock, set_day, tmp_path):
    (template := tmp_path / "dated.jinja").write_text(DATED)
    flags = ["--server", mock.url, "--server-requests", 1, "--server-retries", 0, "--chat-template", template]
    bench.regenerate(PROMPTS, *flags)
    set_day(2)
    rows = bench.regenerate(PROMPTS, *flags, out=bench.out)
    assert (len(rows), len(mock.requests)) == (len(PROMPTS), len(PROMPTS) + 1)
    assert all(bench.tokenizer.decode(row["input_ids"]).startswith("01 March") for row in rows)


def test_rows_that_the_run_no_longer_names_are_removed(job, tmp_path):
    def extend(data, steps):
        blockdraft.train(**job | {"data": data, "steps": steps, "extend": True})
        return {path for path in (job["out"] / "rows").iterdir() if path.is_dir()}

    blockdraft.train(**job | {"steps": 2})
    [first] = (job["out"] / "rows").glob("*/")
    (notes := job["out"] / "rows/notes").mkdir()
    more = write_lines(tmp_path / "more.jsonl", [{"prompt": "More"}])
    [second] = extend([first, more], 3) - {first, notes}
    assert first.is_dir()
    [third] = extend(write_lines(more, PROMPTS[:5]), 4) - {notes}
    assert third not in (first, second)
    assert notes.is_dir()
