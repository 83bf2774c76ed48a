import csv
import json
import pickle

import datasets
import pyarrow as pa
import pytest
from blockdraft.data import containers
from blockdraft.errors import UserError
from chats import chat, message, write_lines
from pyarrow import parquet

CHATS = [chat('Say "é,\u2028🙂"\nnow', "No."), chat("Two", "Yes.", "More", "Done.")]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in CHATS)


def write_compressed(path):
    with pa.output_stream(str(path)) as file:
        file.write(LINES.encode())


def write_csv(path, delimiter=","):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        rows = [["id", "messages"], *([7, json.dumps(each["messages"])] for each in CHATS)]
        csv.writer(file, delimiter=delimiter).writerows(rows)


def write_arrow_file(path):
    table = pa.Table.from_pylist(CHATS)
    with pa.ipc.new_file(path, table.schema) as file:
        file.write(table)


def write_splits(path):
    splits = {"train": CHATS, "test": [chat("Held", "out")]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(each) for name, each in splits.items()}).save_to_disk(path)


def write_download(path):
    (path / "data").mkdir(parents=True)
    (path / "README.txt").write_text("Not a prompt")
    for name, each in {"train-0": CHATS[0], "train-1": CHATS[1], "test-0": chat("Held", "out")}.items():
        parquet.write_table(pa.Table.from_pylist([each]), path / "data" / f"{name}.parquet")


WRITERS = {
    "windows.jsonl": lambda path: path.write_bytes(("\r\n" + LINES.replace("\n", "\r\n \r\n")).encode("utf-8-sig")),
    "lines.json": lambda path: path.write_text(LINES.rstrip()),
    "array.json": lambda path: path.write_text(json.dumps(CHATS)),
    "array.jsonl": lambda path: path.write_text(json.dumps(CHATS, indent=2), encoding="utf-8-sig"),
    "indented.JSON": lambda path: path.write_text("\n".join(json.dumps(each, indent=2) for each in CHATS)),
    **{f"a.jsonl{suffix}": write_compressed for suffix in containers.COMPRESSIONS},
    "a.csv": write_csv,
    "semicolons.csv": lambda path: write_csv(path, ";"),
    "a.tsv": lambda path: write_csv(path, "\t"),
    "a.parquet": lambda path: parquet.write_table(pa.Table.from_pylist(CHATS), path),
    "a.arrow": write_arrow_file,
    "specforge.pkl": write_arrow_file,
    "saved": lambda path: datasets.Dataset.from_list(CHATS).save_to_disk(path, num_shards=2),
    "splits": write_splits,
    "download": write_download,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_gives_the_same_rows(bench, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert bench.prepare(tmp_path / name) == bench.prepare(CHATS)
    assert bench.result["rows"] == 2


def test_a_glob_is_one_source(bench, tmp_path):
    write_download(tmp_path / "download")
    assert bench.prepare(tmp_path / "**" / "train-*") == bench.prepare(CHATS)


def test_a_table_adds_no_nulls_to_tool_calls(bench, tmp_path):
    def calling(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [message("user", "Go"), message("assistant", None, tool_calls=[call])]}

    chats = [calling(a=1), calling(b="x"), chat("Plain", "text")]
    parquet.write_table(pa.Table.from_pylist(chats), tmp_path / "a.parquet")
    assert bench.prepare(tmp_path / "a.parquet") == bench.prepare(chats)


def test_values_of_mixed_types_are_read_as_the_json_that_they_are(bench, tmp_path):
    chats = [chat("Plain", "text"), chat([{"type": "text", "text": "Parts"}], "text")]
    features = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    datasets.Dataset.from_list(chats, features=features).save_to_disk(tmp_path / "saved")
    assert bench.prepare(tmp_path / "saved") == bench.prepare(chats)


def test_a_hub_data_set_is_read_from_the_files_that_datasets_caches(bench, tmp_path, monkeypatch):
    def load_dataset(name, subset, split):
        if (name, subset, split) != ("some/chats", "main", "test"):
            raise FileNotFoundError("no such split")
        return datasets.Dataset.from_json(str(write_lines(tmp_path / "hub.jsonl", CHATS)), cache_dir=tmp_path / "hub")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert bench.prepare("some/chats:main:test") == bench.prepare(CHATS)
    with pytest.raises(UserError, match=r"nor a data set that the Hub serves.*no such split"):
        bench.prepare("some/chats")
    with pytest.raises(UserError, match="There is no file or folder"):
        bench.prepare("some/chats.jsonl")


def test_one_bad_line_costs_one_row(bench, tmp_path):
    good = json.dumps(CHATS[0]).encode()
    bad = {
        "not valid JSON": good[:-9],
        "not UTF-8": b'{"prompt": "caf\xe9"}',
        "deeper than the limit": b'{"a":' * 65 + b"1" + b"}" * 65,
        "of 64 levels": b"[" * 500_000,
        "longer than the limit": b'"' + b"x" * 3 * containers.MAX_ROW_CHARACTERS + b'"',
    }
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([good, *bad.values(), good]))
    assert len(bench.prepare(tmp_path / "a.jsonl")) == 2
    for line, (reason, skip) in enumerate(zip(bad, bench.skips, strict=True), 2):
        assert reason in skip["reason"]
        assert skip["place"].endswith(f"a.jsonl, line {line}")


def test_an_array_is_read_in_pieces_and_keeps_its_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_ROW_CHARACTERS", 40)
    values = [{"prompt": "]" * (index % 13)} for index in range(50)]
    (tmp_path / "a.json").write_text(json.dumps(values, indent=1))
    assert list(containers.records(tmp_path / "a.json")) == [(f"line {2 + 3 * i}", values[i]) for i in range(50)]


@pytest.mark.parametrize("name", ["array.json", "a.jsonl.gz", "a.jsonl.zst", "a.parquet", "a.arrow"])
def test_a_cut_off_file_is_named(bench, tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match=name):
        bench.prepare(path)
    assert not bench.out.exists()


def test_a_missing_shard_an_empty_file_and_an_unknown_format_are_named(bench, tmp_path):
    WRITERS["saved"](tmp_path / "saved")
    (tmp_path / "saved" / "data-00001-of-00002.arrow").unlink()
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "a.xlsx").touch()
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(CHATS))
    reasons = {"saved": "00002.arrow is missing", "empty.jsonl": "no rows", "a.xlsx": "format", "a.pkl": "a pickle"}
    for name, reason in reasons.items():
        with pytest.raises(UserError, match=reason):
            bench.prepare(tmp_path / name)
