"""Runs the command line in a process that starts at once, because its imports were made before the fork."""

import multiprocessing
import os
import resource
import signal
import sys
import traceback

from blockdraft import cli

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["blockdraft.training.running", "blockdraft.commands.train", "matplotlib.backends.backend_svg"]
)


def _main(words, output, errors):
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.argv = ["blockdraft", *words]
    try:
        os.write(1, b"started\n")
        cli.main()
    except KeyboardInterrupt:  # before the first line of `main`
        sys.exit(128 + signal.SIGINT)
    except Exception:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        errors.write_text(traceback.format_exc())
        raise


class Forked:
    """Both its outputs go to one pipe, which is read only when `poll` or `wait` is called.

    A traceback goes to the file `errors` too, since the pipe may be closed.
    """

    def __init__(self, *words, errors):
        self._pipe, output = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(target=_main, args=(list(map(str, words)), output, errors))
        self._process.start()
        output.close()
        self.pid, self.output = self._process.pid, ""
        while self.poll() is None and not self.output:
            self._process.join(0.001)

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
