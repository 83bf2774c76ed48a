"""Arrow files that are too large to copy into memory, and what happens to them while a run reads them."""

import json
import os
import shutil
from contextlib import closing

import blockdraft
import numpy as np
import pyarrow as pa
import pytest
from blockdraft.data import chunks
from blockdraft.data.rows import Row
from blockdraft.data.storage import isolation, store
from blockdraft.data.storage.run_checksums import FileChecksums
from blockdraft.errors import UserError
from blockdraft.training import running
from mapped_files import cut_and_read
from runs import assert_same_state, checkpoints
from test_resume import interrupt

FIRST_TOKENS = [201, 202, 203, 204]


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(chunks, "COPIED_BYTES", 0)


@pytest.fixture(scope="module")
def table(rows):
    """Written by another program, so there are no checksums beside it."""
    records = [json.loads(line) for line in rows.read_text().splitlines()]
    records[0]["input_ids"][:4] = FIRST_TOKENS
    return pa.Table.from_pylist(records)


def save(table, path, new_writer=pa.ipc.new_stream):
    with new_writer(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=16)
    return path


@pytest.fixture
def job(settings, table, tmp_path):
    return settings | {"data": save(table, tmp_path / "rows.arrow"), "steps": 12, "save_every": 1}


@pytest.fixture(scope="module")
def unbroken(settings, table, tmp_path_factory):
    """From a copy in memory."""
    folder = tmp_path_factory.mktemp("unbroken")
    blockdraft.train(out=folder / "run", **settings | {"data": save(table, folder / "rows.arrow"), "steps": 12})
    return folder / "run"


def edit(path):
    with path.open("r+b") as file:
        file.seek(file.read().index(np.array(FIRST_TOKENS).tobytes()))
        file.write(b"\7")
    os.utime(path, (2, 2))  # the clock may not have moved since it was written


def touch(path):
    os.utime(path, (1, 1))


def cut(path):
    os.truncate(path, 0)


def replace(path):
    shutil.copy(path, path.with_name("new")).replace(path)


def at_step(step, change, path):
    return lambda line: change(path) if line["step"] == step and "loss" in line else None


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_rows_on_disk_are_those_that_arrow_reads(table, tmp_path, new_writer):
    narrow = table.cast(pa.schema({"input_ids": pa.large_list(pa.uint16()), "loss_mask": pa.list_(pa.int8())}))
    files = [save(each, tmp_path / f"{name}.arrow", new_writer) for name, each in enumerate([table, narrow])]
    found = [row for chunk in chunks.open_chunks(files, 70) for row in chunks.rows_of(chunk)]
    expected = (table.to_pylist() * 2)[:70]
    assert [{"input_ids": ids.tolist(), "loss_mask": mask.tolist()} for ids, mask in found] == expected
    assert chunks.count_records(files) == 80


@pytest.mark.parametrize(("change", "cause"), [(edit, "edited"), (cut, "cut off")])
def test_a_change_stops_the_run_and_reaches_no_checkpoint(job, unbroken, tmp_path, change, cause):
    out, intact = tmp_path / "run", job["data"].read_bytes()
    with pytest.raises(UserError, match=rf"rows\.arrow was {cause} while"):
        blockdraft.train(out=out, on_metrics=at_step(4, change, job["data"]), **job)
    assert checkpoints(out)
    with pytest.raises(UserError, match=r"rows\.arrow (has other content|cannot be read)"):
        blockdraft.train(out=out, **job)
    job["data"].write_bytes(intact)
    assert blockdraft.train(out=out, **job)["resumed_from"] > 0
    assert_same_state(unbroken, out)


@pytest.mark.parametrize("change", [touch, replace, os.unlink])
def test_a_touch_a_replacement_and_a_removal_are_harmless(job, unbroken, tmp_path, change):
    blockdraft.train(out=tmp_path / "run", on_metrics=at_step(2, change, job["data"]), **job)
    assert_same_state(unbroken, tmp_path / "run")


@pytest.fixture
def never_hashed(monkeypatch):
    monkeypatch.setattr(FileChecksums, "hash_the_start", lambda self: None)
    monkeypatch.setattr(FileChecksums, "_hash_the_rest", lambda self: None)


@pytest.mark.usefixtures("never_hashed")
def test_a_touch_before_the_checksum_is_known_needs_extend(job, unbroken, tmp_path):
    with pytest.raises(UserError, match="edited or touched"):
        blockdraft.train(out=tmp_path / "run", on_metrics=at_step(4, touch, job["data"]), **job)
    with pytest.raises(UserError, match=r"rows\.arrow has another modification time.*--extend"):
        blockdraft.train(out=tmp_path / "run", **job)
    assert blockdraft.train(out=tmp_path / "run", extend=True, **job)["resumed_from"] > 0
    assert_same_state(unbroken, tmp_path / "run")


def record(files, run):
    (run / "rows").mkdir()
    with closing(FileChecksums(chunks.open_chunks(files), run, records=True)) as checksums:
        checksums.hash_the_start()
        checksums.start()


def resume(files, run, *, leads=True):
    """Without the engine, which would find any edit of so few rows."""
    FileChecksums(chunks.open_chunks(files), run, records=leads).require_as_recorded(extends=False)


def test_no_rewriting_hides_an_edit_from_a_run_that_resumes(table, tmp_path, monkeypatch):
    record([path := save(table, tmp_path / "rows.arrow")], tmp_path)
    resume([renamed := shutil.copy(path, tmp_path / "renamed.arrow")], tmp_path)
    edit(renamed)
    edited = pa.ipc.open_stream(renamed).read_all()
    resized = [save(edited, path, pa.ipc.new_file)]
    halves = [save(half, tmp_path / f"{name}.arrow") for name, half in enumerate([edited[:20], edited[20:]])]
    for files in ([renamed], resized, halves):
        with pytest.raises(UserError, match=r"has other (content|files)"):
            resume(files, tmp_path)
    monkeypatch.setattr(chunks, "COPIED_BYTES", 1 << 20)
    with pytest.raises(UserError, match="has other files"):
        resume([renamed], tmp_path)


@pytest.mark.usefixtures("never_hashed")
def test_our_own_files_have_a_checksum_from_the_start(tmp_path):
    with store.claim(tmp_path / "made", "prepare") as folder:
        folder.write([Row(FIRST_TOKENS, [0, 1, 1, 1], 0)])
        (folder.draft / store.SKIPPED).touch()
        folder.commit("key", [])
    record([path := folder.files()[0]], tmp_path)
    touch(path)
    resume([path], tmp_path)
    path.write_bytes(path.read_bytes().replace(np.int32(FIRST_TOKENS).tobytes(), np.int32([7, 7, 7, 7]).tobytes()))
    with pytest.raises(UserError, match="has other content"):
        resume([path], tmp_path)


@pytest.mark.usefixtures("never_hashed")
def test_only_the_first_process_goes_by_the_modification_time(table, tmp_path):
    record([path := save(table, tmp_path / "rows.arrow")], tmp_path)
    touch(path)
    resume([path], tmp_path, leads=False)


def test_a_run_that_has_lost_its_checksums_says_so(table, tmp_path, capsys):
    resume([save(table, tmp_path / "rows.arrow")], tmp_path)
    assert "only a sample" in " ".join(capsys.readouterr().err.split())


def test_a_checksum_that_is_made_while_training_lets_only_extend_take_an_edit(job, tmp_path, monkeypatch):
    monkeypatch.setattr(FileChecksums, "hash_the_start", lambda self: None)
    interrupt(job, tmp_path / "run", 3)
    edit(job["data"])
    with pytest.raises(UserError, match="has other content"):
        blockdraft.train(out=tmp_path / "run", **job)
    interrupt(job | {"extend": True, "steps": 30}, tmp_path / "run", 12)
    assert blockdraft.train(out=tmp_path / "run", **job | {"steps": 30})["finished"]


def test_an_edit_to_rows_in_memory_is_noticed_without_the_engines_sample(table, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "COPIED_BYTES", 1 << 20)
    record([path := save(table, tmp_path / "rows.arrow")], tmp_path)
    narrow = table.cast(pa.schema(dict.fromkeys(table.column_names, pa.list_(pa.uint8()))))
    resume([save(narrow, tmp_path / "narrow.arrow")], tmp_path)
    edit(path)
    with pytest.raises(UserError, match="--data has other content"):
        resume([path], tmp_path)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(FileChecksums, "hash_the_start"), (running, "_survey_mask"), (running, "partial")],
)
def test_a_file_that_is_cut_at_any_stage_of_the_start_is_named(job, tmp_path, monkeypatch, owner, name):
    stage = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: cut(job["data"]) or stage(*arguments))
    with pytest.raises(UserError, match=r"rows\.arrow was cut off"):
        blockdraft.train(out=tmp_path / "run", **job)


def test_a_file_that_is_cut_while_it_is_mapped_is_named(job):
    with pytest.raises(UserError, match=r"rows\.arrow changed while it was read"):
        isolation.call_isolated(cut_and_read, [job["data"]])
