"""Runs the import command, and reads its result."""

from pathlib import Path

import pytest
import torch.distributed as dist
from safetensors.torch import load_file

from support.processes import run_command

FOREIGN_DATA = Path(__file__).parents[2] / "data/foreign"


def import_on_first_rank(rank, source, *options):
    directory = rank.directory / "imported"
    dist.barrier()
    if rank.index == 0:
        run_command("import", source, directory, *options)
    dist.barrier()
    return directory


def read_saved_tensors(directory):
    return {k: v for path in directory.glob("state-*") for k, v in load_file(path).items()}


def assert_import_fails(source, parent_directory, message, *options):
    """The import exits with `message`, and creates nothing in `parent_directory`."""
    with pytest.raises(SystemExit, match=message):
        run_command("import", source, parent_directory / "new/imported", *options)
    assert not (parent_directory / "new").exists()
