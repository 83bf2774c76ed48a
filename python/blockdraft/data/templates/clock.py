"""The time that a chat template prints."""

import threading
from datetime import datetime
from pathlib import Path


class Clock:
    """It stands still. Replies are found by their prompts, so a date that moved on would have them written again."""

    def __init__(self, time: datetime | None = None) -> None:
        self.time = time or datetime.now()
        self._file: Path | None = None
        self._lock = threading.Lock()

    def keep_in(self, file: Path) -> None:
        """The time in `file` holds if it has one. The file is written only if a template asks for the time."""
        self._file = file

    def strftime(self, pattern: str) -> str:
        with self._lock:
            if self._file:
                try:
                    self.time = datetime.fromisoformat(self._file.read_text())
                except (FileNotFoundError, ValueError):
                    self._file.write_text(self.time.isoformat())
                self._file = None
        return self.time.strftime(pattern)
