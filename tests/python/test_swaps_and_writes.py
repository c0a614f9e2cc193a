"""Weights that are swapped in and out, and writes that differ between ranks."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from shardline import Error, UsageError
from support.models import Batch, Net, clone_weights, compute_net_loss
from support.ranks import STAGES
from support.reference import ParityHarness, assert_bitwise_equal, train

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("stage", STAGES)]


@pytest.mark.parametrize("tier", ["none", "nvme"])
def test_averaged_weights_can_be_swapped_in_and_out(rank, stage, tier):
    harness = ParityHarness(rank, Net(), stage, tier)
    harness.train(1)
    average, trained = Net(), clone_weights(harness.model)
    backups = [parameter.data for parameter in harness.model.parameters()]
    for parameter, other in zip(harness.model.parameters(), average.parameters(), strict=True):
        parameter.data = other.data
    with torch.no_grad():
        assert compute_net_loss(harness.model, Batch()) == compute_net_loss(average, Batch())
        with harness.engine.gathered():
            assert compute_net_loss(harness.model, Batch()) == compute_net_loss(average, Batch())
    harness.engine.export(rank.directory / "average")
    harness.engine.save(rank.directory / "saved")
    with pytest.raises(Error, match="no save"):
        harness.engine.load(rank.directory / "absent")
    assert_bitwise_equal(
        load_file(rank.directory / "average/model.safetensors"), clone_weights(average)
    )
    assert_bitwise_equal(clone_weights(harness.model), clone_weights(average))
    for parameter, backup in zip(harness.model.parameters(), backups, strict=True):
        parameter.data = backup
    del backups, backup
    assert_bitwise_equal(clone_weights(harness.model), trained)
    harness.train(1)


def test_rejects_single_rank_write_until_it_is_broadcast(rank, stage):
    model = Net()
    engine = rank.create_engine(model, stage, optimizer={"lr": 0})

    def write_and_step():
        with engine.gathered(), torch.no_grad():
            if rank.index == 1:
                model.head.weight.fill_(7)
        engine.backward(compute_net_loss(model, Batch()))
        engine.step()

    with pytest.raises(UsageError, match=r"'head\.weight' was written on some ranks only"):
        write_and_step()

    with engine.gathered(write=True), torch.no_grad():
        if rank.index == 0:
            model.head.weight.fill_(3)
    engine.step()
    assert (model.head.weight == 3).all()


@pytest.mark.parametrize("next_call", ["step", "save"])
def test_detects_single_rank_data_write_before_save(rank, stage, next_call):
    model = Net()
    engine = rank.create_engine(model, stage, "cpu")
    train(model, engine, rank, step_count=1)

    def write_and_continue_training():
        with engine.gathered():
            model.head.weight.data[3, 3] += rank.index
        train(model, engine, rank, step_count=1)
        engine.step() if next_call == "step" else engine.save(rank.directory / "saved")

    with pytest.raises(
        Error, match=r"'head\.weight'.* written on some ranks only|lost the connection to rank"
    ):
        write_and_continue_training()
    assert not (rank.directory / "saved").exists()


def test_load_replaces_swapped_in_weights(rank, stage):
    engine = rank.create_engine(model := Net(), stage)
    saved = clone_weights(model)
    engine.save(rank.directory / "saved")
    model.head.weight.data = other = torch.ones_like(model.head.weight)
    engine.load(rank.directory / "saved")
    assert_bitwise_equal(clone_weights(model), saved)
    assert (other == 1).all()


def test_single_rank_can_modify_and_restore_unsharded_weights(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    if rank.index == 0 and stage < 3:
        saved = clone_weights(harness.model)
        harness.model.load_state_dict(Net().state_dict())
        harness.model.load_state_dict(saved)
    harness.train(1)


def test_precision_leaves_batch_norm_in_the_dtype_of_its_statistics(rank, stage):
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4))
    engine = rank.create_engine(model, stage, precision="bf16")
    norms = train(
        model, engine, rank, loss_fn=lambda m, b: m(b.create_values(2, 3, 8).bfloat16()).max()
    )
    assert all(0 < norm < torch.inf for norm in norms)
    assert (model[0].weight.dtype, model[1].weight.dtype) == (torch.bfloat16, torch.float32)
