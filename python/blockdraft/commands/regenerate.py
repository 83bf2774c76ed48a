from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blockdraft.commands.flags import JsonFlag, TargetFlag, print_result
from blockdraft.commands.prepare import OutFlag, ShowFlag
from blockdraft.console import ProgressBar
from blockdraft.errors import UserError
from blockdraft.hub import model_folder
from blockdraft.settings import Compute, DataSettings, ReplySettings, TrainSettings

if TYPE_CHECKING:
    from blockdraft.training.cluster import Cluster

DevicesFlag = Annotated[
    str | None,
    typer.Option(
        help="One writer for each entry, as cuda:0,cuda:1. cuda:0+cuda:1 cuts one target over both. "
        "Default: --device, or every GPU."
    ),
]


def run(
    target: TargetFlag,
    out: OutFlag,
    data: DataSettings,
    replies: ReplySettings,
    compute: Compute,
    target_devices: DevicesFlag = None,
    drafter: Annotated[
        str | None, typer.Option(help="A drafter, with which the target speculates whenever that is faster.")
    ] = None,
    show: ShowFlag = 0,
    as_json: JsonFlag = False,
) -> None:
    """Have the target write every reply of the data, as token rows. Run again, it resumes."""
    from blockdraft.data.building import Builder
    from blockdraft.data.output import show_rows, write_rows
    from blockdraft.data.tokenizer import Tokenizer
    from blockdraft.data.writing.replies import Replies
    from blockdraft.data.writing.writers import Writers

    if replies.servers and target_devices is not None:
        raise UserError("Replies are written either on --server or on --target-devices. Leave out one of the two.")
    if replies.servers and drafter:
        raise UserError("A --server speculates as it was launched to. Leave out --drafter.")
    tokenizer = Tokenizer(model_folder(target, weights=not replies.servers), data)
    with ExitStack() as cleanup:
        if replies.servers:
            writers = Writers(tokenizer, replies, compute)
        else:
            from blockdraft.drafters import open_drafter
            from blockdraft.engine import engine
            from blockdraft.training.cluster import join_cluster

            cluster = cleanup.enter_context(join_cluster(TrainSettings.stall_timeout))
            devices = _devices(tokenizer.folder, target_devices, compute, cluster)
            folder = cleanup.enter_context(open_drafter(drafter, target)) if drafter else None
            if folder:
                engine.require_drafter_fits(folder, tokenizer.folder)
            writers = Writers(tokenizer, replies, compute, devices, cluster, folder)
            if not cluster.leads:
                writers.follow()
                return
        progress = cleanup.enter_context(ProgressBar())
        written = cleanup.enter_context(closing(Replies(writers, out)))
        builder = Builder(tokenizer, data, progress, written, replies.share_to_regenerate(1), compute.seed)
        result, text = write_rows(builder, out, "regenerate")
    show_rows(out, show, tokenizer, as_json=as_json)
    print_result(result | {"workers": writers.describe()}, text, as_json)


def _devices(target: Path, listed: str | None, compute: Compute, cluster: "Cluster") -> list[str]:
    """Under torchrun, a process that names no particular device takes the GPU of its local rank."""
    from blockdraft.devices import default_devices, listed_devices
    from blockdraft.engine import engine
    from blockdraft.training.rank_devices import own_share

    if listed is not None:
        return own_share("--target-devices", listed_devices(listed), cluster)
    if cluster.local_rank is not None and (compute.device or "cuda") == "cuda" and engine.gpu_count():
        return [f"cuda:{cluster.local_rank}"]
    return default_devices(target, compute)
