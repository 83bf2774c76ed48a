"""Every file of a folder gives rows, or is named."""

import gzip
import json
import lzma
import os

import datasets
from chats import chat, write_lines


def put(folder, name, content=None):
    """A chat whose reply is the file's name."""
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    compress = {".gz": gzip.compress, ".xz": lzma.compress}.get(path.suffix.lower(), bytes)
    path.write_bytes(compress(json.dumps(chat("Hi", name)).encode() if content is None else content))


def replies(bench, *arguments):
    return {reply.removesuffix("<|im_end|>") for reply in bench.replies(bench.prepare(*arguments))}


def test_no_data_file_is_passed_over_for_its_name(bench, tmp_path, capsys):
    names = {"billing.jsonl", "license-terms.jsonl", "requirements.jsonl", "readme.json", "x/a.jsonl.xz", "B.JSONL.GZ"}
    for name in (*names, "README.md", "LICENSE", ".gitattributes", "dataset_infos.json"):
        put(tmp_path / "data", name)
    assert replies(bench, tmp_path / "data") == names
    assert not capsys.readouterr().err


def test_each_file_that_gives_no_row_is_named_with_a_reason(bench, tmp_path, capsys):
    folder = tmp_path / "data"
    reasons = {
        "sheet.xlsx": "no format",
        "log.jsonl.1": "no format",
        "test.jsonl": "train split",
        "validation.jsonl": "train split",
        "README.txt": "documentation",
        "cache.pkl": "no other data",
        ".hidden.jsonl": "hidden",
        "_old/a.jsonl": "hidden",
    }
    for name in ("train.jsonl", *reasons):
        put(folder, name)
    put(folder, "empty.jsonl", b"")
    put(folder, "broken.jsonl", b"not JSON")
    put(folder, "header.csv", b"prompt,response\n")
    os.mkfifo(folder / "pipe.jsonl")
    (folder / "loop").symlink_to(folder)
    (folder / "gone.jsonl").symlink_to(folder / "absent")
    reasons |= dict.fromkeys(("empty.jsonl", "broken.jsonl", "header.csv"), "No row comes from")
    reasons |= {"pipe.jsonl": "not a regular file", "gone.jsonl": "not a regular file", "loop": "already read"}

    assert replies(bench, folder) == {"train.jsonl"} and bench.result["rows"] == 1
    warnings = capsys.readouterr().err
    for name, reason in reasons.items():
        assert any(f"{folder}/{name.split('/')[0]}" in line and reason in line for line in warnings.splitlines()), name
    assert "train.jsonl" not in warnings


def test_files_beyond_max_rows_and_folders_that_match_a_pattern_are_named(bench, tmp_path, capsys):
    for name in ("a.jsonl", "b.jsonl", "more/c.jsonl"):
        put(tmp_path / "data", name)
    assert replies(bench, tmp_path / "data" / "*", "--max-rows", 1) == {"a.jsonl"}
    warnings = capsys.readouterr().err
    assert f"No row comes from {tmp_path}/data/b.jsonl:" in warnings
    assert f"Not reading {tmp_path}/data/more:" in warnings


def test_only_what_was_added_to_a_saved_data_set_is_named(bench, tmp_path, capsys):
    datasets.Dataset.from_list([chat("Hi", "Saved")]).save_to_disk(tmp_path / "saved")
    bench.prepare(tmp_path / "saved")
    bench.prepare(bench.out)
    assert "warning" not in capsys.readouterr().err
    write_lines(tmp_path / "saved" / "added.jsonl", [chat("Hi", "Added")])
    assert replies(bench, tmp_path / "saved") == {"Saved"}
    assert "added.jsonl: not listed in state.json" in capsys.readouterr().err
