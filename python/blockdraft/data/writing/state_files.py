"""The files of a vLLM that extracts hidden states. It writes one for every request, and leaves it for the client."""

import asyncio
import fcntl
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.02


class StateFile:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, Path(f"{path}.lock")

    @classmethod
    def named_in(cls, answer: Any) -> Self | None:
        """Raises ValueError for a name that vLLM does not give, since the file is to be deleted."""
        name = (answer.get("kv_transfer_params") or {}).get("hidden_states_path")
        if name is None:
            return None
        if not name.endswith(".safetensors") or not name.isprintable():
            raise ValueError(name)
        return cls(Path(name))

    async def wait(self, seconds: float) -> None:
        """The server takes the lock before it answers, and holds it until the write has ended or failed.

        Raises OSError if this machine does not see the lock, and TimeoutError after `seconds`.
        """
        pause = _FIRST_PAUSE_SECONDS
        with self.lock.open("rb") as lock:
            async with asyncio.timeout(seconds):
                while True:
                    with suppress(BlockingIOError):
                        return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def delete(self) -> None:
        """A file with no lock beside it is not the server's, and stays."""
        if self.lock.exists():
            self.path.unlink(missing_ok=True)
            self.lock.unlink(missing_ok=True)
