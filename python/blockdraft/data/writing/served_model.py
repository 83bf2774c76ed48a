"""Which model the servers run. Its name is all that they tell of it, so replies are kept under that name."""

import json
import re
from contextlib import suppress
from pathlib import Path

from blockdraft.console import warn
from blockdraft.data.storage.store import write_json
from blockdraft.errors import UserError
from blockdraft.settings import ReplySettings

FORMAT = 1
_NUMBER_FORMAT = re.compile(r"[-_.](gguf|b?fp?(8|16|32))\b")


class ServedModel:
    """If no server answers, it is the one that was asked last, so that finished work needs no server."""

    def __init__(self, settings: ReplySettings, record: Path) -> None:
        from blockdraft.data.writing.server import first_model

        self._record, self._is_named = record, bool(settings.server_model)
        self._first = self._last = ""
        self._error: UserError | None = None
        with suppress(OSError, ValueError, LookupError, TypeError):
            names = json.loads(record.read_bytes())
            self._first, self._last = str(names["first"]), str(names["last"])
        try:
            self.name = settings.server_model or first_model(settings)
        except UserError as error:
            self.name, self._error = self._last, error

    @property
    def wrote_unnamed_replies(self) -> bool:
        """The first release kept a name only if --server-model gave it. The first that is seen stands for the rest."""
        return self._is_named or self._first in ("", self.name)

    def remember(self) -> None:
        if not self._is_named and self.name != self._last:
            write_json(self._record, {"format_version": FORMAT, "first": self._first or self.name, "last": self.name})

    def check(self, target: Path) -> None:
        """Before it is asked for replies."""
        if self._error:
            raise self._error
        own = _name_of(target.resolve())
        if _plain(_name_of(Path(self.name))) != _plain(own):
            warn(
                f"The server's model is {self.name!r}, and the target is {own!r}. Check that they are the same model, "
                "because a drafter gains little from the replies of another."
            )


def _name_of(path: Path) -> str:
    """The Hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT."""
    return path.parent.parent.name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, _NUMBER_FORMAT.sub("", name.lower())))
