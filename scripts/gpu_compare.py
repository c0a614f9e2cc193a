"""Builds Shardline and DeepSpeed's operators at once, then runs benchmarks.compare.gpu.

Options that are not listed here are passed to that benchmark.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from gpu_build import KIT_PREFIX, WORK_DIRECTORY, create_build_step, prepare_machine
from offline_kit import KIT, add_peer_packages
from step_runner import Step, run_steps

PEERS_DIRECTORY = KIT_PREFIX / "peers"
EXTENSIONS_DIRECTORY = WORK_DIRECTORY / "extensions"
TIME_LIMIT_SECONDS = 515
# A longer build, as on a machine with few cores, extends the time limit by the excess.
BUILD_ALLOWANCE_SECONDS = 240


def prepare_deepspeed() -> None:
    """Provides DeepSpeed, and sets the directory in which its operators are compiled."""
    if not KIT.exists():
        add_peer_packages(PEERS_DIRECTORY, [sysconfig.get_python_version()])
    elif not PEERS_DIRECTORY.is_dir():
        sys.exit(f"{KIT} does not contain DeepSpeed. Run `make offline-kit` again.")
    os.environ["TORCH_EXTENSIONS_DIR"] = str(EXTENSIONS_DIRECTORY)
    remove_stale_locks()


def remove_stale_locks() -> None:
    """A killed build leaves a lock file, on which the next build would wait forever."""
    for lock_file in EXTENSIONS_DIRECTORY.glob("*/lock"):
        lock_file.unlink()


def get_libaio_environment() -> dict[str, str]:
    """Variables with which the async_io operator compiles against the kit's libaio, and loads it.

    Unlike CPATH and LD_LIBRARY_PATH, they do not let the kit shadow torch's headers or libraries.
    """
    library_directory = str(KIT_PREFIX / "lib" / sysconfig.get_config_var("MULTIARCH"))
    return {
        "CPLUS_INCLUDE_PATH": str(KIT_PREFIX / "include"),
        "LIBRARY_PATH": library_directory,
        "LD_RUN_PATH": library_directory,
    }


def main() -> None:
    start_time = time.time()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu uses a very small model")
    add("--output", type=Path, default=WORK_DIRECTORY / "compare", metavar="DIRECTORY")
    add("--time-limit", type=float, default=TIME_LIMIT_SECONDS, metavar="SECONDS")
    args, benchmark_arguments = parser.parse_known_args()
    output_directory = args.output.resolve()
    machine = prepare_machine(args.device)
    prepare_deepspeed()

    options: list[str | Path] = ["--device", args.device, "--peers", PEERS_DIRECTORY]
    build = create_build_step(machine, "_native")
    command = [sys.executable, "-m", "benchmarks.compare.deepspeed_operators", *options]
    environment = get_libaio_environment()
    operators = Step("operators", command, build.timeout_seconds, environment=environment)
    build_result, operators_result = run_steps([build, operators], output_directory / "logs")
    if not build_result.passed:
        sys.exit(f"Building Shardline failed. See {output_directory}/logs/build.log.")
    remove_stale_locks()

    excess_seconds = max(time.time() - start_time - BUILD_ALLOWANCE_SECONDS, 0)
    deadline = start_time + args.time_limit + excess_seconds
    options += ["--output", output_directory, "--deadline", str(deadline), *benchmark_arguments]
    options += ["--smoke"] if args.device == "cpu" else []
    benchmark = subprocess.run(
        [sys.executable, "-u", "-m", "benchmarks.compare.gpu", *options],
        env=os.environ | environment,
    )
    print(f"Total time: {time.time() - start_time:.0f} s.")
    sys.exit(benchmark.returncode != 0 or not operators_result.passed)


if __name__ == "__main__":
    main()
