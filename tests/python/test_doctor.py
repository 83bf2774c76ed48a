"""`blockdraft doctor`. The C++ tests plant a bad copy and a wrong kernel."""

import json
import queue
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import blockdraft
import pytest
import torch
from blockdraft import doctor
from blockdraft.cli import build_app
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.training.cluster import join_cluster
from blockdraft.training.planning import describe_plan
from devices import NEEDS_GPU
from torchrun import TORCHRUN
from typer.testing import CliRunner


def run_doctor(*words):
    return CliRunner().invoke(build_app(["doctor"]), ["doctor", *map(str, words)], catch_exceptions=False)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
def examined(request, tmp_path_factory):
    out, cache = tmp_path_factory.mktemp("out"), tmp_path_factory.mktemp("cache")
    result = run_doctor("--device", request.param, "--out", out, "--cache-dir", cache, "--json")
    assert result.exit_code == 0, doctor.describe_report(json.loads(result.stdout))
    assert not any(out.iterdir())
    return request.param, json.loads(result.stdout), cache


def test_a_sound_machine_passes(examined):
    device, report, _ = examined
    names = [check["name"] for check in report["checks"] if check["passed"] is True and check["detail"]]
    assert len(set(names)) == len(report["checks"])
    assert {f"swiglu on {device}", f"copy from {device} to {device}", f"training on {device}, {device}"} < set(names)
    assert {"exchange between threads", "locks", "disk"} < set(names)
    assert f"All {len(names)} checks passed" in doctor.describe_report(report)


def test_every_op_that_has_a_kernel_is_run(examined):
    sources = (Path(__file__).parents[2] / "src/ops").rglob("*.cpp")
    ops = {op for source in sources for op in re.findall(r'fuses\("([^"]+)"', source.read_text())}
    reached = {op for check in examined[1]["checks"] for op in re.findall(r"; ([^:]+): ", check["detail"])}
    if examined[0] == "cpu" or torch.cuda.get_device_capability() != (9, 0):
        ops -= {"gated_linear", "head_gemm"}  # elsewhere each is two other ops
    assert len(ops) > 20 and ops <= reached


def test_the_plan_uses_the_measured_rates(examined, target, tmp_path):
    device, _, cache = examined
    rates = json.loads((cache / "rates-v1.json").read_text())
    halved = {kind: {name: rate / 2 for name, rate in each.items()} for kind, each in rates.items()}
    (tmp_path / "rates-v1.json").write_text(json.dumps(halved))
    measured, slower = (blockdraft.plan(target, device=device, cache_dir=each) for each in (cache, tmp_path))
    assert slower["step_seconds"] > measured["step_seconds"]


def test_the_plan_says_where_its_rates_come_from(examined, target, tmp_path):
    device, _, cache = examined
    plans = [blockdraft.plan(target, device=device, cache_dir=each) for each in (cache, tmp_path)]
    plans.append(blockdraft.plan(target, gpus="1xH200", cache_dir=cache))
    assert [plan["devices"][0]["rates_measured"] for plan in plans] == [True, False, False]
    assert ["`doctor` measured" in describe_plan(plan) for plan in plans] == [True, False, False]
    assert ["data sheets" in describe_plan(plan) for plan in plans] == [False, True, True]


def test_a_failure_has_its_own_line_and_exits_1(monkeypatch, tmp_path):
    checks = [
        {"name": f"{op} on cpu", "passed": op != "swiglu", "detail": "its detail", "group": "ops on cpu"}
        for op in ("linear", "swiglu", "head")
    ]
    monkeypatch.setattr(engine, "check_machine", lambda *_: checks)
    monkeypatch.setenv("HF_TOKEN", "a secret")
    result = run_doctor("--device", "cpu", "--out", tmp_path)
    assert result.exit_code == 1 and "a secret" not in result.stdout
    assert "ok     ops on cpu: 2 of 3\nFAILED swiglu on cpu: its detail\n\n1 of 3 checks failed" in result.stdout


def test_a_driver_without_a_usable_gpu_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "check_machine", lambda *_: [])
    monkeypatch.setattr(engine, "gpu_count", lambda: 0)
    monkeypatch.setattr(doctor, "_DRIVER_VERSION", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "FAILED GPUs: " in run_doctor("--out", tmp_path).stdout
    assert run_doctor("--out", tmp_path, "--device", "cpu").exit_code == 0


def test_a_card_that_cannot_be_opened_fails_by_name_and_the_others_are_tested(monkeypatch, tmp_path):
    def describe(name):
        if name == "cuda:0":
            raise RuntimeError("uncorrectable ECC error")
        return {"device": name}

    monkeypatch.setattr(engine, "gpu_count", lambda: 2)
    monkeypatch.setattr(engine, "describe_device", describe)
    monkeypatch.setattr(engine, "check_machine", lambda names, *_: [{"name": each, "passed": True} for each in names])
    failed, passed = doctor.examine(None, tmp_path, tmp_path, pytest.fail)["checks"]
    assert (failed["name"], failed["passed"], failed["detail"]) == ("device cuda:0", False, "uncorrectable ECC error")
    assert passed["name"] == "cuda:1"


def test_a_check_that_hangs_is_named(monkeypatch, tmp_path):
    messages = queue.Queue()

    def hang(_names, _folder, _cache, progress):
        monkeypatch.setattr(doctor, "_STALL_SECONDS", 0)
        progress("swiglu on cpu", 0, 1)
        return [messages.get(timeout=60)]

    monkeypatch.setattr(engine, "check_machine", hang)
    (message,) = doctor.examine("cpu", tmp_path, tmp_path, messages.put)["checks"]
    assert "swiglu on cpu has hung" in message


def test_no_process_starts_the_exchange_if_one_has_a_faulty_device(monkeypatch, tmp_path):
    """This is the sound one of two."""
    cluster = SimpleNamespace(local_rank=0, process_group="absent", leads=True)
    cluster.gather = lambda own: [own, False] if own is True else [own]
    monkeypatch.setattr(doctor, "join_cluster", lambda _: nullcontext(cluster))
    monkeypatch.setattr(engine, "check_machine", lambda *_: [])
    (check,) = doctor.examine("cpu", tmp_path, tmp_path, pytest.fail)["checks"]
    assert not check["passed"] and "not tried" in check["detail"]


@pytest.mark.parametrize(("words", "cause"), [(["--out", "absent"], "not a folder"), (["--device", "tpu"], "Unknown")])
def test_bad_flags_are_refused(words, cause):
    with pytest.raises(UserError, match=cause):
        run_doctor(*words)


def test_processes_exchange_and_train_together(tmp_path):
    words = ["-m", "blockdraft", "doctor", "--device", "cpu", "--out", str(tmp_path), "--json"]
    result = subprocess.run([sys.executable, *TORCHRUN, *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    names = {check["name"] for check in json.loads(result.stdout)["checks"]}
    for rank in (0, 1):
        assert f"process {rank}: exchange between processes, by Gloo" in names
        assert f"process {rank}: training in all processes" in names


def test_processes_that_cannot_connect_are_told_of_the_interface(monkeypatch):
    launch = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (launch | {"GLOO_SOCKET_IFNAME": "absent0"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"(?s)Set GLOO_SOCKET_IFNAME.*absent0"), join_cluster(stall_timeout=1):
        pass
