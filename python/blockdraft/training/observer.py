"""What the terminal shows of a run, and the signals that end one."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from blockdraft.console import ProgressBar, say, warn

Json = dict[str, Any]

_STEPS_AVERAGED = 20


class Observer:
    """What the engine calls during a run. It handles signals from the first step until `cleanup` unwinds."""

    def __init__(
        self,
        progress: ProgressBar,
        cleanup: ExitStack,
        on_start: Callable[[Json], None],
        log: Callable[[Json], None],
        on_stuck: Callable[[str], None] = warn,
    ) -> None:
        """`on_stuck` is told if a worker does not stop after an error. If it returns, the engine goes on waiting."""
        self.on_stuck = on_stuck
        self.progress = progress
        self.signal: int | None = None
        self._cleanup, self._on_start, self._log = cleanup, on_start, log
        self.started = time.monotonic()  # set again when the first step begins
        self._handles_signals = False
        self._is_stopping = False
        self._steps = 0
        self._recent: deque[Json] = deque(maxlen=_STEPS_AVERAGED)

    def warn(self, message: str) -> None:
        warn(message)

    def on_start(self, summary: Json) -> None:
        self.started = time.monotonic()
        self._on_start(summary)
        settings, data = summary["settings"], summary["data"]
        self._steps = settings["steps"]
        if any(device["device"] != "cpu" for device in summary["plan"]["devices"]):
            say(f"Kernels: {describe_kernels(summary['kernels'])}")
        if (server := summary.get("feature_server")) and server["unchecked_layer_ids"]:
            say(
                f"The feature server's layer ids must be {server['layer_ids']}. Of those, "
                f"{server['unchecked_layer_ids']} cannot be checked, since their layers are not run here."
            )
        if summary["agreement"] is not None:
            say(f"The target agrees with {summary['agreement']:.0%} of the tokens in a sample of the replies.")
        if "looping_share" in summary:
            say(
                f"Held out: {data['held_out_prompts']:,} prompts. N-gram lookup gets an acceptance length of "
                f"{summary['lookup_acceptance_length']:.2f} on their replies, and {summary['looping_share']:.0%} loop."
            )
        epochs = self._steps * settings["accumulate"] / data["micro_batches"]
        resuming = f", resuming after step {summary['resumed_from']:,}" if summary["resumed_from"] else ""
        rows = f"{data['rows']:,} rows and {data['tokens']:,} tokens"
        if data["shared_tokens"] and not server:
            say(f"Rows of one chat share {data['shared_tokens']:,} of their tokens, which the target runs only once.")
        say(f"{self._steps:,} steps, {epochs:.1f} epochs of {rows}{resuming}.")

    def on_metrics(self, line: Json) -> None:
        self._log(line)
        if "loss" not in line:
            rows = "held-out prompts" if line["held_out"] else "training rows"
            say(f"Step {line['step']:,}: acceptance length {line['acceptance_length']:.2f} on {rows}")
        elif line["loss"] is not None:
            self._recent.append(line)
            loss = sum(each["loss"] for each in self._recent) / len(self._recent)
            speeds = sorted(each["tokens_per_second"] for each in self._recent)
            detail = f"loss {loss:.3f}, {speeds[len(speeds) // 2]:,.0f} tokens/s"
            self.progress("Training", line["step"], self._steps, detail)

    def should_stop(self) -> bool:
        self._handle_signals()
        if self.signal is not None and not self._is_stopping:
            self._is_stopping = True
            say("Saving a checkpoint, then stopping.")  # not in the handler, which may interrupt another write
        return self._is_stopping

    def _handle_signals(self) -> None:
        if not self._handles_signals and threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))
        self._handles_signals = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number


def describe_kernels(paths: dict[str, str]) -> str:
    by_path: dict[str, list[str]] = {}
    for op, path in paths.items():
        by_path.setdefault(path, []).append(op)
    return "; ".join(f"{path}: {', '.join(ops)}" for path, ops in by_path.items())
