"""A job from prompts is struck by random faults, and still ends with the unbroken job's drafters."""

import itertools
import os
import random
import resource
import shutil
import signal
import time
from contextlib import suppress

import pytest
from forked import Forked
from mock_server import MockServer
from runs import assert_same_state, flags, metrics, write_lines

FAULTS_IN_A_SEED = 5
STEPS = 40


def interrupt_under_closed_pipes(process, cache, draw):
    process.close_output()
    os.kill(process.pid, signal.SIGINT)


def fill_disk(process, cache, draw):
    """A limit on the size of files stands in for a full disk."""
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (draw.choice([0, 1_000, 50_000]), resource.RLIM_INFINITY))


def damage_cache(process, cache, draw):
    with suppress(FileNotFoundError, ValueError):  # the job has just moved or emptied the file
        if files := sorted(path for path in cache.rglob("*") if path.is_file() and path.stat().st_size):
            path = draw.choice(files)
            content = bytearray(path.read_bytes())
            content[draw.randrange(len(content))] ^= 1
            path.write_bytes(content[: draw.choice([len(content), len(content) // 2])])


def delete_cache(process, cache, draw):
    shutil.rmtree(cache, ignore_errors=True)


def after_kill(fault):
    def strike(process, cache, draw):
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
        fault(process, cache, draw)

    return strike


FAULTS = {
    "kill": lambda process, cache, draw: os.kill(process.pid, signal.SIGKILL),
    "hang-up": lambda process, cache, draw: os.kill(process.pid, signal.SIGHUP),
    "closed pipes and Ctrl-C": interrupt_under_closed_pipes,
    "closed pipes": lambda process, cache, draw: process.close_output(),
    "full disk": fill_disk,
    "deleted cache": delete_cache,
    "damaged cache": damage_cache,
    "kill and deleted cache": after_kill(delete_cache),
    "kill and damaged cache": after_kill(damage_cache),
}


STAGES = ("start", "replies", "rows", "training", "end")


def sizes(cache, pattern):
    with suppress(FileNotFoundError):
        return {path: path.stat().st_size for path in cache.rglob(pattern) if path.stat().st_size}


class Attempt:
    """One start of the job, in a folder that earlier ones have used."""

    def __init__(self, job, folder):
        self._cache, self._out = folder / "cache", folder / "run"
        self._journals, self._rows = sizes(self._cache, "*.journal"), sizes(self._cache, "data-*.arrow")
        self.process = train(job, folder)

    def stage(self):
        if "epochs of" in self.process.output:
            return "end" if any(line["step"] == STEPS for line in metrics(self._out)) else "training"
        if " tokens, " in self.process.output or sizes(self._cache, "data-*.arrow") != self._rows:
            return "rows"
        return "replies" if sizes(self._cache, "*.journal") != self._journals else "start"


@pytest.fixture
def unreliable_server():
    """It never answers the same twice, and fails one request in eight."""
    draw = random.Random(0)
    server = MockServer("vllm", lambda prompt: [draw.randrange(3, 250) for _ in range(12)], lambda ids: "")
    server.fault = lambda prompt: draw.choice([(500, {}), (200, b"{"), *[None] * 14])
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def job(settings, tmp_path_factory):
    prompts = [{"input_ids": [3 + n, 4, 5 + n % 7]} for n in range(60)]
    data = write_lines(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", prompts)
    return settings | {"data": data, "steps": STEPS, "accumulate": 1, "save_every": 7, "eval_every": 10}


def train(job, folder):
    folder.mkdir(exist_ok=True)
    return Forked(
        "train", *flags(job | {"cache_dir": folder / "cache", "out": folder / "run"}), errors=folder / "errors"
    )


def finished(job, folder):
    process = train(job, folder)
    assert process.wait() == 0, process.output
    return folder / "run"


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    return finished(job, tmp_path_factory.mktemp("unbroken"))


def strike(job, folder, stage, draw):
    """Returns False if the job ended before the fault came."""
    attempt, fault = Attempt(job, folder), draw.choice(list(FAULTS))
    process, cache = attempt.process, folder / "cache"
    while process.poll() is None and STAGES.index(attempt.stage()) < STAGES.index(stage):
        time.sleep(0.002)
    time.sleep(draw.choice([0.01, 0.1, 0.3]) * draw.random())
    struck, stage = process.poll() is None, attempt.stage()
    if struck:
        with suppress(ProcessLookupError):
            FAULTS[fault](process, cache, draw)
    status = process.wait()
    print(f"{fault if struck else 'nothing'} at the {stage}: status {status}\n{process.output}")
    assert not (folder / "errors").exists(), (folder / "errors").read_text()
    assert "Traceback" not in process.output
    assert status == 0 or (struck and fault != "closed pipes")
    assert status in (0, 2, 128 + signal.SIGHUP, 128 + signal.SIGINT, -signal.SIGHUP, -signal.SIGKILL)
    return struck


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 200))])
def test_a_job_ends_as_if_nothing_had_happened(job, unbroken, unreliable_server, tmp_path, seed):
    draw, asks_server = random.Random(seed), seed % 2 == 1
    server = {"server": unreliable_server.url, "server_requests": 2, "server_retries": 0} if asks_server else {}
    stages = sorted(draw.choices(STAGES, [1, 2, 1, 3, 1], k=FAULTS_IN_A_SEED), key=STAGES.index)
    for number in itertools.count():
        # A job may finish despite a fault, and the remaining faults then go to a new one.
        folder = tmp_path / str(number)
        while stages and not (folder / "run/drafter").exists():
            if strike(job | server, folder, stages[0], draw):
                stages.pop(0)
        out, expected = finished(job | server, folder), unbroken
        if asks_server:  # the same replies, with no fault
            [rows] = (path.parent for path in out.glob("rows/*/blockdraft.json"))
            expected = finished(job | {"data": rows}, folder / "unbroken")
        assert_same_state(expected, out)
        assert (out / "best/model.safetensors").read_bytes() == (expected / "best/model.safetensors").read_bytes()
        if not stages:
            break
