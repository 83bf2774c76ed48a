"""A job from prompts is struck by random faults, and still ends with the unbroken job's drafters."""

import random
import resource
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import pytest
from runs import assert_same_state, finish, start, write_lines

FAULTS_IN_A_JOB = 5


def close_pipes_and_interrupt(process, draw):
    process.stdout.close()
    process.stderr.close()
    process.send_signal(signal.SIGINT)


def fail_writes(process, draw):
    """A limit on the size of files stands in for a full disk."""
    with suppress(ProcessLookupError):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (draw.choice([0, 1_000, 50_000]),) * 2)


WHILE_RUNNING = {
    "kill": lambda process, draw: process.kill(),
    "hang-up": lambda process, draw: process.send_signal(signal.SIGHUP),
    "closed pipes": close_pipes_and_interrupt,
    "failing writes": fail_writes,
}


def damage_a_file(cache, draw):
    if files := sorted(path for path in cache.rglob("*") if path.is_file() and path.stat().st_size):
        path = draw.choice(files)
        content = bytearray(path.read_bytes())
        content[draw.randrange(len(content))] ^= 1
        path.write_bytes(content[: draw.choice([len(content), len(content) // 2])])


BETWEEN_RUNS = {
    "nothing": lambda cache, draw: None,
    "deleted cache": lambda cache, draw: shutil.rmtree(cache, ignore_errors=True),
    "damaged cache": damage_a_file,
}


@pytest.fixture(scope="module")
def job(settings, tmp_path_factory):
    prompts = [{"input_ids": [3 + n, 4, 5 + n % 7]} for n in range(60)]
    data = write_lines(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", prompts)
    return settings | {"data": data, "steps": 60, "save_every": 7, "eval_every": 5}


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    """Its folder, and the seconds that it took."""
    folder, began = tmp_path_factory.mktemp("unbroken"), time.monotonic()
    finish(start(job | {"cache_dir": folder / "cache"}, folder / "run"))
    return folder / "run", time.monotonic() - began


@pytest.mark.long
@pytest.mark.parametrize("seed", range(20))
def test_a_job_ends_as_if_nothing_had_happened(job, unbroken, tmp_path, seed):
    draw, (expected, seconds) = random.Random(seed), unbroken
    cache, out = tmp_path / "cache", tmp_path / "run"
    for _ in range(FAULTS_IN_A_JOB):
        fault, aftermath = draw.choice(list(WHILE_RUNNING)), draw.choice(list(BETWEEN_RUNS))
        delay = draw.uniform(0.1, 0.8) * seconds
        print(f"{fault} after {delay:.2f} s, then {aftermath}")
        with start(job | {"cache_dir": cache}, out) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(delay)
            WHILE_RUNNING[fault](process, draw)
            process.wait(120)
        BETWEEN_RUNS[aftermath](cache, draw)

    finish(start(job | {"cache_dir": cache}, out))
    assert_same_state(expected, out)
    assert (out / "best/model.safetensors").read_bytes() == (expected / "best/model.safetensors").read_bytes()
