"""Engines leak no resources, and coexist with forked processes and with other engines."""

import ctypes
import gc
import multiprocessing
import os
import signal
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import shardline
from support.models import Batch, Net, Vectors, compute_net_loss
from support.ranks import RankError, RankPool
from support.reference import ParityHarness, assert_bitwise_equal, snapshot_state, train


@pytest.mark.ranks(2)
def test_50_sequential_engines_leak_no_resources(rank):
    saved = rank.directory / "saved"

    def run_engine_cycles(cycle_count):
        for _ in range(cycle_count):
            model = Vectors(1 << 19)
            engine = shardline.Engine(
                model, rank.create_config(3, "nvme", reducer={"bucket_size": "1MiB"})
            )
            engine.backward(model(1.0))
            engine.step()
            engine.save(saved)
            engine.close()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Free memory in the arenas of exited threads is no leak.
        process = psutil.Process()
        torch.distributed.barrier()
        disk = sum(path.stat().st_size for path in saved.rglob("*"))
        return process.num_threads(), process.num_fds(), process.memory_info().rss, disk

    threads, descriptors, memory, disk = run_engine_cycles(5)
    after = run_engine_cycles(45)
    assert after[0] <= threads + 1  # A joined thread may still be listed.
    assert after[1] == descriptors
    # Leaking only the weight shards would add 45 MiB.
    assert after[2] < memory + (32 << 20)
    assert 0 < after[3] < disk + 4096
    assert not os.listdir(rank.swap_directory)


@pytest.mark.parametrize("stage", [2, 3])
def test_engine_lives_as_long_as_its_model(rank, stage):
    model = Net()
    engine = weakref.ref(shardline.Engine(model, rank.create_config(stage, "nvme")))
    gc.collect()
    train(model, engine(), rank)
    compute_net_loss(model, Batch())
    del model
    gc.collect()
    assert engine() is None


@pytest.mark.parametrize("stage", [2, 3])
def test_dropping_all_references_during_io_does_not_deadlock(rank, stage):
    """This would deadlock if an engine thread needed the GIL to release a tensor."""
    offload = {"parameters": "nvme" if stage == 3 else "none"}
    config = rank.create_config(stage, "nvme", offload=offload, reducer={"bucket_size": "64KiB"})
    for batch_index in range(12):
        model = Net(width=100)
        engine = shardline.Engine(model, config)
        engine.backward(compute_net_loss(model, Batch(0, batch_index)))
        if batch_index % 2:
            engine.step()
        if batch_index % 3 == 0:
            del model
            engine.synchronize()
        engine_ref = weakref.ref(engine)
        model = engine = None
        gc.collect()
        assert engine_ref() is None
    assert rank.swap_directory not in {
        link.resolve().parent for link in Path("/proc/self/fd").iterdir()
    }


@pytest.mark.ranks(2)
def test_two_engines_with_many_tiny_tensors_share_a_directory(rank):
    tiny = ParityHarness(
        rank, Vectors(*[3] * 2000), 2, "nvme", loss_fn=lambda m, b: m(b.create_values(6000))
    )
    other = ParityHarness(rank, Net(), 3, "nvme")
    tiny.backward()
    other.train()
    tiny.engine.step()
    tiny.reference.step()
    torch.testing.assert_close(tiny.model.state_dict(), tiny.reference.masters)
    assert not os.listdir(rank.swap_directory)


@pytest.mark.ranks(2)
def test_frozen_teacher_and_student_use_separate_engines(rank):
    teacher = Net().requires_grad_(False)
    targets = [teacher(Batch(index).create_tokens()) for index in range(rank.world_size)]
    rank.create_engine(teacher, 3)
    harness = ParityHarness(rank, Net(), 3)
    for _ in range(2):
        assert_bitwise_equal(teacher(Batch(rank.index).create_tokens()), targets[rank.index])
        harness.train(
            1, loss_fn=lambda m, b: (m(b.create_tokens()) - targets[b.rank]).square().mean()
        )


@pytest.mark.ranks(2)
def test_forked_data_loaders_do_not_change_results(rank):
    def run_training(worker_count):
        torch.manual_seed(0)
        model = Net()
        engine = rank.create_engine(model, 3, "nvme")
        data = [Batch(rank.index, batch_index).create_tokens() for batch_index in range(2)]
        context = multiprocessing.get_context("fork") if worker_count else None
        for _ in range(2):
            engine.backward(compute_net_loss(model, Batch(rank.index)))  # Starts the step's reads.
            for tokens in DataLoader(
                data, num_workers=worker_count, multiprocessing_context=context
            ):
                engine.backward(model(tokens).mean())
                engine.step()
        return snapshot_state(model, engine)

    assert_bitwise_equal(run_training(2), run_training(0))


def train_and_kill_self(rank):
    model = Net()
    train(model, rank.create_engine(model, 3, "nvme"), rank)
    os.kill(os.getpid(), signal.SIGKILL)


def fail_on_rank_1(rank):
    assert rank.index != 1, "the cause"


def block_forever(rank):
    signal.pause()


@pytest.mark.launcher
def test_killed_run_leaves_no_swap_file(rank):
    with pytest.raises(RankError, match=r"died \(-9\)"):
        RankPool().run(train_and_kill_self, {"rank": rank})
    assert not os.listdir(rank.swap_directory)


@pytest.mark.launcher
@pytest.mark.ranks(2)
def test_pool_reports_failed_rank_while_peer_waits(rank):
    with pytest.raises(RankError, match=r"(?s)Rank 1 failed.*fail_on_rank_1.*the cause"):
        RankPool().run(fail_on_rank_1, {"rank": rank})


@pytest.mark.launcher
def test_pool_reports_hung_rank(rank):
    with pytest.raises(RankError, match=r"Rank 0 hung"):
        RankPool().run(block_forever, {"rank": rank}, timeout_seconds=1)
