"""Builds Shardline for this machine's GPU, runs every check that needs one, and prints a table."""

import argparse
import os
import re
import shutil
import sys
from pathlib import Path

from gpu_build import BUILD_DIRECTORY, WORK_DIRECTORY, create_build_step, prepare_machine
from step_runner import Step, format_result, run_steps

MODEL_DIRECTORY = WORK_DIRECTORY / "model"
MIN_ADAM_BANDWIDTH_FRACTION = 0.9  # Of a device-to-device copy.
ENGINE_TEST_SHARD_COUNT = 4
CORE_COUNT = len(os.sched_getaffinity(0))
CHECK_TIMEOUT_SECONDS = max(200, 1600 // CORE_COUNT)


def find_last_count(pattern: str, log: str) -> int:
    return int(matches[-1]) if (matches := re.findall(pattern, log)) else 0


def parse_gtest_log(log: str) -> tuple[bool, str]:
    passed, failed, skipped = (
        find_last_count(rf"\[ +{word} +\] (\d+) test", log)
        for word in ("PASSED", "FAILED", "SKIPPED")
    )
    return passed > 0 and not skipped, f"{passed} passed, {failed} failed, {skipped} skipped"


def parse_sanitizer_log(log: str) -> tuple[bool, str]:
    sanitizer_summaries = re.findall(r"=+ (\w+ SUMMARY.*)", log)
    passed, summary = parse_gtest_log(log)
    return passed and bool(sanitizer_summaries), "; ".join([summary, *sanitizer_summaries[-1:]])


def parse_pytest_log(log: str) -> tuple[bool, str]:
    """Tests may skip without NCCL or an optional package, but not without a GPU."""
    passed, failed, skipped = (
        find_last_count(rf"(\d+) {word}", log) for word in ("passed", "failed", "skipped")
    )
    reasons = sorted(set(re.findall(r"^SKIPPED \[\d+\] \S+ (.*)", log, re.MULTILINE)))
    summary = "; ".join([f"{passed} passed, {failed} failed, {skipped} skipped", *reasons])
    return passed > 0 and not any("sees no GPU" in reason for reason in reasons), summary


def parse_benchmark_log(log: str) -> tuple[bool, str]:
    rates = dict(re.findall(r"^(\S.{42}) .* ([\d.]+) +\d+%$", log, re.MULTILINE))
    copy_rate = next((float(rate) for name, rate in rates.items() if name.startswith("copy")), 0)
    adam_rates = {name.split()[1]: float(rate) for name, rate in rates.items() if "AdamW" in name}
    if not copy_rate or not adam_rates:
        return False, "no measurements"
    fractions = ", ".join(f"{dtype} {rate / copy_rate:.1%}" for dtype, rate in adam_rates.items())
    summary = (
        f"Adam: {fractions} of a copy's {copy_rate:.0f} GB/s "
        f"(minimum {MIN_ADAM_BANDWIDTH_FRACTION:.0%})"
    )
    return min(adam_rates.values()) >= MIN_ADAM_BANDWIDTH_FRACTION * copy_rate, summary


def parse_training_log(log: str) -> tuple[bool, str]:
    losses = re.findall(r"^held-out loss \w+: +(\S+)$", log, re.MULTILINE)
    device = re.search(r"device: (\S+)", log)
    if len(losses) != 2 or not device:
        return False, "no held-out losses"
    before, after = losses
    return float(after) < float(before), f"held-out loss {before} -> {after} on {device[1]}"


def create_cpp_steps(device: str) -> list[Step]:
    def create_command(test_filter: str) -> list[str | Path]:
        return [BUILD_DIRECTORY / "tests" / "cpp" / "gpu_test", f"--gtest_filter={test_filter}"]

    contract, kernels = f"*/Contract.*/{device}", f"*/Kernel.*/{device}"
    steps = [
        Step(name, create_command(test_filter), CHECK_TIMEOUT_SECONDS, parse_gtest_log)
        for name, test_filter in (("contract", contract), ("kernels", kernels))
    ]
    engine = create_command(f"*/{device}-{contract}:{kernels}")
    for index in range(ENGINE_TEST_SHARD_COUNT):
        environment = {
            "GTEST_TOTAL_SHARDS": str(ENGINE_TEST_SHARD_COUNT),
            "GTEST_SHARD_INDEX": str(index),
            "RC_PARAMS": "seed=1",
        }
        name = f"engine-{index}"
        steps.append(Step(name, engine, CHECK_TIMEOUT_SECONDS, parse_gtest_log, environment))
    if device == "cuda" and shutil.which("compute-sanitizer"):
        for tool in ("memcheck", "racecheck"):
            sanitizer = ["compute-sanitizer", "--error-exitcode=1", f"--tool={tool}"]
            command = [*sanitizer, *create_command(kernels)]
            steps.append(Step(tool, command, CHECK_TIMEOUT_SECONDS, parse_sanitizer_log))
    elif device == "cuda":
        print("compute-sanitizer is not installed, so memcheck and racecheck do not run.")
    return steps


def create_python_steps(device: str) -> list[Step]:
    def create_step(name: str, file: str, selection: str = "", **environment: str) -> Step:
        command = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-v", "-rfEs"]
        command += [f"--basetemp={WORK_DIRECTORY / f'tmp-{name}'}", "--maxfail=10"]
        command += ["-k", selection, f"tests/python/{file}"]
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "SHARDLINE_TEST_DEVICE": device}
        return Step(name, command, CHECK_TIMEOUT_SECONDS, parse_pytest_log, environment)

    steps = [
        create_step("python-1-rank", "test_gpu.py", "not 2ranks"),
        create_step("python-2-ranks", "test_gpu.py", "2ranks and not nccl"),
        create_step("python-autograd", "test_gpu_autograd.py"),
        create_step("python-features", "test_gpu_features.py"),
    ]
    if device == "cuda":
        nccl = {"SHARDLINE_TEST_COLLECTIVES": "nccl", "NCCL_DEBUG": "WARN"}
        # Each engine creates a communicator, so tiers and dtypes are left to the other steps.
        selection = "2ranks and not (gloo or 16_bits or offloaded or nvme or from_the_cpu or fp16)"
        steps.append(create_step("nccl", "test_gpu.py", selection, **nccl))
        steps.append(create_step("nccl-features", "test_gpu_features.py", "2ranks", **nccl))
    return steps


def create_training_steps(device: str) -> list[Step]:
    finetune: list[str | Path] = [
        sys.executable,
        "examples/finetune.py",
        "--model",
        MODEL_DIRECTORY,
    ]
    environment = {"OMP_NUM_THREADS": str(max(1, CORE_COUNT // 2))}  # The two run at once.
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return [
        Step(
            name,
            [*finetune, "--config", config],
            CHECK_TIMEOUT_SECONDS,
            parse_training_log,
            environment,
        )
        for name, config in (
            ("train-ram", "configs/zero2-cpu.yaml"),
            ("train-nvme", "configs/zero3-nvme.yaml"),
        )
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--logs", type=Path, default=WORK_DIRECTORY / "logs", metavar="DIRECTORY")
    args = parser.parse_args()
    log_directory = args.logs.resolve()
    machine = prepare_machine(args.device)

    build = create_build_step(machine, "gpu_test", "gpu_limits", "_native")
    save_model = Step("model", [sys.executable, "scripts/random_model.py", MODEL_DIRECTORY], 300)
    results = run_steps([build, save_model], log_directory)
    if results[0].passed:
        if args.device == "cuda":  # Alone, since it measures bandwidth.
            benchmark = BUILD_DIRECTORY / "benchmarks" / "gpu_limits"
            step = Step("benchmarks", [benchmark], 60, parse_benchmark_log)
            results += run_steps([step], log_directory)
        checks = create_cpp_steps(args.device) + create_python_steps(args.device)
        results += run_steps(checks, log_directory)
        results += run_steps(create_training_steps(args.device), log_directory)

    table = "\n".join([machine.description, *map(format_result, results)])
    (log_directory / "summary.txt").write_text(f"{table}\n")
    print(f"\nLogs are in {log_directory}.\n{table}")
    sys.exit(not all(result.passed for result in results))


if __name__ == "__main__":
    main()
