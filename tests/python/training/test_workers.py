"""The result does not depend on how many workers there are, or in how many processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import weakref

import blockdraft
import pyarrow as pa
import pytest
import torch
from blockdraft.training.cluster import join_cluster
from runs import await_step, finish, losses, metrics, start, write_lines
from safetensors.torch import load_file
from torchrun import TORCHRUN


def cpus(targets, drafters):
    return {"target_devices": ",".join(["cpu"] * targets), "drafter_devices": ",".join(["cpu"] * drafters)}


@pytest.fixture(scope="module")
def sparse(settings, tmp_path_factory):
    """Most micro-batches hold one or two anchors, and with one in a step, every drafter worker but one has none."""
    rows = [
        {"input_ids": list(range(n, n + 30)), "loss_mask": [0] * (30 - n % 4) + [1] * (n % 4)} for n in range(3, 40)
    ]
    data = write_lines(tmp_path_factory.mktemp("sparse") / "rows.jsonl", rows)
    return settings | {"data": data, "batch_tokens": 32, "accumulate": 1}


@pytest.fixture(scope="module")
def distilling(settings):
    return settings | {"loss": "ce:0.2,lk:0.8", "weighting": "dpace", "optimizer": "muon"}


@pytest.fixture(scope="module", params=["settings", "sparse", "distilling"])
def alone(request, tmp_path_factory):
    chosen, out = request.getfixturevalue(request.param), tmp_path_factory.mktemp("alone")
    blockdraft.train(out=out, **chosen)
    return chosen, out


def assert_same_figures(first, second):
    assert losses(second) == pytest.approx(losses(first), rel=1e-4)
    evaluations = [
        [line["acceptance_length"] for line in metrics(out) if "loss" not in line] for out in (first, second)
    ]
    assert evaluations[1] == pytest.approx(evaluations[0], abs=0.05)


@pytest.mark.parametrize(
    "changes", [cpus(2, 2), cpus(5, 3), cpus(1, 2) | {"host_staging": True, "chunk_anchors": 3, "head_rows": 4}]
)
def test_threads(alone, tmp_path, changes):
    chosen, out = alone
    workers = blockdraft.train(out=tmp_path, **chosen | changes)["workers"]
    assert_same_figures(out, tmp_path)
    for role in ("target", "drafter"):
        assert sum(each["micro_batches"] for each in workers if each["role"] == role) == 8 * chosen["accumulate"]


def test_two_processes(alone, tmp_path):
    chosen, out = alone
    summary = finish(start(chosen, tmp_path, TORCHRUN))
    assert [(each["process"], each["role"]) for each in summary["workers"]] == [
        (process, role) for process in (0, 1) for role in ("target", "drafter")
    ]
    assert_same_figures(out, tmp_path)


def by_hand(settings, folders):
    """A process for each folder, as a launcher on several machines would start them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    shared = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port)}
    return [start(settings, out, env=shared | {"RANK": str(rank)}) for rank, out in enumerate(folders)]


def test_processes_must_share_the_folder(settings, tmp_path):
    first, second = by_hand(settings, [tmp_path / "here", tmp_path / "there"])
    assert "Every machine must reach the same --out" in finish(second, status=2)
    finish(first, status=2)


def test_an_error_ends_the_threads_that_could_abort_pythons_exit(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ZeroDivisionError), join_cluster(stall_timeout=1) as cluster:
        messages = weakref.ref(cluster.messages)
        raise ZeroDivisionError
    freed = messages() is None
    torch.distributed.destroy_process_group()
    assert freed


def test_a_dead_process_ends_the_others_with_a_message(settings, tmp_path):
    first, second = by_hand(settings | {"steps": 10**6}, [tmp_path, tmp_path])
    assert await_step(first, tmp_path, 2)
    second.send_signal(signal.SIGKILL)
    second.communicate()
    assert "Lost contact with another process" in finish(first, status=2)


def test_workers_that_train_apart_meet_and_learn(settings, tmp_path):
    apart = (
        settings | cpus(1, 2) | {"accumulate": 2, "sync_every": 4, "steps": 30, "save_every": 2, "keep_checkpoints": 2}
    )
    blockdraft.train(out=tmp_path / "apart", **apart)
    blockdraft.train(out=tmp_path / "together", **apart | {"sync_every": 1})
    own, together = losses(tmp_path / "apart"), losses(tmp_path / "together")
    assert own[0] == pytest.approx(together[0], rel=1e-5)
    assert own[1:] != pytest.approx(together[1:], rel=1e-4)
    assert sum(own[-5:]) < sum(own[:5])
    for folder in sorted((tmp_path / "apart/checkpoints").iterdir())[-2:]:  # not that before the decay
        first, second = (load_file(path) for path in sorted(folder.iterdir()))
        assert torch.equal(first["master.1"], second["master.1"])
        assert not torch.equal(first["mean.1"], second["mean.1"])


SLOW_LEADER = """
import json, os, sys, time
import blockdraft
from blockdraft.training import running

def slowly(*arguments, prepare=running.training_rows):
    time.sleep(40 if os.environ["RANK"] == "0" else 0)
    return prepare(*arguments)

running.training_rows = slowly
blockdraft.train(**json.loads(sys.argv[1]))
"""


@pytest.mark.long
def test_no_timeout_runs_while_the_first_process_prepares_the_data(settings, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_LEADER)
    keywords = json.dumps(settings | {"out": tmp_path / "run", "stall_timeout": 20}, default=str)
    subprocess.run([sys.executable, *TORCHRUN, tmp_path / "slow.py", keywords], check=True)
    assert len(losses(tmp_path / "run")) == settings["steps"]


def test_micro_batches_with_no_anchor(settings, tmp_path):
    """Rows past the first 2^22 tokens are not checked at the start."""
    masks = [[0] + [1] * 2**22, *([0] * (30 - n) + [1] * n for n in (0, 1, 0, 1, 2))]
    table = pa.table({"input_ids": [[5] * len(mask) for mask in masks], "loss_mask": masks})
    with pa.ipc.new_stream(tmp_path / "rows.arrow", table.schema) as file:
        file.write_table(table)
    chosen = settings | {"data": tmp_path / "rows.arrow", "batch_tokens": 32, "accumulate": 2, "held_out": 0}
    chosen |= {"max_length": 32}  # or the first row would be trained whole
    summary = finish(start(chosen, tmp_path / "processes", TORCHRUN))
    assert (summary["steps"], summary["skipped_steps"], summary["data"]["rows"]) == (8, 0, 6)
    blockdraft.train(out=tmp_path / "alone", **chosen)
    assert losses(tmp_path / "processes") == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)


def test_the_disk_holds_a_whole_state_for_each_worker_that_trains_apart(target):
    def disk(drafters, sync_every):
        return blockdraft.plan(target, accumulate=4, sync_every=sync_every, **cpus(1, drafters))["disk_gib"]

    assert disk(4, 1) == disk(1, 1)
    assert 3.5 * disk(1, 1) < disk(4, 2) < 4 * disk(1, 1)
