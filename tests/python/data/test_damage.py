"""Stored rows and replies that are damaged, and sources that change."""

import itertools
import json
import os
import random
import re
import shutil
import sys
from contextlib import closing

import pytest
from blockdraft.data.rows import Reply
from blockdraft.data.sources import find_sources
from blockdraft.data.storage import checksums, store
from blockdraft.data.training import training_rows
from blockdraft.data.writing.journal import Entry, Journal
from blockdraft.errors import UserError
from blockdraft.settings import Compute, DataSettings, ReplySettings
from chats import write_lines

ROWS = [{"input_ids": [1, index, 2], "loss_mask": [0, 1, 1]} for index in range(50)]
CACHE_MODULES = ("storage.store", "data.chunks", "storage.checksums", "writing.journal", "data.training")


def load(target, path, cache, progress=lambda *_: None):
    return training_rows(target, DataSettings(data=(str(path),)), ReplySettings(), Compute(cache_dir=cache), progress)


def tokens(rows):
    return [(chunk["ids"].tolist(), chunk["mask"].tolist()) for chunk in rows.chunks]


def flip(path, position):
    """As a failing disk would, which leaves the file's time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_any_damage_to_cached_rows_is_mended(bench, tmp_path):
    data, cache, draw = write_lines(tmp_path / "a.jsonl", ROWS), tmp_path / "cache", random.Random(0)
    expected = tokens(load(bench.target, data, cache))
    for _ in range(60):
        file = draw.choice([*cache.rglob("*.arrow"), *cache.rglob(store.MANIFEST)])
        position, kind = draw.randrange(file.stat().st_size), draw.random()
        if kind < 0.7:
            flip(file, position)
        elif kind < 0.9:
            os.truncate(file, position)
        else:
            file.unlink()
        assert tokens(load(bench.target, data, cache)) == expected


def test_no_flipped_bit_of_a_journal_changes_a_reply(tmp_path, capsys):
    path, entries = tmp_path / "journal", [Entry(12, Reply([10, 11]), 8), Entry(13, Reply([20], True), 1)]
    with closing(Journal(path)) as journal:
        journal.add(entries)
    intact = path.read_bytes()
    for position in range(len(intact)):
        path.write_bytes(intact)
        flip(path, position)
        with closing(Journal(path)) as journal:
            assert list(filter(None, map(journal.get, range(100)))) in ([], entries[:1], entries[1:])
    assert "1 damaged line" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["", "*.arrow"])
def test_edited_output_is_refused_as_data_and_written_again(bench, name):
    rows = bench.prepare(ROWS)
    [file] = bench.out.glob("*.arrow")
    flip(file, file.stat().st_size // 2)
    with pytest.raises(UserError, match=r"edited, cut off or damaged.*blockdraft prepare"):
        load(bench.target, bench.out / name, bench.folder / "cache")
    assert bench.prepare(ROWS, out=bench.out) == rows


def test_rows_without_checksums_still_open(bench):
    bench.prepare(ROWS)
    manifest = json.loads((bench.out / store.MANIFEST).read_text())
    del manifest["checksums"], manifest["checksum"]
    (bench.out / store.MANIFEST).write_text(json.dumps(manifest))
    assert load(bench.target, bench.out, bench.folder / "cache").sources[0].rows == len(ROWS)


def test_large_files_are_read_whole_only_once_after_a_change(bench, monkeypatch):
    bench.prepare(ROWS)
    read_whole = []
    monkeypatch.setattr(store, "CHECKED_WHOLE_BYTES", 0)
    monkeypatch.setattr(
        store, "checksum", lambda path, whole: read_whole.append(whole) or checksums.checksum(path, whole=whole)
    )
    data = DataSettings(data=(str(bench.out),))
    find_sources(data)
    os.utime(bench.out / store.MANIFEST, (0, 0))
    find_sources(data)
    find_sources(data)
    assert read_whole == [False, True, False]


def test_a_source_that_changes_while_it_is_read_is_not_cached(bench, tmp_path):
    data, cache = write_lines(tmp_path / "a.jsonl", ROWS), tmp_path / "cache"
    with pytest.raises(UserError, match=r"a\.jsonl changed while it was read"):
        load(bench.target, data, cache, lambda *_: write_lines(data, ROWS[:9]))
    assert not list(cache.rglob("*.arrow"))
    assert load(bench.target, data, cache).sources[0].rows == 9


def test_small_files_may_be_cut_once_they_are_loaded(bench):
    bench.prepare(ROWS)
    rows = load(bench.target, bench.out, bench.folder / "cache")
    expected = tokens(rows)
    os.truncate(next(bench.out.glob("*.arrow")), 0)
    assert tokens(rows) == expected


@pytest.mark.parametrize("pattern", ["", "*/.draft/*.arrow"])
def test_a_cache_that_is_deleted_at_any_moment_is_named_or_not_missed(bench, tmp_path, pattern):
    """It goes before each in turn of the calls that the modules of the cache make."""
    data, cache = write_lines(tmp_path / "a.jsonl", ROWS), tmp_path / "cache"
    expected, refusals = tokens(load(bench.target, data, cache)), 0
    for moment in itertools.count(step=5):
        calls = itertools.count()

        def delete(frame, event, _, moment=moment, calls=calls):
            caller = frame.f_back.f_globals["__name__"]
            if event == "call" and caller.endswith(CACHE_MODULES) and next(calls) == moment:
                for file in cache.glob(f"rows/{pattern}") if pattern else []:
                    file.unlink()
                if not pattern:
                    shutil.rmtree(cache, ignore_errors=True)

        shutil.rmtree(cache, ignore_errors=True)
        sys.setprofile(delete)
        try:
            assert tokens(load(bench.target, data, cache)) == expected
        except UserError as error:
            assert re.match(r"The cache in .* deleted while .* Run the same command again", str(error))
            refusals += 1
        finally:
            sys.setprofile(None)
        if next(calls) <= moment:
            break
    assert refusals
