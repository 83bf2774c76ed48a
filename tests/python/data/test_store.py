"""Output folders, the cache, and the rows that `train` and `eval` are given."""

import json
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pytest
from blockdraft import console
from blockdraft.data import keys
from blockdraft.data.settings import DataSettings, ReplySettings
from blockdraft.data.storage import store
from blockdraft.data.training import training_rows
from blockdraft.data.writing import conversations
from blockdraft.errors import UserError
from blockdraft.settings import Compute
from chats import chat, message, read_rows, write_lines

CHATS = [chat(f"Question {index}", "Answer") for index in range(20)]


def for_training(target, path, cache, **settings):
    """The rows, as pairs of ids and mask."""
    data = DataSettings(data=(str(path),), **settings)
    chunks = training_rows(target, data, ReplySettings(), Compute(cache_dir=cache), lambda *_: None).chunks

    def lists(values, offsets):
        return [each.tolist() for each in np.split(values, offsets)[1:-1]]

    columns = [(lists(each["ids"], each["id_offsets"]), lists(each["mask"], each["mask_offsets"])) for each in chunks]
    return [row for ids, mask in columns for row in zip(ids, mask, strict=True)]


def test_datasets_opens_the_output_and_it_reads_back_unchanged(bench, monkeypatch):
    monkeypatch.setattr(store, "BATCH_TOKENS", 300)
    monkeypatch.setattr(store, "FILE_BYTES", 4000)
    rows = bench.prepare(CHATS)
    assert len(list(bench.out.glob("*.arrow"))) > 1
    assert datasets.load_from_disk(bench.out).to_list() == rows
    assert bench.prepare(bench.out) == rows


def test_a_folder_that_holds_something_else_is_left_alone(bench, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    for out, reason in {"mine": "other files", "mine/notes.txt": "is a file", ".": "part of --data"}.items():
        with pytest.raises(UserError, match=reason):
            bench.prepare(CHATS, out=tmp_path / out)
    assert [(each.name, each.read_text()) for each in (tmp_path / "mine").iterdir()] == [("notes.txt", "keep")]


def test_rows_are_replaced_only_by_a_run_that_succeeds(bench):
    rows, out = bench.prepare(CHATS), bench.out
    with pytest.raises(UserError, match="outside the target's vocabulary"):
        bench.prepare([*CHATS, {"input_ids": [1, 999], "loss_mask": [0, 1]}], out=out)
    assert read_rows(out) == rows
    assert bench.prepare(CHATS[:3], out=out) == rows[:3]
    with pytest.raises(UserError, match="the output of `blockdraft prepare`"):
        bench.regenerate(CHATS, out=out)


def test_rows_of_a_later_format_are_refused(bench):
    bench.prepare(CHATS)
    (bench.out / store.MANIFEST).write_text('{"rows_format": 99}')
    with pytest.raises(UserError, match="newer blockdraft"):
        bench.prepare(bench.out)


def test_the_cache_is_rebuilt_when_anything_that_decides_the_rows_changes(bench, tmp_path):
    target, cache = shutil.copytree(bench.target, tmp_path / "target"), tmp_path / "cache"
    data = write_lines(tmp_path / "a.jsonl", CHATS)
    seen = [for_training(target, data, cache)]
    [file] = cache.rglob("*.arrow")
    written = file.stat().st_mtime_ns
    assert for_training(target, data, cache) == seen[0]
    assert (list(cache.rglob("*.arrow")), file.stat().st_mtime_ns) == ([file], written)

    def edit(path, old, new):
        path.write_text(path.read_text().replace(old, new))

    vocabulary = json.loads((target / "tokenizer.json").read_text())
    vocabulary["model"]["merges"].pop()
    for change in (
        lambda: edit(data, "Question 7", "Question 8"),
        lambda: edit(target / "chat_template.jinja", "helpful", "Helpful"),
        lambda: (target / "tokenizer.json").write_text(json.dumps(vocabulary).replace('"Q":', '"QQ":')),
    ):
        change()
        seen.append(for_training(target, data, cache))
        assert seen[-1] not in seen[:-1]
    limit = len(seen[-1][0][0]) - 1
    assert {len(ids) for ids, _ in for_training(target, data, cache, max_length=limit)} == {limit}


def test_large_files_are_identified_by_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "HASHED_WHOLE_BYTES", 0)
    path = tmp_path / "weights"
    found = []
    for content in (bytes(1 << 20), bytes(1 << 20), bytes((1 << 20) - 1) + b"x", bytes(1 << 21)):
        path.write_bytes(content)
        found.append(keys.key_of_files([path], dated=False))
    assert found[0] == found[1]
    assert len(set(found)) == 3


@pytest.mark.parametrize("ids", [pa.int16(), pa.int32(), pa.uint32(), pa.int64()])
@pytest.mark.parametrize("form", [pa.list_, pa.large_list, lambda kind: pa.list_(pa.list_(kind))])
def test_arrow_token_rows_are_used_in_place(tmp_path, ids, form):
    rows = [([1, 2, 3], [0, 1, 1]), ([4, 5], [0, 1]), ([6, 7, 8, 9], [0, 0, 1, 1])]
    nested = pa.types.is_list(form(ids).value_type)
    columns = [[[each] if nested else each for each in column] for column in zip(*rows, strict=True)]
    table = pa.table(columns, pa.schema({"input_ids": form(ids), "loss_mask": form(pa.int64())}))
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=2)
    assert for_training(tmp_path, tmp_path / "a.arrow", tmp_path / "cache") == rows
    assert for_training(tmp_path, tmp_path / "a.arrow", tmp_path / "cache", max_rows=1) == rows[:1]
    assert not (tmp_path / "cache").exists()


def test_the_files_that_datasets_writes_for_speculators_and_specforge_are_used_in_place(tmp_path):
    rows = [([1, 2, 3], [0, 1, 1]), ([4, 5], [0, 1])]
    flat = datasets.Dataset.from_list(
        [{"input_ids": ids, "loss_mask": mask, "seq_len": len(ids)} for ids, mask in rows]
    )
    flat.save_to_disk(tmp_path / "speculators", num_shards=2)
    (tmp_path / "speculators" / "token_freq.pt").touch()
    flat.map(
        lambda row: {name: [row[name]] for name in ("input_ids", "loss_mask")},
        remove_columns=flat.column_names,
        cache_file_name=str(tmp_path / "specforge.pkl"),
    )
    for name in ("speculators", "specforge.pkl"):
        assert for_training(tmp_path, tmp_path / name, tmp_path / "cache") == rows
    assert not (tmp_path / "cache").exists()


def test_preparing_reports_its_progress(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(conversations, "BLOCK", 8)
    data, counts = DataSettings(data=(str(write_lines(tmp_path / "a.jsonl", CHATS)),)), []
    training_rows(
        bench.target, data, ReplySettings(), Compute(cache_dir=tmp_path), lambda _, n, total: counts.append(n)
    )
    assert counts == [8, 16, 20]


def test_compressed_arrow_rows_go_through_the_cache_and_need_no_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 10}')
    table = pa.table({"input_ids": [[1, 2, 3]] * 99, "loss_mask": [[0, 1, 1]] * 99})
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as f:
        f.write_table(table)
    assert for_training(tmp_path, tmp_path / "a.arrow", tmp_path / "cache") == [([1, 2, 3], [0, 1, 1])] * 99
    assert list((tmp_path / "cache").rglob("*.arrow"))


def test_chats_with_one_opening_count_as_one_conversation(bench):
    with_system = {"messages": [message("system", "Hm"), *chat("Same ", "c")["messages"]]}
    rows = bench.prepare([chat("Same", "a"), chat("Same", "b", "More", "c"), with_system, chat("Other", "a")])
    assert [row["conversation"] == rows[0]["conversation"] for row in rows] == [True, True, True, False]


def test_a_template_of_ones_own_is_known_by_its_text(bench, tmp_path):
    data, template, seen = write_lines(tmp_path / "chats.jsonl", CHATS), tmp_path / "own.jinja", []
    for mark in "AB":
        template.write_text(mark + "{% for each in messages %}{{ each.content }}<|im_end|>{% endfor %}")
        seen.append(for_training(bench.target, data, tmp_path / "cache", chat_template=template))
    assert seen[0] != seen[1]


def test_a_template_option_may_hold_an_equals_sign():
    assert DataSettings(template_option=("note=a=b",)).template_variables == {"note": "a=b"}


def test_many_rows_show_progress_and_the_longest_is_cut(bench, monkeypatch, capsys):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
    bench.prepare([*(chat(f"Q{n}", "A") for n in range(600)), chat("Go", "x" * 40_000)])
    assert (bench.result["rows"], bench.result["cut"]) == (601, 1)
    assert capsys.readouterr().err.count("Reading") > 2
