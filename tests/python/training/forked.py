"""Runs the command line in a process that starts at once, because its imports were made before the fork."""

import multiprocessing
import os
import signal
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["blockdraft.training.running", "blockdraft.commands.train", "matplotlib.backends.backend_svg"]
)


def _main(words, output):
    from blockdraft import cli

    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.argv = ["blockdraft", *words]
    cli.main()


class Forked:
    """Both its outputs go to one pipe, which is read only when `poll` or `wait` is called."""

    def __init__(self, *words):
        self._pipe, output = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(target=_main, args=(list(map(str, words)), output))
        self._process.start()
        output.close()
        self.pid, self.output = self._process.pid, ""

    def poll(self):
        """Its exit status, or None while it runs."""
        status = self._process.exitcode
        while not self._pipe.closed and self._pipe.poll() and (text := os.read(self._pipe.fileno(), 1 << 16)):
            self.output += text.decode(errors="replace")
        return status

    def wait(self):
        while (status := self.poll()) is None:
            self._process.join(0.01)
        return status

    def close_output(self):
        self._pipe.close()
