"""Which GPUs each process takes under torchrun, which gives all of them the same flags."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.settings.schema import Names
from blockdraft.training.cluster import Cluster
from blockdraft.training.job import Job


def gpu_ids(names: Sequence[str]) -> list[str]:
    """Host names and device numbers can be the same in two containers that have different GPUs."""
    gpus = [stage for name in names if name.startswith("cuda") for stage in engine.stage_devices(name)]
    return [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in gpus]


def own_share(flag: str, names: Sequence[str], cluster: Cluster) -> list[str]:
    """Processes that name the same GPUs take equal shares of them, in order. Every process must make this call."""
    own = gpu_ids(names)
    sharing = [rank for rank, each in enumerate(cluster.gather(own)) if each == own]
    if not own:
        return list(names)
    count, left = divmod(len(names), len(sharing))
    if left:
        raise UserError(
            f"{len(sharing)} processes on this machine were given {flag} {','.join(names)}, and each needs GPUs of its "
            f"own. Leave it out, or list a multiple of {len(sharing)} entries, of which each process takes a share."
        )
    return list(names[sharing.index(cluster.rank) * count :][:count])


def _entries(names: Names | None) -> list[str]:
    return names.replace(",", " ").split() if isinstance(names, str) else list(names or ())


def on_own_devices(job: Job, cluster: Cluster) -> Job:
    """A process that names no device has its share of the GPUs planned, or takes that of its local rank."""
    if cluster.local_rank is None:
        return job
    device, settings = job.compute.device, job.settings
    targets, drafters = _entries(settings.target_devices), _entries(settings.drafter_devices)
    has_several = cluster.local_size and engine.gpu_count() >= 2 * cluster.local_size
    if device == "cuda" or (engine.gpu_count() and not (device or targets or drafters or has_several)):
        device = f"cuda:{cluster.local_rank}"

    # Only drafter workers must not meet on a GPU, since they are the ones that NCCL joins.
    own_share("--device", [device] if device and not drafters else [], cluster)
    if own := own_share("--drafter-devices", drafters, cluster):
        settings = replace(settings, drafter_devices=own)
    divides_targets = len(own) < len(drafters) or not (drafters or device)
    if own := own_share("--target-devices", targets if divides_targets else [], cluster):
        settings = replace(settings, target_devices=own)
    return replace(job, compute=replace(job.compute, device=device), settings=settings)
