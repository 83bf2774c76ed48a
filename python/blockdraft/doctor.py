"""Has the engine test the machine, and words the results for a bug report."""

import os
import platform
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from blockdraft.console import ProgressBar
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.training.cluster import Cluster, join_cluster

Json = dict[str, Any]

_STALL_SECONDS = 120
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
# Named one by one, because the rest of the environment may hold secrets.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_IB_DISABLE",
    "NCCL_SOCKET_IFNAME",
    "GLOO_SOCKET_IFNAME",
)


class _Deadline:
    """Shows the task that is running. Nothing can interrupt one that hangs, so `on_stuck` is told its name."""

    def __init__(self, bar: ProgressBar, on_stuck: Callable[[str], object]) -> None:
        self._bar, self._on_stuck = bar, on_stuck
        self._timer: threading.Timer | None = None

    def __call__(self, task: str, done: int = 0, total: int = 1) -> None:
        self.close()
        self._bar(task, done, total)
        message = f"The check of {task} has hung for {_STALL_SECONDS} s. The checks after it were not run."
        self._timer = threading.Timer(_STALL_SECONDS, self._on_stuck, [message])
        self._timer.start()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()


def examine(device: str | None, folder: Path, cache: Path, on_stuck: Callable[[str], object]) -> Json | None:
    """Under torchrun only the first process gets the report, which covers all of them."""
    if not folder.is_dir():
        raise UserError(f"--out {folder} is not a folder.")
    began = time.monotonic()
    with join_cluster(_STALL_SECONDS) as cluster, ProgressBar() as bar, closing(_Deadline(bar, on_stuck)) as begin:
        checks = [] if device else _unusable_gpus()
        devices = []
        for name in _devices_to_test(device, cluster):
            begin(name)
            try:
                devices.append(engine.describe_device(name))
            except RuntimeError as error:  # as when another process has the card to itself
                checks.append(_failure(f"device {name}", str(error)))
        if devices:
            # Processes share their machine's cache, and on the CPU they slow each other down.
            names = [each["device"] for each in devices]
            checks += engine.check_machine(names, folder, None if cluster.process_group else cache, begin)
        if cluster.process_group:
            checks += _check_processes(devices, checks, cluster, begin)
            devices = _of_all_processes(devices, cluster, ["device"])
            checks = _of_all_processes(checks, cluster, ["name", "group"])
    if not cluster.leads:
        return None
    return {"system": _system(), "devices": devices, "checks": checks, "seconds": time.monotonic() - began}


def _check_processes(devices: list[Json], own_checks: list[Json], cluster: Cluster, begin: _Deadline) -> list[Json]:
    """The processes agree before each step, because one that cannot take part would hang the others."""
    begin.close()  # the others may be slower
    is_sound = all(check["passed"] for check in own_checks if check["name"] not in ("locks", "disk"))
    if not all(cluster.gather(is_sound)):
        return [_failure("exchange between processes", "It was not tried, because a device failed its own checks.")]
    (device,) = devices
    begin("the exchange between processes")
    checks = [engine.check_process_exchange(device["device"], cluster.process_group)]
    if all(cluster.gather(checks[0]["passed"])) and len(set(cluster.gather(device["name"]))) == 1:
        begin("training in all processes")
        checks.append(
            engine.check_process_training(device["device"], cluster.rank, cluster.size, cluster.process_group)
        )
    return checks


def _failure(name: str, detail: str) -> Json:
    return {"name": name, "passed": False, "detail": detail, "group": ""}


def _devices_to_test(device: str | None, cluster: Cluster) -> list[str]:
    if cluster.local_rank is not None and (device == "cuda" or (not device and engine.gpu_count())):
        return [f"cuda:{cluster.local_rank}"]
    if device:
        return [device]
    return [f"cuda:{index}" for index in range(engine.gpu_count())] or ["cpu"]


def _unusable_gpus() -> list[Json]:
    """A failed check if the machine has NVIDIA's driver and hides no GPU, but the engine can use none."""
    if engine.gpu_count() or not _DRIVER_VERSION.exists() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    detail = (
        f"The driver is loaded, but CUDA finds no GPU. Check that nvidia-smi shows CUDA {torch.version.cuda} or newer."
        if engine.built_architectures()
        else "This build is for the CPU only. Install it again, with PyPI's torch and without BLOCKDRAFT_CUDA=OFF."
    )
    return [_failure("GPUs", detail)]


def _of_all_processes(own: list[Json], cluster: Cluster, labels: list[str]) -> list[Json]:
    return [
        entry | {label: f"process {rank}: {entry[label]}" for label in labels if entry[label]}
        for rank, entries in enumerate(cluster.gather(own))
        for entry in entries
    ]


def _system() -> Json:
    return {
        "blockdraft": metadata.version("blockdraft"),
        "kernels": ", ".join(f"sm_{each}" for each in engine.built_architectures()) or "none",
        "torch": torch.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
    } | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _describe_device(device: Json) -> str:
    parts = [device["name"], f"{device['free_gib']:.1f} GiB"]
    if device["capability"]:
        major, minor = divmod(device["driver"] // 10, 100)
        parts[1:] = [f"sm_{device['capability']}", f"{parts[1]} free", f"driver for CUDA {major}.{minor}"]
    return f"{device['device']}: {', '.join(parts)}"


def describe_report(report: Json) -> str:
    """Every failure has a line of its own, as has a check with no group. The rest of a group shares one."""
    checks = report["checks"]
    lines = [f"{name}: {value}" for name, value in report["system"].items()]
    lines += [*map(_describe_device, report["devices"]), ""]
    passes = Counter(check["group"] for check in checks if check["passed"])
    sizes = Counter(check["group"] for check in checks)
    for check in checks:
        group = check["group"]
        if not group or not check["passed"]:
            lines.append(f"{'ok' if check['passed'] else 'FAILED':6} {check['name']}: {check['detail']}")
        elif group in passes:
            lines.append(f"{'ok':6} {group}: {passes.pop(group)} of {sizes[group]}")
    failed = sum(not check["passed"] for check in checks)
    verdict = f"{failed} of {len(checks)} checks failed" if failed else f"All {len(checks)} checks passed"
    return "\n".join([*lines, "", f"{verdict}, in {report['seconds']:.0f} s."])
