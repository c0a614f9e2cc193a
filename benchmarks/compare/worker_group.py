"""Starts the ranks of one backend as processes, and sends them commands."""

import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from . import worker

_STACK_DUMP_SECONDS = 0.2


class WorkerError(Exception):
    pass


class WorkerGroup:
    """The ranks are forked, to inherit the imports. So this process must not initialize CUDA."""

    def __init__(self, job: worker.Job) -> None:
        self.job = job
        self._scratch_directory = Path(
            tempfile.mkdtemp(prefix="compare-", dir=job.options.swap_directory)
        )
        context = multiprocessing.get_context("fork")
        self._processes, self._pipes = [], []
        job.log_path.unlink(missing_ok=True)
        for rank in range(job.world_size):
            parent_pipe, child_pipe = context.Pipe()
            arguments = (job, rank, self._scratch_directory, child_pipe)
            process = context.Process(target=worker.serve_commands, args=arguments)
            process.start()
            child_pipe.close()
            self._processes.append(process)
            self._pipes.append(parent_pipe)

    def call_method(self, method: str, *arguments: Any, timeout_seconds: float = 900) -> list[Any]:
        """Calls `method` of every rank's Worker, and returns their results.

        Raises:
            WorkerError: A rank raised an exception, died or timed out. Only close() may follow.
        """
        results: dict[Any, Any] = {}
        try:
            for pipe in self._pipes:
                pipe.send((method, arguments))
            while pending := [pipe for pipe in self._pipes if pipe not in results]:
                ready: list[Any] = wait(pending, timeout_seconds)
                if not ready:
                    self._dump_stacks()
                    raise WorkerError(f"{method} timed out after {timeout_seconds:.0f} s")
                error, results[ready[0]] = ready[0].recv()
                if error:
                    raise WorkerError(error)
        except (EOFError, ConnectionError) as error:
            raise WorkerError("A rank died, perhaps for lack of memory") from error
        return [results[pipe] for pipe in self._pipes]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        shutil.rmtree(self._scratch_directory, ignore_errors=True)

    def _dump_stacks(self) -> None:
        for process in self._processes:
            if process.pid is not None and process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
        time.sleep(_STACK_DUMP_SECONDS)
