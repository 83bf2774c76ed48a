"""A run outlives the readers of its output, and saves when its terminal closes."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import ExitStack

import blockdraft
import pytest
from blockdraft.console import ProgressBar
from blockdraft.training import Interrupted
from blockdraft.training.observer import Observer
from runs import await_step, checkpoints, losses, start

WRITES = """
import sys
from blockdraft.console import ProgressBar, tolerate_closed_output
tolerate_closed_output()
with ProgressBar() as progress:
    progress("Training", 1, 2)
    print("result")
    print("a library's warning", file=sys.stderr)
"""


def test_ctrl_c_saves_when_both_pipes_are_closed(settings, tmp_path):
    process = start(settings | {"steps": 10**6}, tmp_path)
    try:
        process.stdout.close()
        process.stderr.close()
        assert await_step(process, tmp_path, 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    finally:
        process.kill()
    assert int(checkpoints(tmp_path)[-1].name.removeprefix("step-")) == len(losses(tmp_path))
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == len(losses(tmp_path))


@pytest.mark.parametrize("redirection", ["", ">&- 2>&-", "2>/dev/full"])
def test_a_closed_terminal_and_missing_streams_are_no_error(redirection):
    reader, terminal = pty.openpty()
    os.close(reader)
    words = ["sh", "-c", f'"$0" -c "$1" {redirection}', sys.executable, WRITES]
    assert subprocess.run(words, stdout=terminal, stderr=terminal, check=False).returncode == 0
    os.close(terminal)


def test_a_result_that_finds_no_room_is_an_error():
    words = ["sh", "-c", '"$0" -c "$1" >/dev/full', sys.executable, WRITES]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode
    assert "No space left" in done.stderr


@pytest.fixture
def on_hangup():
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


def test_sighup_saves(settings, tmp_path, on_hangup, capsys):
    def hang_up(line):
        if line["step"] == 2:
            signal.raise_signal(signal.SIGHUP)

    on_hangup(signal.default_int_handler)
    with pytest.raises(Interrupted) as caught:
        blockdraft.train(out=tmp_path, on_metrics=hang_up, **settings | {"steps": 10**6})
    assert caught.value.signal == signal.SIGHUP
    assert int(checkpoints(tmp_path)[-1].name.removeprefix("step-")) == len(losses(tmp_path))
    assert signal.getsignal(signal.SIGHUP) == signal.default_int_handler
    log = capsys.readouterr().err
    assert log.count("Saving a checkpoint") == 1
    assert "Kernels" not in log


def test_sighup_stays_ignored_under_nohup(on_hangup):
    on_hangup(signal.SIG_IGN)
    with ExitStack() as cleanup:
        observer = Observer(ProgressBar(), cleanup, print, print)
        assert not observer.should_stop()
        signal.raise_signal(signal.SIGHUP)
        assert not observer.should_stop()
