"""Runs a serving engine on loopback, for bench/serving.py and tests/engines."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

HOST = "127.0.0.1"
SECONDS_TO_START = 840  # vLLM compiles a large model for minutes
# Without these the engines send usage statistics, and look for a route to the internet to find their own address.
STAY_LOCAL = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "SGLANG_HOST_IP"), HOST),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
}


class DidNotStart(RuntimeError):
    pass


@contextmanager
def running(command: Sequence[str | Path], programs: Path | None = None) -> Iterator[str]:
    """The server's URL, once it answers. Its log goes to standard error. `programs` is searched before PATH."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | STAY_LOCAL
    if programs:
        environment["PATH"] = f"{programs.absolute()}{os.pathsep}{environment['PATH']}"
    words = [*command, "--host", HOST, "--port", str(port)]
    with subprocess.Popen(words, env=environment, stdout=sys.__stderr__, start_new_session=True) as server:
        try:
            _wait_for(server, url := f"http://{HOST}:{port}")
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # its workers hold the GPU's memory


def _wait_for(server: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + SECONDS_TO_START
    while time.monotonic() < deadline:
        if server.poll() is not None:
            raise DidNotStart(f"The server ended with status {server.returncode}. Its log says why.")
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return
        time.sleep(0.2)
    raise DidNotStart(f"The server did not answer within {SECONDS_TO_START} s.")
