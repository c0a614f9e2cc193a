"""Rendezvous, and the errors that ranks raise on a mismatch or a peer failure."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardline
from support.models import Batch, Net, compute_net_loss
from support.ranks import ON_CPU
from support.reference import ParityHarness, train


@pytest.mark.launcher
def test_rendezvous_under_torchrun_with_and_without_process_group(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = ["-m", "support.torchrun_worker", str(tmp_path)]
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(shardline.__file__).parents[1])])
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *script]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)
    for index in range(2):
        assert (tmp_path / str(index)).read_text() == "[1.5, 1.5, 1.5]"


def test_single_process_needs_no_launcher():
    model = Net()
    engine = shardline.Engine(model, ON_CPU)
    engine.backward(compute_net_loss(model, Batch()))
    assert not engine.step().skipped
    assert (engine.rank, engine.world_size, dist.is_initialized()) == (0, 1, False)
    engine.close()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (
            {"RANK": "0", "MASTER_ADDR": "127.0.0.1"},
            "Cannot connect to the other ranks.*MASTER_PORT",
        ),
        ({"RANK": "0"}, "SHARDLINE_RENDEZVOUS is not set"),
        ({"RANK": "2"}, "RANK is '2' and WORLD_SIZE is '2'"),
    ],
)
def test_rejects_incomplete_environment(variables, message):
    environment = mock.patch.dict(os.environ, {"WORLD_SIZE": "2", **variables}, clear=True)
    with environment, pytest.raises(shardline.Error, match=message):
        shardline.Engine(Net(), ON_CPU)


@pytest.mark.ranks(2)
def test_rendezvous_times_out_if_rank_is_missing(rank):
    if rank.index == 0:
        with pytest.raises(shardline.CommError, match="could not connect"):
            rank.create_engine(Net(), timeout="200ms")


@pytest.mark.ranks(3)
def test_rendezvous_is_independent_of_previous_process_groups(rank):
    def reinitialize_process_group(name, index, size):
        dist.destroy_process_group()
        store = dist.FileStore(str(rank.directory / name), -1)
        dist.init_process_group("gloo", store=store, rank=index, world_size=size)

    dist.barrier()
    if rank.index < 2:
        reinitialize_process_group("pair", rank.index, 2)
        assert rank.create_engine(Net()).world_size == 2
    reinitialize_process_group("all", rank.index, 3)
    torch.manual_seed(0)
    ParityHarness(rank, Net()).train(1)


def create_model_with_buffer(size):
    model = Net()
    model.register_buffer("table", torch.ones(size))
    return model


MISMATCHES = {
    "shape": (lambda i: Net(width=13 + i), "different models"),
    "dtype": (lambda i: Net().to([torch.float32, torch.bfloat16][i]), "different models"),
    "frozen": (lambda i: Net().requires_grad_(i == 0), "different models"),
    "buffer": (lambda i: create_model_with_buffer(3 + i), "buffers, of names and shapes"),
    "empty buffer": (create_model_with_buffer, "buffers, of names and shapes"),
    "extra buffer": (
        lambda i: create_model_with_buffer(3) if i else Net(),
        "buffers, of names and shapes",
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_rejects_mismatched_models(rank, mismatch):
    model_factory, message = MISMATCHES[mismatch]
    model = model_factory(rank.index)
    with pytest.raises(shardline.Error, match=message):
        rank.create_engine(model, 3, timeout="5s")
    assert compute_net_loss(model, Batch()).isfinite()
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())


@pytest.mark.ranks(2)
def test_rejects_mismatched_configs(rank):
    with pytest.raises(shardline.ConfigError, match="different configs"):
        rank.create_engine(Net(), stage=rank.index)


@pytest.mark.ranks(3)
def test_placement_may_differ_between_ranks(rank):
    ParityHarness(
        rank, Net(), 3, ["none", "cpu", "nvme"][rank.index], threads=1 + rank.index
    ).train()


@pytest.mark.ranks(2)
def test_rejects_mismatched_learning_rates(rank):
    model = Net()
    engine = rank.create_engine(model, optimizer={"lr": 1 + rank.index})
    with pytest.raises(shardline.CommError, match=r"lr 1.*lr 2|lr 2.*lr 1"):
        train(model, engine, rank)


@pytest.mark.ranks(2)
def test_collective_mismatch_error_names_unit(rank):
    model = Net()
    engine = rank.create_engine(model, 3)
    block_order = [(0, 1, 2), (0, 1, 1, 1, 2)][rank.index]
    with pytest.raises(shardline.CommError, match=r"unit 'blocks\.[12]'"):
        train(
            model,
            engine,
            rank,
            loss_fn=lambda m, batch: compute_net_loss(m, batch, block_order=block_order),
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_collective_called_on_one_rank_raises_fatal_error(rank, stage):
    model = Net()
    engine = rank.create_engine(model, stage)
    with pytest.raises(shardline.CommError):
        train(model, engine, rank) if rank.index else engine.full_state("head.bias")
    with pytest.raises(shardline.Error):
        engine.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_save_on_rank_0_while_rank_1_trains_raises(rank, stage):
    model = Net()
    engine = rank.create_engine(model, stage)
    train(model, engine, rank)
    with pytest.raises(shardline.CommError, match=r"save\(\)"):
        train(model, engine, rank) if rank.index else engine.save(rank.directory / "saved")
    assert not (rank.directory / "saved").exists()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("closes", [False, True])
def test_stalled_or_closed_peer_raises_comm_error(rank, closes):
    model = Net()
    engine = rank.create_engine(model, timeout="2s")
    if rank.index == 0:
        with pytest.raises(shardline.CommError, match=r"(?i)rank 1"):
            train(model, engine, rank)
    elif closes:
        engine.close()


@pytest.mark.launcher
def test_killed_peer_raises_comm_error(rank):
    def run_rank(index):
        os.environ.update(
            RANK=str(index), WORLD_SIZE="2", SHARDLINE_RENDEZVOUS=str(rank.swap_directory)
        )
        model = Net()
        engine = shardline.Engine(model, rank.create_config(3))
        train(model, engine, rank)
        engine.synchronize()
        trained_barrier.wait(60)
        if index == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(shardline.CommError, match=r"(?i)rank 1"):
            train(model, engine, rank)

    context = multiprocessing.get_context("fork")
    trained_barrier = context.Barrier(2)
    peers = [context.Process(target=run_rank, args=[i]) for i in range(2)]
    for peer in peers:
        peer.start()
    for peer in peers:
        peer.join()
    assert [peer.exitcode for peer in peers] == [0, -signal.SIGKILL]
