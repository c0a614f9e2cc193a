"""Runs the shardline CLI, and new Python processes for tests that cannot use a forked rank."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import shardline
from shardline._cli import main


def get_python_environment():
    path = os.pathsep.join(str(Path(file).parents[1]) for file in (__file__, shardline.__file__))
    return {**os.environ, "PYTHONPATH": path}


def run_python(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=get_python_environment(),
        capture_output=True,
        text=True,
    )


def run_command(*arguments):
    """Runs the shardline CLI in this process, and returns its stdout."""
    argv = mock.patch("sys.argv", ["shardline", *map(str, arguments)])
    with argv, contextlib.redirect_stdout(io.StringIO()) as output:
        main()
    return output.getvalue()
