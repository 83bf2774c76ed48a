"""A run that is broken off, in any way, ends as the unbroken one does."""

import resource
import shutil
import signal

import blockdraft
import pytest
from blockdraft.errors import UserError
from blockdraft.training import Interrupted
from runs import assert_same_state, await_step, checkpoints, finish, kill_at_random, losses, metrics, start, write_rows
from tiny_models import save_tiny_model


def interrupt(settings, out, step):
    def on_metrics(line):
        if line["step"] == step and "loss" in line:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted) as caught:
        blockdraft.train(out=out, on_metrics=on_metrics, **settings)
    return caught.value.summary["steps"]


@pytest.fixture(scope="module")
def longer(settings):
    return settings | {"steps": 60, "save_every": 5}


@pytest.fixture(scope="module")
def unbroken(longer, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    blockdraft.train(out=out, **longer)
    return out


@pytest.fixture(scope="module")
def stopped(longer, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    interrupt(longer, out, 12)
    return out


@pytest.fixture
def broken(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def step_of(folder):
    return int(folder.name.removeprefix("step-"))


@pytest.mark.parametrize("kills", [5, pytest.param(50, marks=pytest.mark.long)])
def test_sigkill(settings, tmp_path, kills):
    chosen = settings | {"steps": 30 * kills, "target_devices": "cpu,cpu", "drafter_devices": "cpu,cpu"}
    blockdraft.train(out=tmp_path / "unbroken", **chosen)
    kill_at_random(chosen, tmp_path / "killed", kills)
    assert blockdraft.train(out=tmp_path / "killed", **chosen)["resumed_from"] > 0
    assert_same_state(tmp_path / "unbroken", tmp_path / "killed")


def test_ctrl_c_saves_and_intervals_may_change(longer, unbroken, broken):
    last = step_of(checkpoints(broken)[-1])
    assert last == len(losses(broken)) < 60
    assert not (broken / "drafter").exists()
    changes = {"save_every": 7, "eval_every": 0, "target_devices": "cpu,cpu"}
    assert blockdraft.train(out=broken, **longer | changes)["resumed_from"] == last
    assert_same_state(unbroken, broken)


@pytest.mark.parametrize("earlier_interval", [0, 1])
def test_the_step_of_a_stop_is_evaluated_once(settings, tmp_path, earlier_interval):
    chosen = settings | {"steps": 40}
    stopped_at = interrupt(chosen | {"eval_every": earlier_interval}, tmp_path, 2)
    blockdraft.train(out=tmp_path, eval_every=1, **chosen)
    evaluated = [line["step"] for line in metrics(tmp_path) if "loss" not in line]
    assert evaluated == [0, *range(1 if earlier_interval else stopped_at, 41)]


def test_sigterm_saves_and_a_second_run_is_kept_out(settings, tmp_path):
    endless = settings | {"steps": 10**6}
    process = start(endless, tmp_path)
    assert await_step(process, tmp_path, 2)
    with pytest.raises(UserError, match="Another run is using"):
        blockdraft.train(out=tmp_path, **endless)
    process.terminate()
    assert finish(process, status=143)["steps"] == step_of(checkpoints(tmp_path)[-1]) == len(losses(tmp_path))


def test_a_finished_run_trains_no_further(longer, unbroken, tmp_path):
    again = shutil.copytree(unbroken, tmp_path / "again")
    summary = blockdraft.train(out=again, **longer)
    assert (summary["resumed_from"], summary["steps"]) == (60, 60)
    assert metrics(again) == metrics(unbroken)
    assert_same_state(unbroken, again)


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(longer, unbroken, tmp_path):
    tidied = shutil.copytree(unbroken, tmp_path / "tidied", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="its run is over"):
        blockdraft.train(out=tidied, **longer)
    assert metrics(tidied) == metrics(unbroken)


def test_another_number_of_workers_reads_the_checkpoint(longer, unbroken, broken):
    interrupt(longer | {"drafter_devices": "cpu,cpu,cpu"}, broken, step_of(checkpoints(broken)[-1]) + 2)
    blockdraft.train(out=broken, **longer | {"drafter_devices": "cpu,cpu"})
    assert losses(broken) == pytest.approx(losses(unbroken), rel=1e-4)


@pytest.mark.parametrize(
    "changes",
    [{"sync_every": 25}, {"loss": "kl,tv,lk", "weighting": "dpace", "optimizer": "muon"}, {"precision": "bf16"}],
)
def test_other_ways_of_training_resume_too(longer, tmp_path, changes):
    chosen = longer | changes | {"drafter_devices": "cpu,cpu", "steps": 30}
    blockdraft.train(out=tmp_path / "unbroken", **chosen)
    assert interrupt(chosen, tmp_path / "broken", 3) < 25
    blockdraft.train(out=tmp_path / "broken", **chosen)
    assert_same_state(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(longer, unbroken, broken, capsys, damage):
    *_, before, last = checkpoints(broken)
    file = last / "part-0-of-1.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    assert blockdraft.train(out=broken, **longer)["resumed_from"] == step_of(before)
    assert f"The checkpoint of step {step_of(last)} is damaged" in capsys.readouterr().err
    assert_same_state(unbroken, broken)


def test_a_full_disk_loses_no_checkpoint(longer, unbroken, broken):
    earlier = checkpoints(broken)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(UserError, match="File too large"):
            blockdraft.train(out=broken, **longer | {"keep_checkpoints": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(broken)[: len(earlier)] == earlier
    assert blockdraft.train(out=broken, **longer)["resumed_from"] == step_of(earlier[-1])
    assert_same_state(unbroken, broken)


@pytest.mark.parametrize("name", ["lr", "steps", "seed", "block_size", "accumulate", "data", "target", "eval_data"])
def test_a_changed_run_is_refused_by_name(longer, broken, tmp_path, name):
    value = 2
    if name == "target":
        save_tiny_model("qwen3", value := tmp_path / "other", seed=5)
    elif name in ("data", "eval_data"):
        value = write_rows(tmp_path / "other.jsonl", seed=5)
    before = {path: path.read_bytes() for path in broken.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} (was|has other content)"):
        blockdraft.train(out=broken, **longer | {name: value})
    assert before == {path: path.read_bytes() for path in broken.rglob("*") if path.is_file()}
