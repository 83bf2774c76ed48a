"""One run from start to end: plan, data, the engine's training, and what is written beside its drafter."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import yaml

from blockdraft.console import ProgressBar, say, warn
from blockdraft.data.chunks import Chunk
from blockdraft.data.occurrences import Occurrences
from blockdraft.data.storage.run_checksums import FileChecksums
from blockdraft.data.storage.run_rows import RunRows
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.data.training import TrainingRows, evaluation_prompts, training_rows
from blockdraft.embedding import Embedding
from blockdraft.engine import engine
from blockdraft.export import check_drafter, write_model_card
from blockdraft.export.card import CARD, read_figures
from blockdraft.feature_server.client import Client
from blockdraft.hub import model_folder, vocabulary_folder
from blockdraft.mask_token import MaskCandidates, MaskFindings
from blockdraft.report import write_report
from blockdraft.report.trackers import track
from blockdraft.settings.schema import require_representable
from blockdraft.training.cluster import Cluster, join_cluster
from blockdraft.training.initial import initial_drafter, warn_of_unknown_prompts
from blockdraft.training.job import Job
from blockdraft.training.observer import Json, Observer
from blockdraft.training.planning import describe_devices
from blockdraft.training.rank_devices import on_own_devices
from blockdraft.training.trained_prompts import record_split


class Interrupted(KeyboardInterrupt):
    """A signal ended the run, which saved a checkpoint first."""

    def __init__(self, summary: Json, signal: int | None) -> None:
        super().__init__(f"Stopped after step {summary['steps']:,}. Run the same command to resume.")
        self.summary, self.signal = summary, signal


def run_job(
    job: Job, out: Path, on_metrics: Callable[[Json], None] | None = None, *, on_stuck: Callable[[str], None] = warn
) -> Json:
    """In every process of a cluster it returns the same summary, with its own `rank` and `stage_seconds`."""
    out = out.expanduser()
    require_representable("out", out)
    with join_cluster(job.settings.stall_timeout) as cluster, ExitStack() as cleanup:
        init = cleanup.enter_context(initial_drafter(job, out, cluster))
        given_init, job = job.settings.init, job.starting_from(init).completed(out)
        if job.settings.extend:
            if cluster.leads:
                record_split(out, job)
            cluster.gather()
        placed = on_own_devices(job, cluster)
        servers = None
        if job.is_served:
            servers = cleanup.enter_context(closing(Client(job.features, job.replies, job.settings.stall_timeout)))
        trainer = engine.Trainer(placed.for_engine() | {"out": str(out)}, cluster, servers)
        cleanup.callback(trainer.release)
        resumes = bool(engine.recorded_identity(out))
        if cluster.leads:
            say(describe_devices(trainer.plan))
            for warning in trainer.plan["warnings"]:
                warn(warning)
            if given_init and not resumes and job.settings.held_out and not job.evaluation.eval_data:
                warn_of_unknown_prompts(given_init)
        if servers:
            servers.connect()
            _check_feature_servers(job, trainer, cluster)

        tracker = cleanup.enter_context(track(out, job.tracking))

        def log(line: Json) -> None:
            tracker(line)
            if on_metrics:
                on_metrics(line)

        run_rows = RunRows(out, resumes=resumes)

        def on_start(summary: Json) -> None:
            _write_config(job, given_init, out, summary["settings"])
            run_rows.save()
            checksums.start()

        with ProgressBar() as progress:
            observer = Observer(progress, cleanup, on_start, log, on_stuck)
            began = time.monotonic()
            rows, prompts, replies = _training_data(placed, trainer.plan, cluster, progress, run_rows)
            chunks = rows.chunks
            checksums = cleanup.enter_context(closing(FileChecksums(chunks, out, records=cluster.leads)))
            if resumes:
                checksums.require_as_recorded(extends=job.settings.extend)
            checksums.hash_the_start()
            if not cluster.leads:  # the engine calls `on_start` only in the first process
                checksums.start()
            mask = cluster.gather(_survey_mask(job, trainer.mask_token, chunks, prompts) if cluster.leads else None)[0]
            trainer.set_mask_token(mask["token"])
            prepared = time.monotonic()
            on_best = partial(_write_best_card, job, mask)
            summary = trainer.run(chunks, prompts, replies, observer, on_best, rows.targets, job.data.max_length)
            summary |= {"rank": cluster.rank, "mask_token": mask}
        summary["stage_seconds"] = {
            "data": prepared - began,
            "replies": rows.reply_seconds,  # a part of "data"
            "start": observer.started - prepared,
            "training": time.monotonic() - observer.started,
        }
        if cluster.leads:
            _write_results(job, out, summary)
    if not summary["finished"]:
        raise Interrupted(summary, observer.signal)
    return summary


def _check_feature_servers(job: Job, trainer: engine.Trainer, cluster: Cluster) -> None:
    """Each machine checks its own, and compares their states with those of the first machine's."""

    def check(first_sample: list[float] | None) -> list[float]:
        vocabulary_folder(job.target)
        findings = trainer.check_feature_servers(first_sample)
        for warning in findings["warnings"]:
            warn(warning)
        return list(findings["sample"])

    first_sample = cluster.gather(check(None) if cluster.leads else None)[0]
    if not cluster.leads and cluster.local_rank == 0:
        check(first_sample)


def _training_data(
    job: Job, plan: Json, cluster: Cluster, progress: ProgressBar, run_rows: RunRows
) -> tuple[TrainingRows, list[list[int]], Json]:
    """The first process fetches the weights, and the others then find them in the cache."""
    if not cluster.leads:
        cluster.gather()
    target = vocabulary_folder(job.target) if job.is_served else model_folder(job.target)
    drafter = model_folder(job.settings.init) if job.settings.init else None
    prompts = []
    if job.evaluation.eval_data:
        prompts = evaluation_prompts(target, job.eval_data, job.prompts_per_eval_source, run_rows)
    if cluster.leads:
        cluster.gather()
    compute = replace(job.compute, precision=job.settings.target_precision or job.compute.precision)
    writers, layers = plan["writers"], {each["devices"]: each["layers"] for each in plan["cut_targets"]}
    rows = training_rows(
        target, job.data, job.reply_writers, compute, progress, run_rows, writers, cluster, drafter, layers
    )
    if cluster.leads:
        for source in rows.sources:
            say(str(source))
    replies = job.replies.for_engine(Tokenizer(target, job.data).stop_tokens, job.compute.seed)
    return rows, prompts, replies


def _survey_mask(job: Job, token: int, chunks: list[Chunk], prompts: list[list[int]]) -> Json:
    """The run's MaskFindings. `token` stays if it was given or recorded, or is that of --init."""
    target = model_folder(job.target, weights=False)
    if not (embedding := Embedding.find(target)):
        return asdict(MaskFindings(token))
    config = engine.target_info(target)
    seen = Occurrences(config["vocabulary"])
    seen.add_chunks(chunks)
    seen.add([each for prompt in prompts for each in prompt])
    candidates = MaskCandidates(Tokenizer(target, job.data), config["named_tokens"], embedding, seen)
    if job.settings.mask_token_id is None and not job.settings.init and (chosen := candidates.choose()) is not None:
        token = chosen
    findings = candidates.findings(token)
    for fault in findings.faults():
        warn(fault)
    return asdict(findings)


def _write_config(job: Job, init: str | None, out: Path, resolved: Json) -> None:
    """`init` is what the user named, and not the run's copy of it."""
    given = job.flags() | {"init": init and str(init)}
    flags = given | resolved | {name: given[name] for name in ("target", "init", "device")}
    if job.settings.window and not resolved["window"]:
        warn("--window has no effect, because every layer is one of --full-layers, which by default has the last.")
    elif not resolved["window"] and job.settings.causal == "sliding":
        warn("--causal sliding has no effect, because no layer slides. Give a --window.")
    staged = out / "config.yaml.partial"
    staged.write_text(yaml.safe_dump(flags, default_flow_style=None, allow_unicode=True), encoding="utf-8")
    staged.replace(out / "config.yaml")


def _write_best_card(job: Job, mask: Json, folder: str, figures: Json) -> None:
    write_model_card(Path(folder), job.target, figures | {"mask_token": mask, "temperature": job.replies.temperature})


def _has_its_card(summary: Json) -> bool:
    """Whether the drafter is as it was, and has a card that tells of no other step. The user may have edited that."""
    folder, steps = Path(summary["drafter"]), summary["steps"]
    is_written = (folder / CARD).is_file() and (folder / CARD).stat().st_size > 0
    return bool(is_written and summary["resumed_from"] == steps == read_figures(folder).get("steps", steps))


def _keep_earlier_card(out: Path, summary: Json) -> None:
    """A run that has gone on gets a new card, and the user may have edited the one before."""
    card = Path(summary["drafter"], CARD)
    if card.is_file() and card.stat().st_size > 0:
        kept = card.replace(out / f"card-before-step-{summary['steps']}.md")
        say(f"The drafter has a new model card. The earlier one, with any edits, is {kept}.")


def _write_results(job: Job, out: Path, summary: Json) -> None:
    if summary["finished"]:
        if not _has_its_card(summary):
            _keep_earlier_card(out, summary)
            write_model_card(Path(summary["drafter"]), job.target, summary)
        summary["problems"] = check_drafter(job.target, summary["drafter"])
        for problem in summary["problems"]:
            warn(problem)
    write_report(out)
