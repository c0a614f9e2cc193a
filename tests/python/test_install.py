"""Properties of an installed package. `make test-oldest` runs these on the wheel."""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import shardline
from support.processes import run_python

pytestmark = pytest.mark.launcher

PACKAGE = Path(shardline.__file__).parent
LIBRARIES = PACKAGE.with_name("shardline.libs")
requires_wheel = pytest.mark.skipif(
    not LIBRARIES.exists(), reason="shardline is not from the wheel"
)

# The libraries that manylinux expects on every system.
SYSTEM_LIBRARY_PATTERN = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so")
TRAINING_SCRIPT = """
import torch, shardline

torch.manual_seed(0)
model, inputs = torch.nn.Linear(4, 1), torch.randn(32, 4)
offload = {"optimizer": "nvme", "paths": ["."]}
config = {"device": "cpu", "zero": {"stage": 3}, "optimizer": {"lr": 0.1}, "offload": offload}
engine = shardline.Engine(model, config)
for _ in range(40):
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    engine.backward(loss)
    engine.step()
    print(loss.item())
"""


def get_libraries_loaded_by_import():
    maps = "open('/proc/self/maps').read()"
    code = f"import json, typing; print({maps}, '=' * 9); import shardline; print({maps})"
    result = run_python("-c", code)
    assert result.returncode == 0, result.stderr
    before, after = (set(re.findall(r"/\S+\.so\S*", part)) for part in result.stdout.split("=" * 9))
    return set(map(Path, after - before))


def test_importing_prints_nothing_and_starts_no_thread():
    check = "len(os.listdir('/proc/self/task')) == 1 and 'torch' not in sys.modules"
    result = run_python("-c", f"import os, sys, shardline; assert {check}")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_import_loads_no_gpu_library(monkeypatch):
    """The first CUDA call loads the driver, and LD_DEBUG logs the attempt even if it fails."""
    monkeypatch.setenv("LD_DEBUG", "files")
    result = run_python("-c", "import shardline")
    requested_libraries = re.findall(r"file=(\S+)", result.stderr)
    assert result.returncode == 0
    assert [name for name in requested_libraries if "shardline/_native" in name]
    assert not [name for name in requested_libraries if re.search("lib(cuda|nccl|nvidia)", name)]


def test_training_needs_no_compiler_and_no_writable_home(tmp_path):
    empty = tmp_path / "empty"
    empty.mkdir(mode=0o555)
    inherited = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    environment = {**inherited, "HOME": empty, "PATH": empty, "PYTHONPATH": PACKAGE.parent}
    command = [sys.executable, "-c", TRAINING_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first, *_, last = map(float, result.stdout.split())
    assert last < first / 10
    assert not os.listdir(empty)  # File permissions do not apply to root.


@requires_wheel
def test_wheel_loads_only_bundled_and_system_libraries():
    loaded = get_libraries_loaded_by_import()
    external = [path for path in loaded if LIBRARIES != path.parent != PACKAGE]
    assert loaded >= set(LIBRARIES.iterdir())
    assert [path for path in external if not SYSTEM_LIBRARY_PATTERN.match(path.name)] == []


@requires_wheel
def test_wheel_has_licence_for_each_library():
    read = importlib.metadata.distribution("shardline").read_text
    index = dict(re.findall(r"^(.+): (\S+\.txt)", read("licenses/bundled/INDEX.txt"), re.MULTILINE))
    for component in [*os.listdir(LIBRARIES), "nanobind, compiled in"]:
        assert "copyright" in read(f"licenses/bundled/{index[component]}").lower(), component
    assert "Apache License" in read("licenses/LICENSE")


@requires_wheel
def test_wheel_has_type_stubs_and_cli(tmp_path):
    assert {"py.typed", "_native.pyi"} <= set(os.listdir(PACKAGE))
    command = [Path(sysconfig.get_path("scripts"), "shardline"), "--help"]
    assert "plan" in subprocess.check_output(command, cwd=tmp_path, text=True)
