"""The installed CMake package, through the example and through programs written for each release."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from release_probes import read_rows, run_command, step_metrics

# Another checkout can be named, to try a new program in programs/ on the release that it is written for.
CHECKOUT = Path(os.environ.get("BLOCKDRAFT_CHECKOUT", Path(__file__).parents[2])).resolve()
SETTINGS = {"target": "target", "device": "cpu", "layers": 1, "batch_tokens": 64, "steps": 4, "mask_token_id": 31}
# The command has better defaults for new runs than the engine, whose defaults never change.
ENGINES_DEFAULTS = "--optimizer adamw --schedule cosine --no-scale-features --head-samples 0"

pytestmark = pytest.mark.skipif(
    not (CHECKOUT / "build/libblockdraft_engine.a").exists(), reason="needs the engine built in build/"
)


def run(*words):
    tools = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}  # cmake and ninja
    ended = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=os.environ | tools)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", CHECKOUT / "build", "--prefix", folder, "--component", "cpp")
    return folder


def build(source, prefix):
    run("cmake", "-S", source, "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "build")


def write_inputs():
    Path("settings.json").write_text(json.dumps(SETTINGS | {"out": "cpp"}))
    rows = ({column: row[column] for column in ("input_ids", "loss_mask")} for row in read_rows("rows"))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def losses_of_the_command():
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SETTINGS.items())
    run_command(f"train {flags} {ENGINES_DEFAULTS} --data rows.jsonl --out python")
    return pytest.approx(step_metrics("python", "loss"), rel=1e-5)


@pytest.mark.parametrize("release", ["323cf19"])  # only for its target and rows
def test_the_example_trains_as_the_command_does(recorded, prefix):
    build(CHECKOUT / "examples/cpp", prefix)
    write_inputs()
    assert json.loads(run("build/train_from_rows", "settings.json", "rows.jsonl"))["steps"] == SETTINGS["steps"]
    assert Path("cpp/drafter/model.safetensors").exists()
    assert step_metrics("cpp", "loss") == losses_of_the_command()


def test_a_program_written_for_the_release_builds_and_runs(release, recorded, prefix):
    build(Path(__file__).parent / "programs" / release, prefix)
    write_inputs()
    run("build/train", "settings.json", "rows.jsonl")
    assert step_metrics("cpp", "loss") == losses_of_the_command()

    prompts, replies = [], []
    for row in read_rows("finished-replies")[:4]:
        start = row["loss_mask"].index(1)
        prompts.append(row["input_ids"][:start])
        replies.append(row["input_ids"][start:])
    assert json.loads(run("build/replies", "target", json.dumps(prompts))) == replies

    decoded = json.loads(run("build/decode", "target", "drafters/dflash-hf", json.dumps(prompts[0])))
    assert decoded["plain"] == {"tokens": replies[0], "rounds": [1] * (len(replies[0]) - 1)}
    command = f"generate --target target --drafter drafters/dflash-hf --tokens {','.join(map(str, prompts[0]))}"
    for method, budget in (("chain", 0), ("tree", 7)):
        rounds = run_command(f"{command} --tree-budget {budget} --device cpu")["round_lengths"]
        assert decoded[method] == {"tokens": replies[0], "rounds": rounds}
