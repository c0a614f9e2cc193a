"""Arguments, return values and errors of save() and load()."""

import collections
import fcntl
import os
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardline
from support.checkpointing import StatefulBlock, run_steps
from support.models import Batch, Net, Vectors, clone_weights, compute_net_loss
from support.reference import assert_bitwise_equal, snapshot_state, train


@pytest.mark.ranks(2)
def test_load_discards_later_steps_and_gradients(rank):
    engine = rank.create_engine(model := Net(StatefulBlock), 3, "nvme", precision="bf16")
    run_steps(model, engine, rank, range(2))
    before = snapshot_state(model, engine)
    engine.save(rank.directory / "new" / "saved")
    alias = model.state_dict()["head.weight"]
    run_steps(model, engine, rank, range(3))
    engine.backward(compute_net_loss(model, Batch()))
    assert engine.load(rank.directory / "new" / "saved") is None
    assert_bitwise_equal(snapshot_state(model, engine), before)
    assert_bitwise_equal(alias, before["weights"]["head.weight"])
    assert engine.stats()["steps"] == 2
    assert engine.step().grad_norm == 0


@pytest.mark.ranks(2)
def test_extra_round_trips_per_rank(rank):
    extra = {
        "rank": rank.index,
        3: (1.5, float("inf"), None, True, "é\ud83d", b"\0", b""),
        ("a", 1): [{2, 3}, collections.Counter([4, 4]), torch.Size([2])],
        "large": 2**80,
    }
    tensors = [torch.rand(2, 3).t().bfloat16(), torch.tensor(True), torch.ones(0, 2).cdouble()]
    arrays = [np.arange(6).reshape(2, 3).T, np.float32(2.5), np.zeros((0, 1))]
    engine = rank.create_engine(Net())
    engine.save(rank.directory / "saved", [extra, tensors, arrays])
    loaded = engine.load(rank.directory / "saved")
    assert loaded[0] == extra
    assert type(loaded[0]["a", 1][1]) is collections.Counter
    assert_bitwise_equal(loaded[1], tensors)
    for actual, expected in zip(loaded[2], arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.ranks(2)
def test_rejects_extra_that_requires_pickle_on_all_ranks(rank):
    engine = rank.create_engine(model := Net())
    extra = {"loader": [random.Random() if rank.index else 0]}
    with pytest.raises(shardline.Error, match=r"extra\['loader'\]\[0\] is a Random"):
        engine.save(rank.directory / "saved", extra)
    for array in (np.ma.masked_equal([1, 2], 2), np.array(["text"])):
        with pytest.raises(shardline.UsageError, match="tolist"):
            engine.save(rank.directory / "saved", array)
    circular = []
    circular.append(circular)
    with pytest.raises(shardline.UsageError, match="circular"):
        engine.save(rank.directory / "saved", circular)
    assert not (rank.directory / "saved").exists()
    train(model, engine, rank)


def test_load_restores_scheduled_lr_and_keeps_changed_hyperparameter(rank):
    def create_engine(**optimizer):
        engine = rank.create_engine(model := Net(), optimizer=optimizer)
        return model, engine, torch.optim.lr_scheduler.StepLR(engine.optimizer, 1, 0.5)

    _, engine, scheduler = create_engine(lr=1.0)
    engine.step()
    scheduler.step()
    engine.save(rank.directory / "saved", scheduler.state_dict())
    _, engine, scheduler = create_engine(lr=1.0, weight_decay=0.3)
    scheduler.load_state_dict(engine.load(rank.directory / "saved"))
    assert engine.step().lr == 0.5
    assert engine.optimizer.param_groups[0]["weight_decay"] == 0.3


def test_load_matches_group_learning_rates_by_parameters(rank):
    def create_engine(*groups):
        vectors = (model := Vectors(1, 2, 3)).vectors
        groups = [{"params": [vectors[i] for i in indices], "lr": lr} for indices, lr in groups]
        return rank.create_engine(model, param_groups=groups)

    def load_learning_rates(*groups):
        (engine := create_engine(*groups)).load(rank.directory / "saved")
        return [group["lr"] for group in engine.optimizer.param_groups]

    engine = create_engine(([0], 1.0), ([1, 2], 8.0))
    for group in engine.optimizer.param_groups:
        group["lr"] /= 2
    engine.save(rank.directory / "saved")
    assert load_learning_rates(([2, 1], 8.0), ([0], 1.0)) == [4, 0.5]
    assert load_learning_rates(([1], 7.0), ([0], 1.0), ([2], 9.0)) == [7, 0.5, 9]


def test_tilde_expands_to_home_directory(rank):
    engine = rank.create_engine(Net())
    with mock.patch.dict(os.environ, HOME=str(rank.directory)):
        engine.save("~/saved", 5)
        engine.export("~/model")
        assert engine.load("~/saved") == 5
    assert (rank.directory / "saved/manifest.json").exists()
    assert (rank.directory / "model/model.safetensors").exists()


def create_wider_model():
    return Net(width=14)


def create_model_with_extra_parameter():
    model = Net()
    model.more = nn.Parameter(torch.ones(1))
    return model


def create_model_with_missing_parameter():
    model = Net()
    model.head.bias = None
    return model


def create_model_with_buffer():
    model = Net()
    model.register_buffer("seen", torch.ones(1))
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model_factory", "message"),
    [
        (
            create_wider_model,
            r"'embed.weight' has shape \[37, 13\] in the checkpoint but \[37, 14\] in the model",
        ),
        (create_model_with_extra_parameter, "'more' is missing from the checkpoint"),
        (
            create_model_with_missing_parameter,
            "'head.bias' is in the checkpoint but not in the model",
        ),
        (create_model_with_buffer, "buffer 'seen' is missing from the checkpoint"),
    ],
)
def test_rejects_mismatched_model_without_changing_state(rank, model_factory, message):
    rank.create_engine(Net()).save(rank.directory / "saved")
    engine = rank.create_engine(model := model_factory())
    train(model, engine, rank)
    before = snapshot_state(model, engine)
    with pytest.raises(shardline.CheckpointError, match=message):
        engine.load(rank.directory / "saved")
    assert_bitwise_equal(snapshot_state(model, engine), before)
    train(model, engine, rank)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_partially_failed_load_blocks_use_until_next_load(rank, stage):
    engine = rank.create_engine(model := Net(width=200), stage, reducer={"bucket_size": "1MiB"})
    train(model, engine, rank)
    expected_weights = clone_weights(model)
    for name in ("good", "bad"):
        engine.save(rank.directory / name)
    if rank.index == 0:
        path = next((rank.directory / "bad").glob("*-1-0.safetensors"))
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    dist.barrier()
    train(model, engine, rank)

    with pytest.raises(shardline.CheckpointError, match=r"-1-0.safetensors' is corrupt"):
        engine.load(rank.directory / "bad")
    for operation in (
        engine.step,
        lambda: model(Batch().create_tokens()),
        lambda: engine.save(rank.swap_directory),
    ):
        with pytest.raises(shardline.UsageError, match="Load another checkpoint"):
            operation()
    engine.load(rank.directory / "good")
    assert_bitwise_equal(clone_weights(model), expected_weights)
    train(model, engine, rank)


@pytest.mark.ranks(2)
def test_save_deletes_only_files_of_previous_save(rank):
    engine = rank.create_engine(Net())
    saved, other = rank.directory / "saved", rank.directory / "other"
    engine.save(saved)
    engine.save(other)
    unrelated_names = {path.name for path in other.glob("state-*")} | {
        "notes.txt",
        "state-1.safetensors",
    }
    if rank.index == 0:
        for name in unrelated_names:
            shutil.copy(other / "manifest.json", saved / name)
    for _ in range(2):
        engine.save(saved)
    names = set(os.listdir(saved))
    assert names >= unrelated_names
    assert len(names - unrelated_names) == 3


def test_rejects_unrelated_or_locked_directory(rank):
    engine = rank.create_engine(Net())
    (manifest := rank.directory / "manifest.json").write_text('{"name": "my app"}')
    with pytest.raises(shardline.CheckpointError, match="is not a Shardline manifest"):
        engine.save(rank.directory)
    assert manifest.read_text() == '{"name": "my app"}'
    with pytest.raises(shardline.CheckpointError, match="Not a directory"):
        engine.save(manifest)

    lock = os.open(rank.swap_directory, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    with pytest.raises(shardline.CheckpointError, match="Another run is saving"):
        engine.save(rank.swap_directory)
    os.close(lock)


@pytest.mark.ranks(2)
def test_rejects_different_directories_across_ranks(rank):
    engine = rank.create_engine(model := Net())
    directories = [rank.directory / name for name in "ab"]
    for directory in directories:
        engine.save(directory)
    with pytest.raises(shardline.CheckpointError, match="different checkpoints"):
        engine.load(directories[rank.index])
    with pytest.raises(shardline.CheckpointError, match="that all ranks share"):
        engine.save(directories[rank.index])
    for directory in directories:
        engine.load(directory)
    train(model, engine, rank)


def measure_peak_rss_increase(function):
    def get_peak_rss():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = get_peak_rss()
    function()
    return get_peak_rss() - before


@pytest.mark.ranks(2)
def test_64_mib_tensor_streams_within_small_memory_budget(rank):
    model = Vectors(1 << 24)
    offload = {"parameters": "nvme", "host_memory": "8MiB"}
    engine = rank.create_engine(model, 3, "nvme", offload=offload, reducer={"bucket_size": "2MiB"})
    engine.backward(model(1.0))
    engine.step()
    engine.synchronize()
    saved = rank.directory / "saved"
    assert measure_peak_rss_increase(lambda: engine.save(saved)) < 8 << 20
    assert measure_peak_rss_increase(lambda: engine.load(saved)) < 8 << 20
    assert measure_peak_rss_increase(lambda: engine.export(saved, torch.bfloat16)) < 8 << 20


@pytest.mark.ranks(2)
def test_collective_error_scope_raises_on_all_ranks(rank):
    engine = rank.create_engine(model := Net())

    def divide_by_rank():
        with engine.collective_error_scope("dividing"):
            return 1 / rank.index

    expected_type = shardline.CheckpointError if rank.index else ZeroDivisionError
    prefix = "Rank 0 failed while dividing. ZeroDivisionError: " if rank.index else ""
    with pytest.raises(expected_type, match=f"^{prefix}division by zero$"):
        divide_by_rank()
    engine.backward(compute_net_loss(model, Batch()))
    assert not engine.step().skipped
