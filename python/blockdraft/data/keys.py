"""Hashes that identify files, settings and conversations."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import BinaryIO

from blockdraft.settings import DataSettings

HASHED_WHOLE_BYTES = 64 << 20
SAMPLES = 64
SAMPLE_BYTES = 4096


def key_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def number_of(*values: object) -> int:
    """63 bits, so that it fits signed and unsigned columns alike."""
    return int(key_of(*values)[:16], 16) >> 1


def number_of_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1


def changed_settings(data: DataSettings) -> dict[str, object]:
    """Defaults are left out, so that keys survive new settings. So are file names, since keys hash the content."""
    named = (each for each in fields(data) if each.name not in ("data", "chat_template"))
    return {each.name: getattr(data, each.name) for each in named if getattr(data, each.name) != each.default}


def samples_of(file: BinaryIO, size: int) -> Iterator[bytes]:
    for sample in range(SAMPLES):
        file.seek(max(size - SAMPLE_BYTES, 0) * sample // (SAMPLES - 1))
        yield file.read(SAMPLE_BYTES)


def key_of_files(paths: Iterable[Path], *, dated: bool = True) -> str:
    """The first 64 MiB of files count with all their bytes, and the others with their size, samples and time.

    The time catches an edit that misses the samples. Weights do without it: training changes them throughout.
    """
    keys, unspent = [], HASHED_WHOLE_BYTES
    for path in paths:
        status = path.stat()
        with path.open("rb") as file:
            if status.st_size <= max(unspent, SAMPLES * SAMPLE_BYTES):
                digest = hashlib.file_digest(file, "sha256")
                unspent -= status.st_size
            else:
                digest = hashlib.sha256(f"{status.st_size} {dated and status.st_mtime_ns}".encode())
                digest.update(b"".join(samples_of(file, status.st_size)))
        keys.append((path.name, digest.hexdigest()))
    return key_of(keys)
