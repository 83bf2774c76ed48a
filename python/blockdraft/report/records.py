"""The files of a run, which may still be growing."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from blockdraft.errors import UserError

FORMAT_VERSION = 1

Json = dict[str, Any]


@dataclass(frozen=True)
class Records:
    settings: Json
    summary: Json
    steps: list[Json]
    evaluations: list[Json]

    @staticmethod
    def read(run: Path) -> "Records":
        if not (run / "summary.json").is_file() and not (run / "metrics.jsonl").is_file():
            raise UserError(f"{run} has no metrics.jsonl. Name the folder that was given to `train --out`.")
        summary = _parse(_text(run / "summary.json") or "{}", run / "summary.json")
        if summary.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise UserError(f"{run} was written by another version of blockdraft. Use that one to report on it.")
        whole_lines = _text(run / "metrics.jsonl").split("\n")[:-1]  # the last may be half written
        lines = [_parse(line, run / "metrics.jsonl") for line in whole_lines if line]
        return Records(
            settings=read_settings(run),
            summary=summary,
            steps=[line for line in lines if "loss" in line],
            evaluations=[line for line in lines if "acceptance_length" in line],
        )

    @property
    def latest(self) -> Json:
        """The summary, brought up to date by the last lines of a run that has not finished."""
        if self.summary.get("finished"):
            return self.summary
        latest = self.summary | (self.evaluations[-1] if self.evaluations else {})
        if self.steps:
            latest |= {key: self.steps[-1].get(key) for key in ("tokens", "seconds")}
        return latest | {"steps": self.steps[-1]["step"] if self.steps else 0}

    @property
    def workers(self) -> list[str]:
        workers = self.summary.get("workers", [])
        return [f"{index}: {worker['role']} on {worker['device']}" for index, worker in enumerate(workers)]


def read_settings(run: Path) -> Json:
    try:
        return dict(yaml.safe_load(_text(run / "config.yaml")) or {})
    except (yaml.YAMLError, TypeError, ValueError):
        raise UserError(f"{run / 'config.yaml'} is damaged: it must be a YAML mapping.") from None


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _parse(text: str, path: Path) -> Json:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged: {text[:60]!r} is not a JSON object.") from None
