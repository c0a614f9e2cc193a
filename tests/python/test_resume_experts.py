"""Expert checkpoints load at a different expert-parallel size."""

import itertools

import pytest
import torch
from torch import nn

import shardline
from support.checkpointing import (
    load_result,
    run_in_new_processes,
    save_result,
    snapshot_full_state,
)
from support.models import Batch, Vectors, compute_language_loss
from support.reference import assert_bitwise_equal, train
from support.transformers_models import create_mixtral


def create_mixtral_engine(rank, stage, tier, expert_size, moments):
    sections = {"experts": {"parallel_size": expert_size}, "optimizer": {"moments": moments}}
    model = create_mixtral()
    if moments == "int8":  # Each expert must consist of complete quantization blocks.
        model.config.intermediate_size = 32
        model = type(model)(model.config)
    return model, rank.create_engine(model, stage, tier, precision="bf16", **sections)


def save_mixtral(rank, directory, moments):
    model, engine = create_mixtral_engine(rank, 2, "nvme", 2, moments)
    train(model, engine, rank, 3, loss_fn=compute_language_loss)
    engine.save(directory / "saved")
    save_result(rank, directory, "middle", snapshot_full_state(model, engine))
    train(model, engine, rank, 3, loss_fn=compute_language_loss)
    expected = snapshot_full_state(model, engine)

    model, engine = create_mixtral_engine(rank, 2, "nvme", 2, moments)
    engine.load(directory / "saved")
    train(model, engine, rank, 3, loss_fn=compute_language_loss)
    assert_bitwise_equal(snapshot_full_state(model, engine), expected)


def load_mixtral(rank, directory, moments):
    layouts = {1: [(0, "none", 1)], 3: [(3, "cpu", 1)], 4: [(3, "nvme", 4), (1, "cpu", 2)]}
    for layout in layouts[rank.world_size]:
        model, engine = create_mixtral_engine(rank, *layout, moments)
        engine.load(directory / "saved")
        assert_bitwise_equal(
            snapshot_full_state(model, engine), load_result(directory, "middle", 0)
        )


@pytest.mark.launcher
@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_expert_shards_saved_on_2_ranks_load_on_1_3_and_4(tmp_path, moments):
    run_in_new_processes(save_mixtral, 2, tmp_path, moments=moments)
    for world_size in (1, 3, 4):
        run_in_new_processes(load_mixtral, world_size, tmp_path, moments=moments)


class LocalExpertsModel(nn.Module):
    """User-defined local experts, each with a buffer. `skips_expert` leaves it unused."""

    def __init__(self, expert_count=1):
        super().__init__()
        self.experts = Vectors(300 * expert_count)
        self.experts.register_buffer("load", torch.rand(expert_count))
        self.dense = Vectors(7)

    def forward(self, slope, skips_expert=False):
        return self.dense(slope) + (0 if skips_expert else self.experts(slope))


LOCAL_EXPERTS = {"parallel_size": 2, "local_parameters": "experts"}


def save_local_experts(rank, directory):
    torch.manual_seed(rank.index)
    engine = rank.create_engine(model := LocalExpertsModel(), experts=LOCAL_EXPERTS)
    for skips_expert in (rank.index == 1, False):
        engine.backward(model(1.0 + rank.index, skips_expert))
        engine.step()
    engine.save(directory / "saved")
    save_result(rank, directory, "local", snapshot_full_state(model, engine))


def load_local_experts(rank, directory):
    engine = rank.create_engine(model := LocalExpertsModel(), 3, "nvme", experts=LOCAL_EXPERTS)
    engine.load(directory / "saved")
    assert_bitwise_equal(
        snapshot_full_state(model, engine), load_result(directory, "local", rank.index % 2)
    )
    with pytest.raises(shardline.CheckpointError, match="different numbers of updates"):
        rank.create_engine(LocalExpertsModel(2)).load(directory / "saved")


@pytest.mark.launcher
def test_local_experts_load_on_their_expert_ranks(tmp_path):
    run_in_new_processes(save_local_experts, 2, tmp_path)
    run_in_new_processes(load_local_experts, 4, tmp_path)


def create_window_engine(rank, expert_size):
    torch.manual_seed(0)
    model = create_mixtral()
    return model, rank.create_engine(model, 1, experts={"parallel_size": expert_size})


def get_gradients(model, engine):
    return {name: engine.full_grad(name) for name, _ in model.named_parameters()}


def save_window(rank, directory, expert_size):
    model, engine = create_window_engine(rank, expert_size)
    engine.backward(compute_language_loss(model, Batch(rank.index, 0)))
    with engine.no_sync():
        engine.backward(compute_language_loss(model, Batch(rank.index, 1)))
    engine.save(directory / f"saved-{expert_size}")
    save_result(rank, directory, f"gradients-{expert_size}", get_gradients(model, engine))


def load_windows(rank, directory):
    for saved_size, expert_size in itertools.product(
        (1, 2), {1, min(rank.world_size, 2), rank.world_size}
    ):
        model, engine = create_window_engine(rank, expert_size)
        engine.load(directory / f"saved-{saved_size}")
        expected = load_result(directory, f"gradients-{saved_size}", 0)
        torch.testing.assert_close(get_gradients(model, engine), expected, rtol=1e-5, atol=1e-8)


@pytest.mark.launcher
def test_unreduced_gradients_of_experts_load_at_any_expert_size(tmp_path):
    for expert_size in (1, 2):
        run_in_new_processes(save_window, 2, tmp_path, expert_size=expert_size)
    for world_size in (1, 2, 4):
        run_in_new_processes(load_windows, world_size, tmp_path)
