"""Benchmarks Shardline against its peers on one GPU. `make gpu-compare` builds dependencies."""

import argparse
import math
import multiprocessing
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import transformers

from .. import deepspeed_operators, machine, models
from ..deepspeed_peer import DeepSpeed
from ..modes import MODES
from ..worker import JobOptions
from . import report
from .cases import CASES, SweepCase, order_runs
from .sweep import Sweep

# Several times the largest CPU cache.
_BANDWIDTH_BUFFER_SIZE = 2 << 30
_SMOKE_BANDWIDTH_BUFFER_SIZE = 16 << 20


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add(
        "--modes",
        nargs="+",
        choices=MODES,
        default=list(MODES),
        metavar="MODE",
        help="run only these",
    )
    add("--swap", type=Path, default=Path("."), help="a directory on the drive to use")
    add("--output", type=Path, required=True, help="the directory for results and logs")
    add("--peers", type=Path, help="where DeepSpeed is installed; without it, its modes do not run")
    add("--deadline", type=float, default=math.inf, help="when to stop, as a Unix time")
    add("--timeout", type=float, metavar="SECONDS", help="for each start, warm-up and trial")
    add("--smoke", action="store_true", help="use a very small model")
    args = parser.parse_args()
    if not args.swap.is_dir():
        parser.error(f"--swap {args.swap} is not a directory")
    return args


def _create_case_result(case: SweepCase) -> dict[str, Any]:
    parameter_count, trained_count = models.count_parameters(case.workload)
    modes = (*case.modes, *case.optional_modes)
    return {
        "title": f"{case.title}: {case.workload.title}",
        "parameters": parameter_count,
        "trained": trained_count,
        "shapes": list(map(asdict, case.shapes)),
        "modes": {mode: {"trials": [], "losses": [], "norms": []} for mode in modes},
    }


def _import_deepspeed(args: argparse.Namespace, errors: list[str]) -> bool:
    """Returns whether DeepSpeed's modes can run."""
    if args.peers is None:
        return False
    try:
        deepspeed_operators.import_deepspeed(args.peers.resolve(), args.device)
        deepspeed_operators.load_compiled_operators(args.device)
    except Exception as error:  # The other backends still run.
        errors.append(f"Importing DeepSpeed from {args.peers} failed: {error!r}")
        return False
    return True


def _measure_bandwidth(args: argparse.Namespace, errors: list[str]) -> dict[str, float]:
    buffer_size = _SMOKE_BANDWIDTH_BUFFER_SIZE if args.smoke else _BANDWIDTH_BUFFER_SIZE
    rates: dict[str, float] = {}
    try:
        rates |= machine.measure_memory_bandwidth(args.device, buffer_size)
        rates |= machine.measure_disk_bandwidth(args.swap)
    except (RuntimeError, OSError, multiprocessing.TimeoutError) as error:
        errors.append(f"Measuring bandwidth failed: {error!r}")
    return rates


def main() -> None:
    args = _parse_arguments()
    job_options = JobOptions(args.device, args.swap.resolve(), args.output / "logs")
    job_options.log_directory.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    cases = {name: CASES[name] for name in args.cases}
    if args.smoke:
        cases = {name: case.shrink_for_smoke_test() for name, case in cases.items()}
    if args.timeout is not None:
        cases = {name: replace(case, timeout_seconds=args.timeout) for name, case in cases.items()}

    errors: list[str] = []
    has_deepspeed = _import_deepspeed(args, errors)
    results = {
        "machine": machine.describe_machine(args.device),
        "bandwidth": _measure_bandwidth(args, errors),
        "errors": errors,
        "cases": {name: _create_case_result(case) for name, case in cases.items()},
    }
    sweep = Sweep(results, job_options, args.output, args.deadline)
    sweep.save_results()
    for name, mode in order_runs(cases):
        if mode in args.modes and (has_deepspeed or MODES[mode].backend is not DeepSpeed):
            sweep.run_mode(name, cases[name], mode)

    print(f"\n{report.format_results(results)}\nThe results and logs are in {args.output}.")
    if problems := report.find_problems(results):
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
