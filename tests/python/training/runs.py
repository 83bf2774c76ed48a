"""Starting runs, and reading what they leave."""

import json
import random
import subprocess
import sys
import time

import torch
from blockdraft.cli import build_app
from safetensors.torch import load_file
from typer.testing import CliRunner


def write_rows(path, count=40, lengths=(6, 40), seed=0):
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        length = draw.randint(*lengths)
        prompt = max(1, length // 3)
        ids = [draw.randrange(3, 250) for _ in range(length)]
        rows.append({"input_ids": ids, "loss_mask": [0] * prompt + [1] * (length - prompt)})
    return write_lines(path, rows)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flags(settings):
    def words(name, value):
        if isinstance(value, bool):
            return [f"--{name}" if value else f"--no-{name}"]
        return [f"--{name}", str(value)]

    return [word for name, value in settings.items() for word in words(name.replace("_", "-"), value)]


def command(*words):
    """Runs the command line in this process."""
    return CliRunner().invoke(build_app(words[:1]), [str(word) for word in words], catch_exceptions=False)


def start(settings, out, launcher=(), **options):
    words = [sys.executable, *launcher, "-m", "blockdraft", "train", *flags(settings), "--out", str(out), "--json"]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process, status=0):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return json.loads(output) if output else errors


def await_step(process, out, step):
    """Returns False if the run ended first."""
    while max((line["step"] for line in metrics(out)), default=-1) < step:
        if process.poll() is not None:
            return False
        time.sleep(0.02)
    return True


def kill_at_random(settings, out, kills):
    """Each kill comes a random time after a new step, and every step saves."""
    draw = random.Random(0)
    for kill in range(kills):
        process = start(settings | {"save_every": 1}, out)
        reached = max((line["step"] for line in metrics(out)), default=0)
        assert await_step(process, out, reached + draw.randint(1, 3)), f"The run ended after {kill} kills"
        time.sleep(draw.uniform(0, 0.03))
        process.kill()
        process.communicate()


def metrics(out):
    path = out / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def losses(out):
    return [line["loss"] for line in metrics(out) if "loss" in line]


def checkpoints(out):
    return sorted((out / "checkpoints").glob("step-*"))


def assert_same_state(first, second):
    """Master weights and moments in fp32, the exported weights, and the log."""
    files = [
        [*sorted(checkpoints(out)[-1].glob("*.safetensors")), out / "drafter/model.safetensors"]
        for out in (first, second)
    ]
    for one, other in zip(*files, strict=True):
        torch.testing.assert_close(load_file(one), load_file(other), rtol=0, atol=0)
    assert losses(first) == losses(second)
    assert [line["step"] for line in metrics(second) if "loss" in line] == list(range(1, len(losses(first)) + 1))
