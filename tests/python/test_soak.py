"""A very short run of `make soak`."""

from pathlib import Path

import pytest

from support.processes import run_python

SCRIPT = Path(__file__).parents[2] / "scripts" / "soak.py"


@pytest.mark.launcher
def test_short_soak_has_stable_usage_and_removes_its_files(tmp_path):
    options = "--only", "soak", "--steps", 40, "--save-every", 4
    result = run_python(SCRIPT, "--swap", tmp_path, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "within bounds" in result.stdout
    assert not list(tmp_path.iterdir())
