"""Joins the output files of a batch API to its input files, by `custom_id`."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from blockdraft.data.files.containers import records
from blockdraft.data.files.text_files import Records
from blockdraft.data.layouts.logs import has_failed
from blockdraft.data.rows import BadRecord, Merged
from blockdraft.errors import UserError

_OUTPUT_KEYS = ("response", "result", "error")


def _is_batched(record: Any) -> bool:
    return isinstance(record, dict) and isinstance(record.get("custom_id"), str)


def is_input(record: Any) -> bool:
    return _is_batched(record) and bool(record.get("body") or record.get("params")) and not _outcome(record)


def is_output(record: Any) -> bool:
    """A log with ids of its own has the request or the prompt in the same record."""
    return _is_batched(record) and bool(_outcome(record)) and record.keys() <= {"id", "custom_id", *_OUTPUT_KEYS}


def _outcome(record: dict[str, Any]) -> dict[str, Any]:
    return {name: record[name] for name in _OUTPUT_KEYS if isinstance(record.get(name), dict)}


def sides_of(files: list[Path]) -> set[str]:
    """Whether they are a batch's `input`, its `output` or both, by the first record of each."""
    sides = set()
    for file in (file for file in files if ".json" in file.name.lower()):
        for _, record in itertools.islice(records(file), 1):
            if is_input(record) or is_output(record):
                sides.add("input" if is_input(record) else "output")
    return sides


def _ambiguous(place: str, name: str) -> UserError:
    return UserError(
        f"{place}: the custom_id {name!r} occurs twice, so replies cannot be matched to their requests. "
        "Put each batch's input and output files in a folder of their own, and give each folder as --data."
    )


class _Outputs:
    """All those of a source, since they come in any order. A success takes the place of a failure."""

    def __init__(self, every: Records) -> None:
        self._places: dict[str, list[str]] = defaultdict(list)
        self._unclaimed: dict[str, dict[str, Any]] = {}
        for place, record in every:
            if is_output(record):
                name, outcome = record["custom_id"], _outcome(record)
                self._places[name].append(place)
                if name not in self._unclaimed or has_failed(self._unclaimed[name]):
                    self._unclaimed[name] = outcome
                elif not has_failed(outcome):
                    raise _ambiguous(place, name)

    def answered(self, place: str, request: dict[str, Any]) -> Records:
        name = request["custom_id"]
        if name in self._places and name not in self._unclaimed:
            raise _ambiguous(place, name)
        yield place, request | self._unclaimed.pop(name, {})
        yield from ((each, Merged("it is joined to its request")) for each in self._places.get(name, []))

    def unclaimed(self) -> Records:
        reason = "it is a batch's output, and no request has its `custom_id`; give the batch's input file as --data too"
        return ((place, BadRecord(reason)) for name in self._unclaimed for place in self._places[name])


def joined(read: Callable[[], Records], limit: int | None) -> Records:
    """Each request with its response, which does not count towards `limit`. Only a batch is read a second time."""
    outputs, count = None, 0
    for place, record in read():
        if is_input(record) or is_output(record):
            outputs = outputs or _Outputs(read())
            if is_output(record):
                continue
            yield from outputs.answered(place, record)
        else:
            yield place, record
        if (count := count + 1) == limit:
            return
    if outputs:
        yield from outputs.unclaimed()
