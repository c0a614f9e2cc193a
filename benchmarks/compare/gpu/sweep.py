"""Runs one mode after another, each alone on the machine, and saves every result as it arrives."""

import json
import statistics
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..worker import Job, JobOptions
from ..worker_group import WorkerError, WorkerGroup
from . import report
from .cases import SweepCase


class Sweep:
    """Collects `results`, and keeps results.json and results.md in `output_directory` current."""

    def __init__(
        self,
        results: dict[str, Any],
        job_options: JobOptions,
        output_directory: Path,
        deadline: float,
    ) -> None:
        """`deadline` is a Unix time."""
        self._results = results
        self._job_options = job_options
        self._output_directory = output_directory
        self._deadline = deadline

    def run_mode(self, name: str, case: SweepCase, mode: str) -> None:
        """A failure is recorded as the run's "error". Reaching the deadline is not a failure."""
        start = time.time()
        if start >= self._deadline:
            return
        run = self._results["cases"][name]["modes"][mode]
        with closing(WorkerGroup(Job(name, mode, case.workload, 1, self._job_options))) as workers:
            try:
                self._call_method(workers, case, "wait_for_start")
                run["start_seconds"] = time.time() - start
                self._call_method(workers, case, "warm_up_pipeline", case.get_warm_up_shapes())
                run["warm_up_seconds"] = time.time() - start - run["start_seconds"]
                self._measure_shapes(workers, case, run)
            except WorkerError as error:
                if time.time() < self._deadline:
                    run["error"] = f"{error} (see logs/{workers.job.log_path.name})"
        run["seconds"] = time.time() - start
        self.save_results()
        medians = [statistics.median(trial["iteration_seconds"]) for trial in run["trials"]]
        outcome = [*(f"{1e3 * seconds:.0f} ms" for seconds in medians), run.get("error")]
        print(f"{name}, {mode}, {run['seconds']:.0f} s:", *filter(None, outcome), sep="  ")

    def save_results(self) -> None:
        for name, text in (
            ("results.json", json.dumps(self._results, indent=1)),
            ("results.md", report.format_results(self._results)),
        ):
            # Renamed into place, so that a killed run leaves complete files.
            temporary_path = self._output_directory / f"{name}.tmp"
            temporary_path.write_text(text)
            temporary_path.replace(self._output_directory / name)

    def _measure_shapes(self, workers: WorkerGroup, case: SweepCase, run: dict[str, Any]) -> None:
        for shape in case.shapes:
            trial = self._call_method(
                workers, case, "run_pipelined_trial", shape, case.iteration_count
            )
            summary = self._call_method(workers, case, "get_summary")
            run["trials"].append(asdict(shape) | trial)
            run.update(losses=summary["losses"], norms=summary["norms"])
            self.save_results()

    def _call_method(
        self, workers: WorkerGroup, case: SweepCase, method: str, *arguments: Any
    ) -> Any:
        timeout_seconds = min(case.timeout_seconds, max(self._deadline - time.time(), 0))
        return workers.call_method(method, *arguments, timeout_seconds=timeout_seconds)[0]
