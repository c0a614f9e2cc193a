"""Compares moments that are written to disk every fourth step with moments kept in memory."""

import random

import pytest
import torch

from support.markers import FP16
from support.models import Batch, Net, compute_net_loss
from support.reference import assert_bitwise_equal, snapshot_state


def run_training(rank, seed, stage, tier, **sections):
    """Trains with unused blocks, overflows and changing hyperparameters, and samples the state."""
    generator = random.Random(seed)
    torch.manual_seed(0)
    model = Net(width=80)
    sections = {"max_grad_norm": 0.5, "reducer": {"bucket_size": "40KiB"}, **sections}
    engine = rank.create_engine(model, stage, tier, **sections)
    group = engine.optimizer.param_groups[0]
    snapshots = []
    for step in range(14):
        block_order = [
            block for block in range(3) if generator.random() < 0.7 and (step > 2 or block)
        ]
        loss = compute_net_loss(model, Batch(rank.index, step), block_order=block_order)
        engine.backward(loss * (torch.inf if generator.random() < 0.15 else 1))
        group["lr"] = generator.choice([0, 1e-3, 1e-2])
        group["betas"] = generator.choice([(0.9, 0.999), (0.5, 0.9)])
        group["weight_decay"] = generator.choice([0, 0, 0.1])
        engine.step()
        if generator.random() < 0.3:
            snapshots.append(snapshot_state(model, engine))
    engine.synchronize()
    return [*snapshots, snapshot_state(model, engine)], engine.stats()["disk_written_bytes"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", FP16])
@pytest.mark.parametrize(
    ("seed", "stage", "optimizer", "offload"),
    [
        (1, 0, "adamw", {}),
        (2, 2, "adamw", {"host_memory": "450KiB"}),
        (3, 3, "adamw", {"parameters": "nvme"}),
        (4, 1, "adam", {}),
    ],
)
def test_gradient_log_is_bitwise_exact_and_writes_fewer_bytes(
    rank, precision, seed, stage, optimizer, offload
):
    common = {"precision": precision, "optimizer": {"type": optimizer, "weight_decay": 0}}
    expected, _ = run_training(rank, seed, stage, "none", **common)
    with_log, bytes_with_log = run_training(rank, seed, stage, "nvme", offload=offload, **common)
    without_log, bytes_without_log = run_training(
        rank, seed, stage, "nvme", offload={**offload, "gradient_log": False}, **common
    )
    assert_bitwise_equal(with_log, expected)
    assert_bitwise_equal(without_log, expected)
    assert bytes_with_log < bytes_without_log
