"""A worker that does not stop after an error ends the command, and never a program that uses the library."""

import subprocess
import sys

from runs import flags

# The engine's report is simulated, since nothing in Python can block one of its workers.
REPORT_A_STUCK_WORKER = """
import sys
import blockdraft
from blockdraft.cli import main
from blockdraft.training.observer import Observer

Observer.on_start = lambda observer, summary: observer.on_stuck("A worker did not stop.")
"""


def run(code, *words):
    return subprocess.run([sys.executable, "-c", REPORT_A_STUCK_WORKER + code, *words], capture_output=True, text=True)


def test_the_command_exits(settings, tmp_path):
    answer = run("main()", "train", *flags(settings), "--out", tmp_path)
    assert answer.returncode == 1
    assert answer.stderr.endswith("error: A worker did not stop.\n")


def test_the_library_warns_and_goes_on(settings, tmp_path):
    keywords = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
    answer = run(f"print(blockdraft.train(out=sys.argv[1], **{keywords})['finished'])", tmp_path)
    assert (answer.returncode, answer.stdout) == (0, "True\n")
    assert "warning: A worker did not stop." in answer.stderr
