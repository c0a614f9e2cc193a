"""Stored checkpoints of each format version still load.

To generate the fixtures of a new version, run this file as a script with the output directory.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from support.ranks import Rank, RankPool

DATA = Path(__file__).parents[1] / "data"
MOMENTS = ("fp32", "int8")
FROZEN_VALUES = torch.tensor([1.5, -2.0, 0.25, 3.0, 8.0])


def create_model_and_engine(rank, moments, *args):
    model = nn.Module()
    model.weight = nn.Parameter(torch.randn(3, 100))
    model.frozen = nn.Parameter(torch.randn(5), requires_grad=False)
    model.register_buffer("seen", torch.zeros(2, dtype=torch.int64))
    loss_scale = {"type": "dynamic", "initial": 8, "growth_interval": 1}
    sections = {"precision": "bf16", "optimizer": {"moments": moments}, "loss_scale": loss_scale}
    return model, rank.create_engine(model, *args, **sections)


def collect_values(model, engine):
    values = {**model.state_dict(), **engine.full_state("weight"), "draw": torch.rand(1)}
    values.update(steps=engine.stats()["steps"], loss_scale=engine.optimizer.loss_scale)
    return {key: torch.as_tensor(value).float().numpy() for key, value in values.items()}


def run_backward(model, engine):
    engine.backward((model.weight * torch.randn(3, 100)).sum())


def write_fixture(rank, directory, moments):
    """The int8 checkpoint also has pending gradients, and excludes the frozen weight."""
    model, engine = create_model_and_engine(rank, moments, 1)
    torch.manual_seed(rank.index)
    for _ in range(3):
        run_backward(model, engine)
        engine.step()
    model.seen += 7 + rank.index
    is_partial = moments == "int8"
    if is_partial:
        model.frozen.data.copy_(FROZEN_VALUES)
        run_backward(model, engine)
        with engine.no_sync():
            run_backward(model, engine)
    extra = {"epoch": 4, "order": (torch.arange(3), b"\xff")}
    engine.save(directory / moments, extra, exclude_frozen_parameters=is_partial)
    values = collect_values(model, engine)
    if is_partial:
        values["gradient"] = engine.full_grad("weight").numpy()
    if rank.index == 0:
        np.savez_compressed(directory / f"{moments}.npz", **values)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("moments", MOMENTS)
def test_each_version_loads(rank, version, moments):
    directory = DATA / f"checkpoint-v{version}"
    assert json.loads((directory / moments / "manifest.json").read_text())["version"] == version
    expected = dict(np.load(directory / f"{moments}.npz"))
    model, engine = create_model_and_engine(rank, moments, 3, "nvme")
    if "gradient" in expected:
        model.frozen.data.copy_(FROZEN_VALUES)
    extra = engine.load(directory / moments)
    assert (extra["epoch"], extra["order"][0].tolist(), extra["order"][1]) == (
        4,
        [0, 1, 2],
        b"\xff",
    )

    actual = collect_values(model, engine)
    if "gradient" in expected:
        actual["gradient"] = engine.full_grad("weight").numpy()
    expected["seen"] += rank.index
    assert (actual.pop("draw") == expected.pop("draw")) == ((rank.index, rank.world_size) == (0, 2))
    np.testing.assert_equal(actual, expected)


if __name__ == "__main__":
    pool = RankPool()
    for moments_dtype in MOMENTS:
        with tempfile.TemporaryDirectory() as scratch:
            rank_context = Rank(2, Path(scratch))
            pool.run(
                write_fixture,
                {"rank": rank_context, "directory": Path(sys.argv[1]), "moments": moments_dtype},
            )
    pool.stop()
