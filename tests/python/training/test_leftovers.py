"""What a command does with the files of an earlier one."""

import os

import blockdraft
import pytest
from blockdraft.data import checksums, chunks
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from filelock import FileLock
from runs import command


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    blockdraft.train(out=out, **settings)
    return out


def test_a_finished_run_keeps_an_edited_card_and_replaces_a_missing_one(settings, finished):
    card = finished / "drafter/README.md"
    written = card.read_text()
    for edited in (written + "\nLicensed under MIT.\n", "# My drafter\n"):
        card.write_text(edited)
        blockdraft.train(out=finished, **settings)
        assert card.read_text() == edited
    card.unlink()
    blockdraft.train(out=finished, **settings)
    assert card.read_text() == written


def test_an_export_removes_what_a_killed_one_left_and_spares_one_that_runs(target, finished, tmp_path):
    killed, running = (tmp_path / f".blockdraft-export-{name}" for name in ("killed", "running"))
    for folder in (killed, running):
        (folder / "files").mkdir(parents=True)
        (folder / "files/model.safetensors").write_bytes(b"half")
    with FileLock(running / "lock"):
        export_drafter(finished / "drafter", target, tmp_path / "out")
    assert set(tmp_path.iterdir()) == {running, tmp_path / "out"}
    assert (running / "files/model.safetensors").exists()


def test_a_mapped_file_that_is_cut_off_stops_the_run_with_a_message(settings, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "COPIED_BYTES", 0)
    monkeypatch.setattr(checksums.MappedFiles, "check", lambda self: None)  # which may come too late
    assert command("prepare", "--target", settings["target"], "--data", rows, "--out", tmp_path / "rows").exit_code == 0
    [file] = (tmp_path / "rows").glob("*.arrow")
    with pytest.raises(UserError, match=f"{file.name} was cut off"):
        changes = {"data": tmp_path / "rows", "steps": 100, "on_metrics": lambda line: os.truncate(file, 0)}
        blockdraft.train(out=tmp_path / "run", **settings | changes)
