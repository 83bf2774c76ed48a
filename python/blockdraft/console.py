"""Progress and warnings, on standard error: bars on a terminal, plain lines anywhere else."""

import errno
import io
import os
import re
import stat
import sys
import time
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import Any, Self, TextIO

from rich import progress
from rich.console import Console

SECONDS_BETWEEN_LINES = 10

# What a terminal obeys, and what reverses the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)")


class _Output(io.FileIO):
    """Drops what is written once its pipe or terminal has closed, and a log also what it has no room for."""

    def __init__(self, descriptor: int, *, is_log: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._is_log = is_log

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self._is_log or error.errno in (errno.EPIPE, errno.ECONNRESET) or self._has_hung_up(error):
                return memoryview(data).nbytes
            raise

    def _has_hung_up(self, error: OSError) -> bool:
        return error.errno == errno.EIO and stat.S_ISCHR(os.fstat(self.fileno()).st_mode)


def _tolerant(stream: TextIO | None, *, is_log: bool) -> TextIO:
    """A stream is None if the process was started without it."""
    descriptor = stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY)
    return io.TextIOWrapper(
        io.BufferedWriter(_Output(descriptor, is_log=is_log)),
        encoding=stream.encoding if stream else "utf-8",
        errors="backslashreplace",  # the locale may lack characters of the data
        line_buffering=True,
    )


def tolerate_closed_output() -> None:
    """From now on no write fails because its reader has gone, whichever library makes it."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _tolerant(sys.stdout, is_log=False)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _tolerant(sys.stderr, is_log=True)


def printable(text: str) -> str:
    """With control characters spelt out, since data, file names, models and servers may all hold escape codes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    with suppress(OSError):  # a caller from Python keeps its own streams
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def show_cursor() -> None:
    """A ProgressBar hides it until it is closed."""
    Console(stderr=True).show_cursor()


class ProgressBar:
    """Shows one task at a time. Call it with the task's name, how much is done, and the total if it is known."""

    def __init__(self) -> None:
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._row = self._bar.add_task("", status="", visible=False)
        self._task = ""
        self._first_seen = (0.0, 0)
        self._last_line = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def __call__(
        self, task: str, done: int, total: int | None, detail: str = "", seconds_left: float | None = None
    ) -> None:
        now = time.monotonic()
        if task != self._task:
            self._task, self._first_seen, self._last_line = task, (now, done), now
        parts = [f"{done:,}/{total:,}" if total else f"{done:,}", detail]
        start, done_at_start = self._first_seen
        if seconds_left is None and total and done > done_at_start:
            seconds_left = (now - start) * (total - done) / (done - done_at_start)
        if seconds_left is not None:
            parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        status = printable(", ".join(filter(None, parts)))
        self._bar.update(
            self._row, description=printable(task), completed=done, total=total, status=status, visible=True
        )
        if self._bar.disable and now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            say(f"{task}: {status}")
