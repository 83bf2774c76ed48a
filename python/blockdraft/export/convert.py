"""Converts a drafter. The engine writes the z-lab and speculators layouts, and GGUF is made from the z-lab one."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from blockdraft.drafters import open_drafter
from blockdraft.errors import UserError
from blockdraft.export import readers
from blockdraft.export.card import CARD, model_card, read_figures
from blockdraft.export.check import SHORT_WINDOW, edits, misreadings
from blockdraft.export.gguf_file import write_gguf
from blockdraft.export.launch import adapter_notes, launch_lines
from blockdraft.export.stored import Json, Settings, StoredDrafter, Target
from blockdraft.hub import TargetName
from blockdraft.model_files import read_json

# Who must read each format as the drafter was trained.
_READERS: dict[str, dict[str, readers.Reader]] = {
    "hf": {"vLLM": readers.vllm, "SGLang": readers.sglang},
    "speculators": {"vLLM": readers.vllm, "speculators": readers.speculators},
    "gguf": {"llama.cpp": readers.as_exported_gguf},
}
_PLAIN_DRAFTERS = (
    "Every format keeps a drafter that is trained with --causal none, ascending --taps and --rope-scaling none; "
    "`blockdraft train --init` adapts this one."
)
_STAGING_PREFIX = ".blockdraft-export-"


@dataclass(frozen=True)
class Exported:
    path: Path
    card: Path
    launch: dict[str, str]  # a command for each engine that serves it
    warnings: list[str]


def export_drafter(
    drafter: str | Path, target: TargetName, out: str | Path, format: str = "hf", *, overwrite: bool = False
) -> Exported:
    """`out` is a folder, or for GGUF a file. Refuses a drafter whose meaning the format would change."""
    if format not in _READERS:
        raise UserError(f"--format must be one of {', '.join(_READERS)}, not {format}.")
    with open_drafter(drafter, target) as folder:
        return _export(StoredDrafter(folder, Target.find(target)), out, format, overwrite)


def _export(source: StoredDrafter, out: str | Path, format: str, overwrite: bool) -> Exported:
    if foreign := source.foreign_vocabulary():
        raise UserError(
            f"The drafter's {foreign[0]} is not this target's, and an export would swap it for the target's. "
            "Name the target that it was trained for, or adapt it to this one with `blockdraft train --init`."
        )
    if format == "speculators" and source.target.lora and source.target.lora.changes_tables:
        raise UserError(
            "The speculators format takes the embedding and the head from the model that it names, and the adapter "
            "changes them. Merge it with PEFT and name the saved model with --target, or use --format hf."
        )
    path = Path(out).expanduser().absolute()
    if format == "gguf":
        path = path / "drafter.gguf" if path.is_dir() else path
        files = {"model.gguf": path, CARD: path.with_name(f"{path.name}.md")}
    else:
        files = {name: path / name for name in ("model.safetensors", CARD, "config.json")}
    _require_free_paths(list(files.values()), source, overwrite)

    # Files are made beside their place and then renamed, so a refusal or a full disk leaves nothing behind.
    with _staging_folder(files[CARD]) as staged:
        if format == "speculators":
            source.write_speculators(staged)
        else:
            source.write_zlab(staged)
        config = read_json(staged / "config.json")
        _require_same_meaning(format, config, source)
        if format == "gguf":
            write_gguf(staged / "model.gguf", staged, source)
        gguf = path.name if format == "gguf" else None
        lines = launch_lines(format, config, source.settings, source.target, gguf or ".")
        card = model_card(config, source.settings, source.target, read_figures(source.folder), lines, gguf)
        (staged / CARD).write_text(card, encoding="utf-8")
        files[CARD].parent.mkdir(parents=True, exist_ok=True)
        for file, place in files.items():
            (staged / file).replace(place)

    launch = launch_lines(format, config, source.settings, source.target, str(path))
    return Exported(path, files[CARD], launch, list(_warnings(source, launch)))


def _warnings(source: StoredDrafter, launch: dict[str, str]) -> Iterator[str]:
    yield from edits(source)
    if source.settings.window_hides_later_slots:
        yield SHORT_WINDOW
    if not launch:
        yield "No engine serves this export. `blockdraft check` says why."
    yield from adapter_notes(source.target, launch)


@contextmanager
def _staging_folder(place: Path) -> Iterator[Path]:
    """It is locked while in use, so one that holds files and is not locked was left by an export that was killed."""
    parents = list(filter(Path.is_dir, place.parents))
    for parent in parents:
        with suppress(OSError):
            for left in list(parent.glob(f"{_STAGING_PREFIX}*/files")):
                with suppress(OSError), FileLock(left.with_name("lock"), blocking=False):  # Timeout is an OSError
                    shutil.rmtree(left.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parents[0], ignore_cleanup_errors=True) as name,
        FileLock(Path(name, "lock")),
    ):
        (staged := Path(name, "files")).mkdir()
        yield staged


def _require_free_paths(files: list[Path], source: StoredDrafter, overwrite: bool) -> None:
    for file in files:
        if file.parent.exists() and not file.parent.is_dir():
            raise UserError(f"{file.parent} is a file, and this export needs a folder there. Choose another --out.")
        inputs = (source.folder, source.target.folder, Path(source.target.name), Path(source.target.base))
        is_input = file.parent.resolve() in map(Path.resolve, inputs)
        if is_input and not file.name.endswith((".gguf", ".gguf.md")):
            raise UserError(f"{file.parent} holds a model that this export reads. Choose another --out.")
        if file.exists() and not overwrite:
            raise UserError(f"{file} exists. Choose another --out, or pass --overwrite.")


def _require_same_meaning(format: str, config: Json, source: StoredDrafter) -> None:
    for reader, read in _READERS[format].items():
        try:
            theirs = read(config, source.settings, source.target)
        except readers.CannotLoad:
            continue  # a loud failure, which leaves that engine without a launch line
        if wrong := misreadings(reader, theirs, source.settings):
            raise UserError(f"The {format} format would change this drafter: {wrong[0]} {_remedy(theirs, source)}")


def _remedy(theirs: Settings, source: StoredDrafter) -> str:
    if theirs.scales != source.settings.scales:
        return "--format gguf keeps its scales."
    if theirs.draft_vocabulary != source.settings.draft_vocabulary:
        return "--format speculators and gguf keep a reduced vocabulary, and `blockdraft train --init` widens it."
    return _PLAIN_DRAFTERS
