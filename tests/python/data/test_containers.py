import csv
import json
import lzma
import pickle
import random

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from blockdraft.data.files import containers, json_files, text_files
from blockdraft.data.files.json_text import parse_structure
from blockdraft.data.rows import BadRecord
from blockdraft.errors import UserError
from chats import chat, message, write_lines
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

CHATS = [chat('Say "é,\u2028🙂"\nnow', "No."), chat("Two", "Yes.", "More", "Done.")]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in CHATS)


def write_compressed(path):
    """In two parts, as when compressed files are joined."""
    codec = {".gz": "gzip", ".zst": "zstd"}.get(path.suffix.lower(), path.suffix[1:])
    compress = lzma.compress if codec == "xz" else lambda part: compressed(part, codec)
    path.write_bytes(b"".join(compress(part.encode()) for part in (LINES[:50], LINES[50:])))


def compressed(content, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as file:
        file.write(content)
    return sink.getvalue().to_pybytes()


def values(path):
    return [value for _, value in containers.records(path)]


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
    **{f"a.jsonl{suffix}": write_compressed for suffix in text_files.COMPRESSIONS},
    "A.JSONL.GZ": write_compressed,
    "chats.json": lambda path: path.write_text(json.dumps([each["messages"] for each in CHATS])),
    "last-comma.json": lambda path: path.write_text(json.dumps(CHATS, indent=1)[:-2] + ",\n]"),
    "wrapped.json": lambda path: path.write_text('{"data": [\n' + LINES.strip().replace("\n", ",\n") + "\n]}"),
    "lists.json": lambda path: path.write_text(json.dumps(pd.DataFrame(CHATS).to_dict("list"))),
    **{
        f"{orient}.json": lambda path: pd.DataFrame(CHATS).to_json(path, orient=path.stem)
        for orient in ("columns", "index", "split", "table", "records")
    },
    "pandas.csv": lambda path: pd.DataFrame(CHATS).to_csv(path),
    "pandas.tsv": lambda path: pd.DataFrame(CHATS).to_csv(path, sep="\t"),
    "datasets.csv": lambda path: datasets.Dataset.from_list(CHATS).to_csv(path),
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
        "longer than the limit": b'"' + b"x" * 3 * text_files.MAX_ROW_CHARACTERS + b'"',
    }
    (tmp_path / "a.jsonl").write_bytes(b"\n".join([good, *bad.values(), good]))
    assert len(bench.prepare(tmp_path / "a.jsonl")) == 2
    for line, (reason, skip) in enumerate(zip(bad, bench.skips, strict=True), 2):
        assert reason in skip["reason"]
        assert skip["place"].endswith(f"a.jsonl, line {line}")


def test_an_array_is_read_in_pieces_and_keeps_its_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "BLOCK_CHARACTERS", 7)
    values = [{"prompt": "]" * (index % 13)} for index in range(50)]
    (tmp_path / "a.json").write_text(json.dumps(values, indent=1))
    assert list(containers.records(tmp_path / "a.json")) == [(f"line {2 + 3 * i}", values[i]) for i in range(50)]


seeded = settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
TEXTS = st.lists(st.sampled_from([*"\\\"',:[]{} \n\té🙂\x1bu", "NaN", "array(", "None", "\\ud83d"])).map("".join)
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(st.lists(VALUES, max_size=4), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 30))
def test_an_array_gives_what_its_items_give_as_lines(tmp_path, monkeypatch, items, indent, is_ascii, block):
    monkeypatch.setattr(json_files, "BLOCK_CHARACTERS", block)
    records = [{"prompt": each} for each in ["first", "second", *items]]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=indent, ensure_ascii=is_ascii))
    expected = json.loads(json.dumps(records), parse_constant=lambda _: None)
    assert values(tmp_path / "a.json") == values(write_lines(tmp_path / "a.jsonl", records)) == expected


@seeded
@given(st.lists(VALUES, max_size=4))
def test_what_python_and_numpy_print_is_read_back(items):
    array = np.empty(len(items), object)
    array[:] = [{"value": each} for each in items]
    expected = json.loads(json.dumps(list(array)), parse_constant=lambda _: None)
    assert parse_structure(str(list(array))) == parse_structure(str(array)) == expected
    assert parse_structure(str({"inner": array})) == {"inner": expected}


def test_numpys_lists_have_no_commas_and_may_be_abridged():
    assert parse_structure(str(np.array(["a", "b"], object))) == ["a", "b"]
    assert parse_structure(str(np.arange(-3, 90))) == list(range(-3, 90))
    with pytest.raises(BadRecord, match="not valid JSON"):
        parse_structure(str(np.arange(5000)))


def test_one_bad_item_of_an_array_costs_one_row(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 1000)
    bad = {
        "not UTF-8": b'{"prompt": "caf\xe9"}',
        "save the file as UTF-8": b'{"prompt": "half \\ud83d"}',
        "deeper than the limit": b'{"a":' * 65 + b"1" + b"}" * 65,
        "longer than the limit": b'{"prompt": "' + b"x" * 2000 + b'"}',
    }
    good = b'{"prompt": "Hi", "id": ' + b"9" * 5000 + b"}"
    (tmp_path / "a.json").write_bytes(b"[" + b", ".join([*bad.values(), b'{"prompt": "Hi"}']) + b"]")
    *skipped, last = containers.records(tmp_path / "a.json")
    assert all(reason in str(problem) for reason, (_, problem) in zip(bad, skipped, strict=True))
    assert last == ("line 1 (item 5)", {"prompt": "Hi"})

    monkeypatch.undo()
    (tmp_path / "a.json").write_bytes(b"[" + good + b",\n" + good + b"\n: " + good + b"]")
    with pytest.raises(UserError, match=r"a\.json, line 3: this is not valid JSON"):
        values(tmp_path / "a.json")


@pytest.mark.parametrize("seed", range(30))
def test_commas_between_records_may_be_missing_or_doubled(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(json_files, "BLOCK_CHARACTERS", draw.randint(1, 200))
    texts = ["}{", '}{"', "] [", '"\n"', ",,{", "\\", ","]
    items = [{"prompt": draw.choice(texts), "history": [[draw.choice(texts), "b"]]} for _ in range(8)]
    text = "".join(json.dumps(each, indent=1) + draw.choice(["", "\n", " ", ",", ",\n", ",,\n"]) for each in items)
    (tmp_path / "a.json").write_text(f"[{text}]" if seed % 2 else text)
    assert values(tmp_path / "a.json") == items


def test_prompts_on_their_own_lines_need_no_commas_and_doubled_quotes_are_not_split(tmp_path):
    (tmp_path / "a.json").write_text('[\n"One"\n "Two",\n"Three"\n]')
    assert values(tmp_path / "a.json") == ["One", "Two", "Three"]
    for broken in ('[\n"Say ""hi"" now"]', '[\n"One"]]'):
        (tmp_path / "a.json").write_text(broken)
        with pytest.raises(UserError, match="line 2: this is not valid JSON"):
            values(tmp_path / "a.json")


@pytest.mark.parametrize(
    "record",
    [
        {"turns": ["One", "Two"], "reference": ["1", "2"]},
        {"input_ids": [5, 6], "loss_mask": [0, 1]},
        {"prompt": [message("user", "Hi")], "completion": [message("assistant", "Yo")]},
        {"prompt_ids": [5, 6], "completion_ids": [7, 8]},
        {"segments": [{"text": "Hi", "label": False}, {"text": "Yo", "label": True}]},
        {"prompt": "Sum these", "data": [{"a": 1}]},
    ],
)
def test_a_lone_record_is_not_taken_for_a_table(tmp_path, record):
    assert values(write_lines(tmp_path / "a.json", [record])) == [record]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_what_pandas_lacks_is_null(tmp_path, name):
    table = pd.DataFrame({"instruction": ["Hi", "Bye"], "input": [np.nan] * 2, "output": ["NaN", np.nan]})
    write = {
        "a.jsonl": lambda path: write_lines(path, table.to_dict("records")),
        "a.json": lambda path: path.write_text(json.dumps(table.to_dict("records"))),
        "a.csv": lambda path: table.to_csv(path, index=False),
        "a.parquet": lambda path: parquet.write_table(pa.table({**table, "input": [np.nan] * 2}), path),
    }
    write[name](tmp_path / name)
    assert [list(each.values()) for each in values(tmp_path / name)] == [["Hi", None, "NaN"], ["Bye", None, None]]


@pytest.mark.parametrize(
    "records",
    [
        [{"prompt": [message("user", "Hi")], "completion": [message("assistant", "It's me")]}],
        [{"request": chat("Hi"), "response": {"choices": [{"message": message("assistant", "Yo")}]}}],
        [{"turns": ["One", "Two"], "response": ["1", "2"]}],
        [{"instruction": "Now", "output": "Yes", "history": [["Before", "No"]]}],
        [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "conversation": 9, "cut_off": True}],
        [{"prompt": "[1, 2]", "response": '["a", "b"]'}, {"prompt": "True", "response": "{'role': 'cook'}"}],
        [{"prompt": "Go on:\n", "response": "    return 1\n"}],
    ],
)
def test_a_cell_means_what_its_value_means_in_json_lines(bench, tmp_path, records):
    pd.DataFrame(records).to_csv(tmp_path / "a.csv", index=False)
    expected = bench.prepare(records)
    assert bench.prepare(tmp_path / "a.csv") == expected and len(expected) == len(records)
    pd.read_csv(tmp_path / "a.csv").to_parquet(tmp_path / "a.parquet")
    assert bench.prepare(tmp_path / "a.parquet") == expected


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.tsv", 'q\ta\n"Hi" means?\tYo\nOpen\t"never\nb\tc\n', [['"Hi" means?', "Yo"], ["Open", '"never'], [*"bc"]]),
        ("a.tsv", 'q\ta\n"Once\tx\nb\tc\nIs 6"\ty\n', [['"Once', "x"], [*"bc"], ['Is 6"', "y"]]),
        ("a.tsv", 'q\ta\nCode\t"def f():\n\tpass"\n"b, c"\td\n', [["Code", "def f():\n\tpass"], ["b, c", "d"]]),
        ("a.tsv", '"q"\t"a"\n"x"\t"y\nb\tc"\n', [["x", "y\nb\tc"]]),
        ("a.tsv", "q;a\nb;c\n", [[*"bc"]]),
        ("a.tsv", "q\ta\tx, y, z, w\nb\tc\t\n", [[*"bc"]]),
        ("a.csv", "sep=;\r\nq;a\r\n1,2,3;b\r\n", [["1,2,3", "b"]]),
        ("a.csv", '"sep=:"\nq:a\nb:c\n', [[*"bc"]]),
        ("a.csv", "\ufeffsep=,\nq,a\nb,c\n\ufeffsep=,\n\ufeffa,q\ne,d\n", [[*"bc"], [*"de"]]),
        ("a.csv", 'q, a\nb, "c, d"\n', [["b", "c, d"]]),
        ("a.csv", 'q|a|"x, y, z, w"\nb|c|\n', [[*"bc"]]),
    ],
)
def test_each_dialect_gives_its_cells(tmp_path, name, text, rows):
    (tmp_path / name).write_bytes(text.encode())
    assert [[each["q"], each["a"]] for each in values(tmp_path / name)] == rows


@pytest.mark.parametrize("title", ["Report,", "Report", "Exported,,\n,,"])
def test_a_title_above_the_header_is_named_as_the_cause(bench, tmp_path, capsys, title):
    (tmp_path / "a.csv").write_text(f"{title}\nprompt,response\nHi,Yo\n")
    with pytest.raises(UserError, match="No row"):
        bench.prepare(tmp_path / "a.csv")
    assert " title" in capsys.readouterr().err


def test_a_guess_at_quotes_and_a_column_that_is_given_twice_are_announced(tmp_path, capsys):
    (tmp_path / "a.tsv").write_text('q\tq\n"Once\tx\nIs 6"\ty\n')
    assert values(tmp_path / "a.tsv") == [{"q": "x"}, {"q": "y"}]
    warnings = capsys.readouterr().err
    assert "lines 2 to 3 are read as a row each" in warnings and "several columns called 'q'" in warnings


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.tsv", b'q\ta\nb\t"cut\noff', "line 2: this is not valid CSV"),
        ("a.csv", b'q,a\nb,c\n"d" e,f\n', "line 3: this is not valid CSV"),
        ("a.csv", "q,a\nb,c\n".encode("utf-16"), "save the file as UTF-8"),
    ],
)
def test_a_table_that_cannot_be_told_apart_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        values(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "opening", "piece"),
    [
        ("a.csv", b"", b"x"),
        ("a.csv", b"prompt\n", b"x,"),
        ("a.csv", b'prompt\n"', b"x" * 1023 + b"\n"),
        ("a.tsv", b"prompt\n", b"x"),
        ("a.txt", b"", b"x"),
        ("a.jsonl", b"", b"x"),
        ("a.json", b'[{"prompt": "', b"x"),
        ("a.json", b'[{"turns": [', b'"' + b"x" * 65533 + b'",'),
    ],
    ids=lambda each: str(each[:12]),
)
def test_an_endless_record_is_refused_before_its_end(tmp_path, name, opening, piece):
    """The file is damaged beyond the limit, so reading on would give another message."""
    member = compressed(piece * ((1 << 20) // len(piece)), "gzip")
    (path := tmp_path / f"{name}.gz").write_bytes(compressed(opening, "gzip") + member * 100 + b"damage")
    with pytest.raises(UserError, match=r"line [12]: it is longer than the limit of 8,388,608"):
        values(path)


@pytest.mark.parametrize("name", ["array.json", "a.jsonl.gz", "a.jsonl.zst", "a.jsonl.xz", "a.parquet", "a.arrow"])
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
