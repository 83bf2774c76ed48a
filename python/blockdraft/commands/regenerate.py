from blockdraft.commands.flags import JsonFlag, TargetFlag, print_result
from blockdraft.commands.prepare import OutFlag, ShowFlag
from blockdraft.console import ProgressBar
from blockdraft.hub import model_folder
from blockdraft.settings import Compute, DataSettings, ReplySettings


def run(
    target: TargetFlag,
    out: OutFlag,
    data: DataSettings,
    replies: ReplySettings,
    compute: Compute,
    show: ShowFlag = 0,
    as_json: JsonFlag = False,
) -> None:
    """Have the target write every reply of the data, as token rows. Run again, it resumes."""
    from blockdraft.data.building import Builder
    from blockdraft.data.output import show_rows, write_rows
    from blockdraft.data.replies import ReplyWriter
    from blockdraft.data.tokenizer import Tokenizer

    tokenizer = Tokenizer(model_folder(target, weights=not replies.server), data)
    with ProgressBar() as progress:
        writer = ReplyWriter(tokenizer, replies, compute, progress, has_weights=not replies.server)
        builder = Builder(tokenizer, data, progress, writer, replies.share_to_regenerate(1), compute.seed)
        result, text = write_rows(builder, out, "regenerate")
    show_rows(out, show, tokenizer, as_json=as_json)
    print_result(result, text, as_json)
