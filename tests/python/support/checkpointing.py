"""A training run with every kind of state that a checkpoint must restore."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from support.models import Batch, Block, compute_net_loss
from support.ranks import Rank, RankPool
from support.reference import snapshot_state


class StatefulBlock(Block):
    """Has dropout, and a buffer whose value differs between ranks."""

    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mean", torch.zeros(()))
        self.down.bias.requires_grad_(False)

    def forward(self, x):
        self.mean.lerp_(x.detach().float().mean(), 0.5)
        return super().forward(nn.functional.dropout(x - self.mean.item(), 0.2))


def run_steps(model, engine, rank, step_indices):
    """Block 1 is unused in steps 0 and 3, and step 2 overflows and is skipped."""
    reports = []
    for step_index in step_indices:
        block_order = (0, 2) if step_index in (0, 3) else (0, 1, 2)
        loss = compute_net_loss(model, Batch(rank.index, step_index), block_order=block_order)
        engine.backward(loss * (torch.inf if step_index == 2 else 1))
        report = engine.step()
        reports.append((report.lr, report.loss_scale, report.skipped or report.grad_norm))
    return reports


def snapshot_full_state(model, engine):
    with engine.gathered():
        state = snapshot_state(model, engine)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    counters = [engine.stats()[key] for key in ("steps", "skipped_steps")]
    return {**state, "buffers": buffers, "counters": [*counters, engine.optimizer.loss_scale]}


def run_in_new_processes(function, world_size, directory, **arguments):
    """For `launcher` tests: runs `function(rank, directory, ...)` in new worker processes."""
    pool = RankPool()
    rank = Rank(world_size, Path(tempfile.mkdtemp(dir=directory)))
    pool.run(function, {"rank": rank, "directory": directory, **arguments})
    pool.stop()


def save_result(rank, directory, name, value):
    torch.save(value, directory / f"{name}-{rank.index}")


def load_result(directory, name, index):
    return torch.load(directory / f"{name}-{index}")
