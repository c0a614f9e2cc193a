"""Each config that ships with the project trains."""

import os
from pathlib import Path

import pytest

import shardline
from support.markers import requires_cpu_fp16
from support.models import Batch, Net, compute_net_loss
from support.reference import train

CONFIGS = [
    pytest.param(path, id=path.stem, marks=[requires_cpu_fp16] if path.stem == "fp16" else [])
    for path in sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    if path.stem != "moe-nvme"  # It needs experts, and runs with its example.
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("config", CONFIGS)
def test_loss_decreases(rank, config):
    cpu_config_path = rank.directory / f"{rank.index}.yaml"
    cpu_config_path.write_text(f"{config.read_text()}\ndevice: cpu\n")
    previous_directory = Path.cwd()
    os.chdir(rank.directory)  # Relative swap paths resolve against it.
    model = Net()
    engine = shardline.Engine(model, cpu_config_path)
    os.chdir(previous_directory)
    engine.optimizer.param_groups[0]["lr"] = 0.01
    before = compute_net_loss(model, Batch()).item()
    train(model, engine, rank, 10, loss_fn=lambda m, _: compute_net_loss(m, Batch()))
    assert compute_net_loss(model, Batch()).item() < before
    engine.close()
