"""Runs a case: backends stay alive in their own processes, and their trials are interleaved."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from . import machine, models, system
from .cases import Case
from .modes import MODES
from .worker import Job, JobOptions
from .worker_group import WorkerError, WorkerGroup


@dataclass(frozen=True)
class Options:
    job_options: JobOptions
    round_count: int | None
    trial_seconds: float


@dataclass
class _Run:
    """The workers and the measurements of one mode."""

    workers: WorkerGroup
    result: dict[str, Any] = field(default_factory=lambda: {"trials": []})
    iteration_count: int = 1

    def try_action(self, action: Callable[..., None], *arguments: Any) -> None:
        """The first failure ends the workers, and replaces `result`."""
        if "error" in self.result:
            return
        try:
            action(self, *arguments)
        except WorkerError as error:
            self.result = {"error": str(error)}
            job = self.workers.job
            print(f"  {job.mode} failed, see {job.log_path}: {error}", flush=True)
            self.workers.close()


def run_case(name: str, case: Case, modes: Sequence[str], options: Options) -> dict[str, Any]:
    start = time.perf_counter()
    parameter_count, trained_count = models.count_parameters(models.WORKLOADS[case.workload])
    result: dict[str, Any] = {"parameters": parameter_count, "trained": trained_count, "modes": {}}
    for group_number, group in enumerate(
        _group_modes(modes, case.world_size, parameter_count), start=1
    ):
        print(f"{name}: {', '.join(group)}", flush=True)
        for mode, measurements in _run_group(name, case, group, options).items():
            result["modes"][mode] = {"group": group_number, **measurements}
    if case.checkpoints:
        rates = machine.measure_disk_bandwidth(options.job_options.swap_directory)
        result["disk"] = {"save": rates["first_write"], "load": rates["read"]}
    return result | {"seconds": time.perf_counter() - start}


def _group_modes(
    modes: Sequence[str], world_size: int, parameter_count: int
) -> Iterator[list[str]]:
    """Groups the modes so that each group fits in RAM at once."""
    pending = list(modes)
    while pending:
        available_bytes = 0.9 * system.get_available_memory()
        group: list[str] = []
        for name in pending:
            mode = MODES[name]
            rank_bytes = mode.fixed_gb * 1e9 + mode.bytes_per_parameter * parameter_count
            if world_size * rank_bytes <= available_bytes or not group:
                group.append(name)
                available_bytes -= world_size * rank_bytes
        pending = [name for name in pending if name not in group]
        yield group


def _run_group(name: str, case: Case, modes: list[str], options: Options) -> dict[str, Any]:
    runs: list[_Run] = []
    with ExitStack() as stack:
        for mode in modes:
            job = Job(
                name, mode, models.WORKLOADS[case.workload], case.world_size, options.job_options
            )
            runs.append(_Run(WorkerGroup(job)))
            stack.callback(runs[-1].workers.close)
            runs[-1].try_action(_warm_up, options.trial_seconds)
        for index in range(options.round_count or case.round_count):
            for run in reversed(runs) if index % 2 else runs:
                run.try_action(_run_checkpoint_trial if case.checkpoints else _run_training_trial)
        for run in runs:
            run.try_action(_collect_summary)
    return {run.workers.job.mode: run.result for run in runs}


def _warm_up(run: _Run, trial_seconds: float) -> None:
    start = time.perf_counter()
    iteration_seconds = max(run.workers.call_method("warm_up", trial_seconds / 2))
    run.iteration_count = max(round(trial_seconds / iteration_seconds), 1)
    run.result["start_seconds"] = time.perf_counter() - start


def _run_training_trial(run: _Run) -> None:
    rank_results = run.workers.call_method("run_trial", run.iteration_count)
    summed = ("cpu", "read", "written")
    run.result["trials"].append(
        {
            key: (sum if key in summed else max)([rank[key] for rank in rank_results])
            for key in rank_results[0]
        }
    )


def _run_checkpoint_trial(run: _Run) -> None:
    (trial,) = run.workers.call_method("run_checkpoint_trial", not run.result["trials"])
    run.result["trials"].append(trial)


def _collect_summary(run: _Run) -> None:
    rank_results = run.workers.call_method("get_summary")
    run.result |= rank_results[0] | {"peak_rss": max(rank["peak_rss"] for rank in rank_results)}
