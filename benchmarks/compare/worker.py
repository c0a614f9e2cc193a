"""One rank of one backend: trains and measures when the driver sends a command."""

import faulthandler
import gc
import os
import shutil
import signal
import statistics
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from . import device_metrics, models, system
from .backend import BackendContext
from .models import BatchShape
from .modes import MODES

# A backend that defers work pays for one drain a trial, so a trial is never shorter than this.
_MIN_DEFERRED_ITERATION_COUNT = 3


@dataclass(frozen=True)
class JobOptions:
    device: str
    # On the drive under test.
    swap_directory: Path
    log_directory: Path


@dataclass(frozen=True)
class Job:
    case: str
    mode: str
    workload: models.Workload
    world_size: int
    options: JobOptions

    @property
    def log_path(self) -> Path:
        return self.options.log_directory / f"{self.case}.{self.mode}.log"


class Worker:
    """The public methods are the driver's commands."""

    def __init__(self, job: Job, rank: int, scratch_directory: Path) -> None:
        self._rank, self._workload = rank, job.workload
        self._scratch_directory = scratch_directory
        self._device = _join_process_group(job, rank, scratch_directory)
        self._default_shape = BatchShape(
            job.workload.sequence_length, job.workload.micro_batch_count
        )
        model = models.build_model(job.workload, self._device)
        self._vocabulary_size = model.config.vocab_size
        mode = MODES[job.mode]
        context = BackendContext(job.workload, self._device, scratch_directory)
        self._backend = mode.backend(model, context, **mode.options)
        self._losses: list[Any] = []
        self._norms: list[Any] = []

    def wait_for_start(self) -> None:
        """Commands run only after the constructor, so this returns once the backend has started."""

    def warm_up(self, seconds: float) -> float:
        """Trains for at least `seconds`. Returns the duration of the last iteration."""
        start = time.perf_counter()
        min_step_count = self._backend.warm_up_step_count
        while len(self._losses) < min_step_count or _all_reduce_any(
            time.perf_counter() - start < seconds
        ):
            last_start = time.perf_counter()
            self._run_iteration(drain=True)
            last_seconds = time.perf_counter() - last_start
        system.reset_peak_memory()
        return last_seconds

    def run_trial(self, iteration_count: int) -> dict[str, float]:
        """Times iterations back to back with a final drain, then drained steps if needed."""
        defers_work = self._backend.defers_work or self._device.type == "cuda"
        drained_count = iteration_count // 2
        if defers_work:
            iteration_count = max(iteration_count, _MIN_DEFERRED_ITERATION_COUNT)
        dist.barrier()
        first_step, (read, written) = len(self._losses), system.get_disk_bytes()
        start, cpu_start = time.perf_counter(), time.process_time()
        steps = [self._run_iteration(i == iteration_count - 1) for i in range(iteration_count)]
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        if defers_work:
            steps = [steps[-1], *(self._run_iteration(drain=True) for _ in range(drained_count))]
        now_read, now_written = system.get_disk_bytes()
        return {
            "iterations": iteration_count,
            "iteration": seconds / iteration_count,
            "cpu": cpu_seconds / iteration_count,
            "step": statistics.mean(steps),
            "read": (now_read - read) / (len(self._losses) - first_step),
            "written": (now_written - written) / (len(self._losses) - first_step),
        }

    def warm_up_pipeline(self, shapes: Sequence[BatchShape]) -> None:
        """Takes a step with each of `shapes`, and more if the backend needs them. No drain."""
        padding = [shapes[-1]] * (self._backend.warm_up_step_count - len(shapes))
        self._run_pipelined(self._generate_batches([*shapes, *padding]))

    def run_pipelined_trial(self, shape: BatchShape, iteration_count: int) -> dict[str, Any]:
        """Times each iteration in steady state. Must follow warm_up_pipeline() or another trial.

        There is no drain: an iteration includes the deferred work of the step before it.
        """
        batches = self._generate_batches([shape] * iteration_count)
        system.reset_peak_memory()
        device_metrics.reset_peak_memory(self._device)
        counters_before = self._get_counters()
        durations = self._run_pipelined(batches)
        counters = self._get_counters()
        forward_backward, steps = durations[::2], durations[1::2]
        return {
            "iteration_seconds": [a + b for a, b in zip(forward_backward, steps, strict=True)],
            "step_seconds": steps,
            "peak_gpu_memory": device_metrics.get_peak_memory(self._device),
            "peak_rss": system.get_peak_memory(),
            "counters_per_iteration": {
                key: (value - counters_before[key]) / iteration_count
                for key, value in counters.items()
            },
        }

    def run_checkpoint_trial(self, verify: bool) -> dict[str, float]:
        """Times a save until it is durable, and a load from a cold page cache."""
        directory = self._scratch_directory / "checkpoint"
        start = time.perf_counter()
        self._backend.save(directory)
        self._drain()
        system.make_durable(directory)
        save_seconds = time.perf_counter() - start
        # The second loss depends on the optimizer's state as well as on the weights.
        expected = self._compute_next_losses(2 if verify else 0)

        system.drop_from_page_cache(directory)
        start = time.perf_counter()
        self._backend.load(directory)
        self._drain()
        load_seconds = time.perf_counter() - start
        if verify:
            del self._losses[-2:], self._norms[-2:]
            torch.testing.assert_close(self._compute_next_losses(2), expected, rtol=1e-4, atol=0)

        size = sum(path.stat().st_size for path in system.list_files(directory))
        shutil.rmtree(directory)
        # Keeps the file system's work on the deleted files out of the next backend's trial.
        os.sync()
        return {"save": save_seconds, "load": load_seconds, "size": size}

    def get_summary(self) -> dict[str, Any]:
        return {
            "losses": [float(loss) for loss in self._losses],
            "norms": [float(norm) for norm in self._norms if norm is not None],
            "peak_rss": system.get_peak_memory(),
        }

    def _generate_batches(self, shapes: Sequence[BatchShape]) -> list[torch.Tensor]:
        """The data of the next steps, on the device."""
        return [
            models.generate_micro_batches(
                self._workload, shape, self._vocabulary_size, step, self._rank
            ).to(self._device)
            for step, shape in enumerate(shapes, start=len(self._losses))
        ]

    def _accumulate_gradients(self, micro_batches: torch.Tensor) -> None:
        for index, tokens in enumerate(micro_batches):
            loss = self._backend.run_micro_batch(tokens, index, len(micro_batches))
        self._losses.append(loss.detach())

    def _run_iteration(self, drain: bool) -> float:
        """Returns the seconds in `step()`, plus those of the drain if `drain` is set."""
        self._accumulate_gradients(*self._generate_batches([self._default_shape]))
        if drain and self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        start = time.perf_counter()
        self._norms.append(self._backend.step())
        if drain:
            self._drain()
        return time.perf_counter() - start

    def _run_pipelined(self, batches: Sequence[torch.Tensor]) -> list[float]:
        """Returns two durations for each batch: its micro-batches', then that of `step()`."""
        timestamps = [device_metrics.Timestamp(self._device)]
        for micro_batches in batches:
            self._accumulate_gradients(micro_batches)
            timestamps.append(device_metrics.Timestamp(self._device))
            self._norms.append(self._backend.step())
            timestamps.append(device_metrics.Timestamp(self._device))
        return [end.get_seconds_since(start) for start, end in pairwise(timestamps)]

    def _get_counters(self) -> dict[str, float]:
        return {"cpu_seconds": time.process_time(), **self._backend.get_counters()}

    def _drain(self) -> None:
        self._backend.drain()
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def _compute_next_losses(self, step_count: int) -> list[float]:
        for _ in range(step_count):
            self._run_iteration(drain=True)
        return [float(loss) for loss in self._losses[len(self._losses) - step_count :]]


def _all_reduce_any(condition: bool) -> bool:
    true_count = torch.tensor(int(condition))
    dist.all_reduce(true_count)
    return bool(true_count)


def _join_process_group(job: Job, rank: int, scratch_directory: Path) -> torch.device:
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.world_size)),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // job.world_size, 1))
    device, backend = torch.device("cpu"), "gloo"
    if job.options.device == "cuda":
        device, backend = torch.device("cuda", rank), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    store = (scratch_directory / "store").as_uri()
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=job.world_size)
    return device


def serve_commands(job: Job, rank: int, scratch_directory: Path, driver: Connection) -> None:
    """Answers `(method, arguments)` with `(error, result)` until the driver ends the process."""
    system.exit_with_parent()
    # Keeps the collector's passes over the imported modules out of the timings.
    gc.freeze()
    with job.log_path.open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    # The driver sends this signal after a timeout, so that the log shows where the rank was.
    faulthandler.register(signal.SIGUSR1)
    faulthandler.enable()
    try:
        worker = Worker(job, rank, scratch_directory)
        while True:
            method, arguments = driver.recv()
            driver.send((None, getattr(worker, method)(*arguments)))
    except Exception as error:
        traceback.print_exc()
        driver.send((f"{type(error).__name__}: {error}".splitlines()[0], None))
