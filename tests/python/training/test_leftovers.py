"""What a command does with the files of an earlier one."""

import shutil

import blockdraft
import pytest
from blockdraft.export import export_drafter
from blockdraft.export.card import read_figures
from filelock import FileLock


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


def test_an_extended_run_keeps_the_edited_card_beside_its_new_one(settings, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    (out / "drafter/README.md").write_text("# My drafter\n")
    blockdraft.train(out=out, **settings | {"steps": 10, "extend": True})
    assert (out / "card-before-step-10.md").read_text() == "# My drafter\n"
    assert read_figures(out / "drafter")["steps"] == 10


def test_a_run_goes_on_where_the_cache_in_its_config_cannot_be_made(settings, finished, rows, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    assert blockdraft.train(out=out, **settings | {"cache_dir": rows / "cache", "steps": 9, "extend": True})["finished"]


def test_an_export_removes_what_a_killed_one_left_and_spares_one_that_runs(target, finished, tmp_path):
    killed, running = (tmp_path / f".blockdraft-export-{name}" for name in ("killed", "running"))
    for folder in (killed, running):
        (folder / "files").mkdir(parents=True)
        (folder / "files/model.safetensors").write_bytes(b"half")
    with FileLock(running / "lock"):
        export_drafter(finished / "drafter", target, tmp_path / "out")
    assert set(tmp_path.iterdir()) == {running, tmp_path / "out"}
    assert (running / "files/model.safetensors").exists()
