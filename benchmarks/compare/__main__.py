"""Benchmarks Shardline against DeepSpeed, FSDP2 and DDP. `make peers` installs dependencies."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

import transformers

from . import chart, deepspeed_operators, deepspeed_peer, driver, machine, report, scores
from .cases import CASES
from .models import WORKLOADS
from .modes import MODES
from .worker import JobOptions

_SUITES = list(dict.fromkeys(case.suite for case in CASES.values()))
_DEFAULT_SUITES = {"cpu": ["main", "shapes", "checkpoints"], "cuda": ["shapes"]}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        epilog=f"Suites: {' '.join(_SUITES)}. Cases: {' '.join(CASES)}. Modes: {' '.join(MODES)}.",
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="SUITE_OR_CASE", help="by default, the device's suites")
    add("--device", choices=_DEFAULT_SUITES, default="cpu")
    add("--swap", type=Path, default=Path("build"), help="a directory on the drive to use")
    add("--output", type=Path, default=Path("build/compare"), help="keeps results of other cases")
    add("--peers", type=Path, default=Path("build/peers"), help="where DeepSpeed is installed")
    add("--rounds", type=int, help="the trials of each backend; 2 to 5 by default")
    add("--trial", type=float, default=1.0, metavar="SECONDS", help="a trial's target duration")
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive(
        "--modes", nargs="+", choices=MODES, metavar="MODE", help="run just these backends"
    )
    add_exclusive("--all-modes", action="store_true", help="add the peers' slower modes")
    add("--smoke", action="store_true", help="use a very small model in every case")
    add("--no-run", action="store_true", help="only build DeepSpeed's operators and the report")
    args = parser.parse_args()
    if unknown := set(args.names) - {*_SUITES, *CASES}:
        parser.error(f"unknown suite or case: {', '.join(sorted(unknown))}")
    if (args.rounds is not None and args.rounds < 1) or args.trial < 0:
        parser.error("--rounds must be 1 or more, and --trial 0 or more")
    if not args.swap.is_dir():
        parser.error(f"--swap {args.swap} is not a directory")
    if not (args.peers / "deepspeed").is_dir():
        parser.error(f"DeepSpeed is not in {args.peers}. Run `make peers`.")
    return args


def main() -> None:
    args = _parse_arguments()
    names = [] if args.no_run else args.names or _DEFAULT_SUITES[args.device]
    output = args.output / "smoke" if args.smoke else args.output
    job_options = JobOptions(args.device, args.swap.resolve(), output / "logs")
    options = driver.Options(job_options, args.rounds, args.trial)
    job_options.log_directory.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    deepspeed_operators.import_deepspeed(args.peers.resolve(), args.device)
    deepspeed_operators.load_all_operators(args.device)
    description = machine.describe_machine(args.device)

    results_path = output / "results.json"
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    problems = []
    for name, case in CASES.items():
        if name not in names and case.suite not in names:
            continue
        if args.smoke:
            case = dataclasses.replace(case, workload="smoke")
        modes = args.modes or (
            case.get_all_modes() if args.all_modes else scores.select_modes(case, results)
        )
        if not deepspeed_peer.supports_dtype(WORKLOADS[case.workload].dtype):
            print(f"{name}: DeepSpeed does not support this precision here, and is skipped")
            modes = [m for m in modes if MODES[m].backend is not deepspeed_peer.DeepSpeed]
        result = driver.run_case(name, case, modes, options)
        results[name] = result | {"workload": case.workload, "machine": description}
        results_path.write_text(json.dumps(results, indent=1))
        problems += scores.find_problems(name, result)

    if results:
        text = report.format_results(results)
        (output / "results.md").write_text(text)
        chart.draw_chart(results, output / "chart.svg")
        print(f"\n{text}\nThe results and the chart are in {output}.")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
