"""Checks that resource usage is stable over a long run, and scales linearly with model size.

Two ranks train at stage 3 with full NVMe offload. `make soak` runs it. It exits with an error if a
metric is out of bounds.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import shardline

WORLD_SIZE = 2
MIB = 1 << 20
SAMPLE_COUNT = 10
# The allowed increase of each metric after the first fifth of the run. A checkpoint's JSON varies
# in length.
MAX_DRIFT = {"memory MiB": 4.0, "descriptors": 0, "threads": 0, "swap MiB": 0, "saved MiB": 0.01}
# The tolerance for noise in a ratio. A quadratic cost would grow ten times more than a linear one.
GROWTH_TOLERANCE = 1.5

Metrics = dict[str, float]


class ModelShape(NamedTuple):
    block_count: int
    width: int

    def create_model(self) -> nn.Module:
        def create_block() -> nn.Module:
            return nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, self.width))

        return nn.Sequential(*(create_block() for _ in range(self.block_count)))

    def __str__(self) -> str:
        parameters = self.block_count * self.width * (self.width + 3)
        return f"{4 * self.block_count:,} tensors, {parameters:,} parameters"


GROWTH_CASES = {
    "tensors": (ModelShape(50, 16), ModelShape(500, 16)),
    "parameters": (ModelShape(8, 500), ModelShape(8, 1585)),
}


class TrainingRun:
    def __init__(self, model: nn.Module, width: int, directory: Path) -> None:
        offload = {"optimizer": "nvme", "parameters": "nvme", "paths": [directory / "swap"]}
        config = {
            "device": "cpu",
            "zero": {"stage": 3, "units": ["Sequential"]},
            "offload": offload,
            "max_grad_norm": 1.0,
            "threads": 1,
        }
        self.engine = shardline.Engine(model, config)
        self._model = model
        self._width = width

    def run_iteration(self) -> None:
        inputs = torch.randn(2, self._width)
        self.engine.backward(nn.functional.mse_loss(self._model(inputs), inputs))
        if self.engine.step().skipped:
            raise RuntimeError("The gradient is not finite.")


def read_process_status(key: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_usage(directory: Path) -> Metrics:
    descriptors = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    # Swap files are unlinked, so they are found through their descriptors.
    swap = [link for link in descriptors if link.readlink().is_relative_to(directory / "swap")]
    return {
        "memory MiB": read_process_status("RssAnon") / 1024,
        "descriptors": len(descriptors),
        "threads": read_process_status("Threads"),
        "swap MiB": sum(link.stat().st_size for link in swap) / MIB,
        "saved MiB": sum(path.stat().st_size for path in directory.glob("saved*/**/*")) / MIB,
    }


def run_soak(directory: Path, step_count: int, save_every: int) -> dict[int, Metrics]:
    shape = ModelShape(3, 128)
    training = TrainingRun(shape.create_model(), shape.width, directory)
    samples = {}
    for step in range(1, step_count + 1):
        training.run_iteration()
        if step % save_every == 0:
            training.engine.save(directory / "saved", {"step": step})
        if step % (step_count // SAMPLE_COUNT) == 0:
            training.engine.load(directory / "saved")
            training.engine.synchronize()
            samples[step] = measure_usage(directory)
    training.engine.close()
    return samples


def measure_costs(directory: Path, shape: ModelShape) -> Metrics:
    metrics: Metrics = {}

    @contextlib.contextmanager
    def record_cpu_time(name: str) -> Iterator[None]:
        start = time.process_time()
        yield
        training.engine.synchronize()
        seconds = time.process_time() - start
        metrics[f"{name} CPU s"] = min(seconds, metrics.get(f"{name} CPU s", seconds))

    before = read_process_status("VmRSS")
    model = shape.create_model()
    with record_cpu_time("start-up"):
        training = TrainingRun(model, shape.width, directory)
    for _ in range(2):
        with record_cpu_time("iteration"):
            training.run_iteration()
        with record_cpu_time("save"):
            training.engine.save(directory / "saved")
        with record_cpu_time("load"):
            training.engine.load(directory / "saved")
    metrics["peak memory MiB"] = (read_process_status("VmHWM") - before) / 1024
    training.engine.close()
    return metrics


def run_as_rank(
    rank: int, function: Callable[..., Any], directory: Path, *arguments: object
) -> Any:
    rendezvous_directory = str(directory / "rendezvous")
    os.environ.pop("MASTER_ADDR", None)
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(WORLD_SIZE), SHARDLINE_RENDEZVOUS=rendezvous_directory
    )
    gc.freeze()  # Excludes the imported modules from garbage collection.
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    return function(directory, *arguments)


def run_on_ranks(
    parent_directory: Path, function: Callable[..., Any], *arguments: object
) -> list[Any]:
    """Runs `function` in new processes, so that each measurement has its own peak RSS."""
    with tempfile.TemporaryDirectory(prefix="soak-", dir=parent_directory.resolve()) as name:
        directory = Path(name)
        for subdirectory in ("swap", "rendezvous"):
            (directory / subdirectory).mkdir()
        with ProcessPoolExecutor(WORLD_SIZE, multiprocessing.get_context("fork")) as pool:
            runs = [
                pool.submit(run_as_rank, r, function, directory, *arguments)
                for r in range(WORLD_SIZE)
            ]
            return [run.result() for run in runs]


def check_soak(parent_directory: Path, step_count: int, save_every: int) -> Iterator[str]:
    for rank, samples in enumerate(
        run_on_ranks(parent_directory, run_soak, step_count, save_every)
    ):
        print(f"\nRank {rank}\n{'step':>8}" + "".join(f"{key:>14}" for key in MAX_DRIFT))
        for step, metrics in samples.items():
            print(f"{step:>8}" + "".join(f"{metrics[key]:>14.5g}" for key in MAX_DRIFT))
        rows = list(samples.values())
        for key, allowed in MAX_DRIFT.items():
            early = max(row[key] for row in rows[: SAMPLE_COUNT // 5])
            late = min(row[key] for row in rows[-SAMPLE_COUNT // 5 :])
            if late > early + allowed:
                yield f"{key} rose from {early:.5g} to {late:.5g} on rank {rank}."


def check_growth(parent_directory: Path) -> Iterator[str]:
    for dimension, shapes in GROWTH_CASES.items():
        print(f"\nTen times the {dimension}, maximum over ranks: from {shapes[0]} to {shapes[1]}")
        small, large = (run_on_ranks(parent_directory, measure_costs, shape) for shape in shapes)
        for key in small[0]:
            first, second = (
                max(rank[key] for rank in rank_results) for rank_results in (small, large)
            )
            print(f"{key:>18}{first:>10.3f}{second:>10.3f}{second / first:>8.1f}x")
            if second > 10 * GROWTH_TOLERANCE * first:
                yield f"{key} grew {second / first:.1f} times with ten times the {dimension}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swap", type=Path, default=Path(), help="a directory on the drive to use")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--only", choices=["soak", "growth"])
    options = parser.parse_args()
    if not 0 < options.save_every <= options.steps // SAMPLE_COUNT:
        parser.error(f"--save-every must be from 1 to --steps / {SAMPLE_COUNT}")

    # The first optimizer imports many modules; import them once, before the ranks fork.
    torch.optim.SGD([torch.zeros(())], lr=1)
    problems: list[str] = []
    if options.only != "growth":
        problems += check_soak(options.swap, options.steps, options.save_every)
    if options.only != "soak":
        problems += check_growth(options.swap)
    if problems:
        sys.exit("\n".join(problems))
    print("\nAll metrics are within bounds.")


if __name__ == "__main__":
    main()
