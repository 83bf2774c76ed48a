"""The devices that a target decodes on. Where one target is cut over several, their names are joined by +."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.settings import Compute


def listed_devices(listed: str | Sequence[str]) -> list[str]:
    """The entries of --target-devices."""
    names = [name.strip() for name in (listed.split(",") if isinstance(listed, str) else listed)]
    if not names or not all(names):
        raise UserError(
            f"--target-devices takes devices with commas between them, as in cuda:0,cuda:1, not {listed!r}."
        )
    return names


def default_devices(target: Path, compute: Compute) -> list[str]:
    """--device, or else every GPU. A target that fits on none is cut over as few as hold it with its caches."""
    if compute.device or engine.gpu_count() < 2:
        return [compute.device or ("cuda:0" if engine.gpu_count() else "cpu")]
    return engine.writer_devices(target, compute.precision or "")


def backends_of(devices: str, compute: Compute) -> list[engine.Backend]:
    """One for each stage of a target."""
    return [replace(compute, device=name).backend() for name in engine.stage_devices(devices)]


def backends_for_one_target(target: Path, listed: str | Sequence[str] | None, compute: Compute) -> list[engine.Backend]:
    if listed is None:
        return [compute.backend()] if compute.device else backends_of(default_devices(target, compute)[0], compute)
    if compute.device:
        raise UserError("Give either --device or --target-devices.")
    first, *others = listed_devices(listed)
    if others:
        raise UserError("This command runs one target. To cut it, join its devices with +, as in cuda:0+cuda:1.")
    return backends_of(first, compute)
