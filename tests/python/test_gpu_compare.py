"""The benchmark behind `make gpu-compare`, on the CPU with a very small model and no DeepSpeed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import get_python_environment

pytestmark = [pytest.mark.launcher, pytest.mark.needs("torch>=2.11", "transformers>=5", "peft")]

ROOT = Path(__file__).parents[2]

# Runs the "ram" case three times with faulty backends, in one process to import torch only once.
FAULTY_BENCHMARKS = """
import dataclasses, sys, time
from benchmarks.compare import machine
from benchmarks.compare.gpu.__main__ import main
from benchmarks.compare.modes import MODES
from benchmarks.compare.torch_peers import MasterWeights

class Raising(MasterWeights):
    def step(self):
        raise ValueError("injected failure")

class Hanging(MasterWeights):
    def step(self):
        time.sleep(1000)

class Unscaled(MasterWeights):
    def run_micro_batch(self, tokens, index, micro_batch_count):
        return super().run_micro_batch(tokens, index, 1)

backends = {"shardline-ram": Raising, "reflow-ram": Hanging, "fsdp2-ram": Unscaled}
for mode, backend in backends.items():
    MODES[mode] = dataclasses.replace(MODES[mode], backend=backend, options={})
machine.measure_disk_bandwidth = lambda directory: {}  # It writes gigabytes.

directory = sys.argv[1]
for name, options in {
    "wrong": "--modes shardline-ram plain fsdp2-ram",
    "hang": "--modes reflow-ram --timeout=1",
    "deadline": "--deadline=0",
}.items():
    sys.argv[1:] = f"--device=cpu --smoke --cases=ram {options}".split()
    sys.argv += [f"--swap={directory}", f"--output={directory}/{name}"]
    try:
        main()
    except SystemExit:
        print(f"{name} exited with an error")
"""


def run_on_one_core(*arguments):
    """With one core the workers use one thread, which does not spin while the machine is busy."""
    core = max(os.sched_getaffinity(0))
    command = ["taskset", "--cpu-list", str(core), sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, cwd=ROOT, env=get_python_environment(), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_measures_every_shape_of_every_installed_backend(tmp_path):
    options = "--device=cpu", "--smoke", f"--swap={tmp_path}", f"--output={tmp_path}"
    run_on_one_core("-m", "benchmarks.compare.gpu", *options)
    results = json.loads((tmp_path / "results.json").read_text())
    assert all(results["bandwidth"][key] > 0 for key in ("dram", "read", "write"))
    tables, _, missing = (tmp_path / "results.md").read_text().partition("## Not measured")
    trial_count = 0
    for name, case in results["cases"].items():
        for mode, run in case["modes"].items():
            needs_deepspeed = mode.startswith(("deepspeed", "reflow"))
            assert (f"- {name}, {mode}:" in missing) == needs_deepspeed
            assert len(run["trials"]) == (0 if needs_deepspeed else len(case["shapes"]))
            assert all(min(trial["iteration_seconds"]) > 0 for trial in run["trials"])
            trial_count += len(run["trials"])
    assert tables.count("% |\n") == trial_count > 0
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "results.md", "logs"}


def test_reports_exceptions_wrong_gradients_hangs_and_the_deadline(tmp_path):
    output = run_on_one_core("-c", FAULTY_BENCHMARKS, tmp_path)
    assert re.findall(r"(\w+) exited with an error", output) == ["wrong", "hang"]
    reports = {path.parent.name: path.read_text() for path in tmp_path.glob("*/results.md")}

    assert "shardline-ram failed: ValueError: injected failure" in reports["wrong"]
    assert "injected failure" in (tmp_path / "wrong/logs/ram.shardline-ram.log").read_text()
    assert "ram, plain:" not in reports["wrong"]
    assert "the norms of fsdp2-ram are off" in reports["wrong"]

    assert re.search("reflow-ram failed: .* timed out after 1 s", reports["hang"])
    assert "most recent call first" in (tmp_path / "hang/logs/ram.reflow-ram.log").read_text()

    assert "- ram, plain: 1 x 4 tokens, 1 x 16 tokens" in reports["deadline"]
    assert not list((tmp_path / "deadline/logs").iterdir())
