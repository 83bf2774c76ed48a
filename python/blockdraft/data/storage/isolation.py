"""Calls a function in another process, where a signal such as SIGBUS cannot end this one.

`multiprocessing` would fork a process that has threads, or else import the caller's main script again.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from blockdraft.data.storage.checksums import stamp_of
from blockdraft.errors import UserError

Result = TypeVar("Result")


def call_isolated(function: Callable[..., Result], files: list[Path], *arguments: Any) -> Result:
    """For a function that maps `files`, which are its first argument. They must not change meanwhile."""
    stamps = {path: stamp_of(path) for path in files}
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((function, (files, *arguments))),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        check=False,
    )
    if changed := [path for path, stamp in stamps.items() if stamp_of(path) != stamp]:
        raise UserError(f"{changed[0]} changed while it was read. Run the same command when it is complete.")
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {process.returncode}"
        raise UserError(f"The Arrow files in {files[0].parent} cannot be read ({cause}). Is one damaged?")
    if isinstance(result := pickle.loads(process.stdout), UserError):
        raise result
    return cast(Result, result)


def _answer() -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        result = function(*arguments)
    except UserError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _answer()
