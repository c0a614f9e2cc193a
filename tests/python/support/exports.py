"""Helpers for the export tests."""

import warnings

import torch

from support.models import Batch
from support.processes import run_command


def compute_logits(model, **inputs):
    with torch.no_grad():
        return model.eval()(**(inputs or {"input_ids": Batch().create_tokens()})).logits


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def export_with_engine_and_cli(rank, engine, dtype_name=None):
    """Asserts that engine.export() and the CLI write the same files. Returns their directory."""
    engine_directory, checkpoint_directory, cli_directory = (
        rank.directory / name for name in ("live", "saved", "later")
    )
    engine.export(
        engine_directory, {None: None, "bf16": torch.bfloat16, "fp32": torch.float32}[dtype_name]
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "An export of this checkpoint")
        engine.save(checkpoint_directory)
    if rank.index == 0:
        run_command(
            "export",
            checkpoint_directory,
            cli_directory,
            *(["--dtype", dtype_name] if dtype_name else []),
        )
        assert read_files(cli_directory) == read_files(engine_directory)
    return engine_directory
