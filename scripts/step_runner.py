"""Runs commands in parallel, each with a timeout and a log file."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_POLL_INTERVAL_SECONDS = 0.1
_PRINTED_LOG_LINE_COUNT = 25

# Takes the text of a log. Returns whether the step passed, and a summary of one line.
LogParser = Callable[[str], tuple[bool, str]]


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str | Path]
    timeout_seconds: float
    # A nonzero exit status fails the step whatever this returns.
    parse_log: LogParser = lambda _log: (True, "")
    # Added to this process's environment.
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    name: str
    status: str  # "ok", "FAILED" or "TIMEOUT"
    seconds: float
    summary: str

    @property
    def passed(self) -> bool:
        return self.status == "ok"


def run_steps(steps: Sequence[Step], log_directory: Path) -> list[StepResult]:
    """Starts all `steps` at once, and returns their results in the same order.

    A step that fails does not stop the others. Its output goes to `log_directory`/NAME.log.
    """
    log_directory.mkdir(parents=True, exist_ok=True)
    results: dict[str, StepResult] = {}
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(_RunningStep(step, log_directory)) for step in steps]
        while pending := [process for process in running if process.step.name not in results]:
            time.sleep(_POLL_INTERVAL_SECONDS)
            for process in pending:
                if result := process.poll_result():
                    results[result.name] = result
                    print(format_result(result), flush=True)
    return [results[step.name] for step in steps]


def format_result(result: StepResult) -> str:
    return f"{result.name:<18}{result.status:<9}{result.seconds:>5.0f} s  {result.summary}".rstrip()


class _RunningStep:
    def __init__(self, step: Step, log_directory: Path) -> None:
        self.step = step
        self._log_path = log_directory / f"{step.name}.log"
        self._start_time = time.monotonic()
        with self._log_path.open("w") as log:
            # In its own process group, so that its compilers and ranks can be killed with it.
            self._process = subprocess.Popen(
                step.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **step.environment},
                start_new_session=True,
            )

    def __enter__(self) -> "_RunningStep":
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._process.returncode is None:
            self._kill_process_group()

    def poll_result(self) -> StepResult | None:
        """Returns None until the command has exited or timed out."""
        seconds = time.monotonic() - self._start_time
        exit_status = self._process.poll()
        if exit_status is None and seconds < self.step.timeout_seconds:
            return None
        self._kill_process_group()
        log = self._log_path.read_text(errors="replace")
        passed, summary = self.step.parse_log(log)
        if passed and exit_status == 0:
            return StepResult(self.step.name, "ok", seconds, summary)
        print(*log.splitlines()[-_PRINTED_LOG_LINE_COUNT:], sep="\n")
        if exit_status is None:
            return StepResult(self.step.name, "TIMEOUT", seconds, "")
        if exit_status:
            summary = f"exit status {exit_status}; {summary}".removesuffix("; ")
        return StepResult(self.step.name, "FAILED", seconds, summary)

    def _kill_process_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
