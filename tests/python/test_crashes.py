"""SIGKILL during saves, rank failures during a save, and Ctrl-C.

SHARDLINE_TEST_KILLS sets the number of kills.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from unittest import mock

import pytest
import torch

import shardline
from support.checkpointing import StatefulBlock, run_steps, snapshot_full_state
from support.models import Batch, Net, compute_net_loss
from support.reference import assert_bitwise_equal, snapshot_state, train

KILL_COUNT = int(os.environ.get("SHARDLINE_TEST_KILLS", "5"))
FORK = multiprocessing.get_context("fork")


@contextlib.contextmanager
def start_two_ranks(rank, body):
    """Yields two processes that run `body()`. They have no process group, and may be killed."""
    rendezvous_directory = tempfile.mkdtemp(dir=rank.directory)

    def run_rank(index):
        os.environ.update(
            RANK=str(index), WORLD_SIZE="2", SHARDLINE_RENDEZVOUS=rendezvous_directory
        )
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.manual_seed(index)
        rank.index = index
        body()

    peers = [FORK.Process(target=run_rank, args=[index]) for index in range(2)]
    for peer in peers:
        peer.start()
    try:
        yield peers
    finally:
        for peer in peers:
            peer.kill()
            peer.join()


def wait_for_exit_codes(peers, timeout_seconds=60):
    for peer in peers:
        peer.join(timeout_seconds)
    return [peer.exitcode for peer in peers]


@pytest.mark.launcher
@pytest.mark.timeout(300 + 5 * KILL_COUNT)
@pytest.mark.parametrize("blocking", [True, False])
def test_kills_during_saves_lose_nothing(rank, blocking):
    saved = rank.directory / "saved"
    committed_steps, duration = FORK.RawValue("i", 0), FORK.RawValue("d", 0)
    is_saving = FORK.RawArray("i", 2)

    def create_model_and_engine():
        model = Net(StatefulBlock, width=64)
        sections = {"precision": "bf16", "reducer": {"bucket_size": "16KiB"}}
        return model, rank.create_engine(model, 3, "nvme", **sections)

    def resume_training():
        model, engine = create_model_and_engine()
        completed_steps = engine.load(saved) if committed_steps.value else 0
        assert completed_steps >= committed_steps.value
        return model, engine, completed_steps

    def train_and_save(second_save):
        model, engine, completed_steps = resume_training()
        with contextlib.suppress(shardline.CommError):
            run_steps(model, engine, rank, [completed_steps])
            for step_index in itertools.count(completed_steps):
                is_saving[rank.index], start_time = True, time.monotonic()
                if step_index == completed_steps + 1 and rank.index == 0:
                    second_save.release()
                handle = engine.save(saved, step_index + 1, blocking=blocking)
                if not blocking:
                    run_steps(model, engine, rank, [step_index + 1])
                handle.wait()
                is_saving[rank.index] = False
                committed_steps.value, duration.value = (
                    step_index + 1,
                    time.monotonic() - start_time,
                )
                if blocking:
                    run_steps(model, engine, rank, [step_index + 1])

    def compare_with_uninterrupted_run():
        model, engine, completed_steps = resume_training()
        actual = snapshot_full_state(model, engine)
        engine.save(saved)
        torch.manual_seed(rank.index)
        model, engine = create_model_and_engine()
        run_steps(model, engine, rank, range(completed_steps))
        assert_bitwise_equal(actual, snapshot_full_state(model, engine))

    generator, kill_count = random.Random(1), 0
    while kill_count < KILL_COUNT:
        second_save = FORK.Semaphore(0)
        killed_ranks = generator.choice([[0], [1], [0, 1]])
        with start_two_ranks(rank, lambda s=second_save: train_and_save(s)) as peers:
            assert second_save.acquire(timeout=60)
            time.sleep(generator.random() * duration.value)
            for index in killed_ranks:
                peers[index].kill()
            assert set(wait_for_exit_codes(peers)) <= {0, -signal.SIGKILL}
        kill_count += all(is_saving[index] for index in killed_ranks)
        # At most two saves, each with a marker, a manifest and two rank files.
        assert len(os.listdir(saved)) <= 8
        assert not os.listdir(rank.swap_directory)

    with start_two_ranks(rank, compare_with_uninterrupted_run) as peers:
        assert wait_for_exit_codes(peers, 60 + KILL_COUNT) == [0, 0]
    assert len(os.listdir(saved)) == 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method_name", ["save", "export", "load"])
def test_collective_called_on_one_rank_raises_on_both_ranks(rank, method_name):
    engine = rank.create_engine(model := Net(), 3)
    engine.save(rank.directory / "saved")
    with pytest.raises(shardline.CommError, match=f"{method_name}|checkpoint"):
        train(model, engine, rank) if rank.index else getattr(engine, method_name)(
            rank.swap_directory
        )
    rank.create_engine(Net()).load(rank.directory / "saved")


def patch_save_progress(action):
    """Replaces this rank's progress bar, which a save calls between buckets."""
    bar = contextlib.nullcontext(lambda *_: action())
    return mock.patch("shardline._checkpoint.checkpointer.show_progress", return_value=bar)


@pytest.mark.launcher
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_peer_failure_during_save_names_rank_and_keeps_old_checkpoint(rank, signal_number):
    saved = rank.directory / "saved"

    def save_twice():
        engine = rank.create_engine(Net(), timeout="3s")
        engine.save(saved)
        before = sorted(os.listdir(saved))
        if rank.index == 1:
            with patch_save_progress(lambda: os.kill(os.getpid(), signal_number)):
                engine.save(saved)
        with pytest.raises(shardline.CommError, match=r"(?i)rank 1"):
            engine.save(saved)
        assert sorted(os.listdir(saved)) == before

    with start_two_ranks(rank, save_twice) as peers:
        assert wait_for_exit_codes(peers[:1]) == [0]


@pytest.mark.launcher
@pytest.mark.parametrize("method_name", ["step", "save", "start"])
def test_ctrl_c_interrupts_wait_for_hung_peer(rank, method_name):
    waiting = FORK.Event()

    def wait_for_peer():
        model = Net()
        engine = None if method_name == "start" else rank.create_engine(model, timeout="600s")
        if rank.index == 1:
            signal.pause()
        threading.Timer(0.3, waiting.set).start()
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            engine = engine or rank.create_engine(model, timeout="600s")
            train(model, engine, rank) if method_name == "step" else engine.save(
                rank.directory / "saved"
            )
        if engine:
            engine.close()

    with start_two_ranks(rank, wait_for_peer) as peers:
        assert waiting.wait(60)
        os.kill(peers[0].pid, signal.SIGINT)
        assert wait_for_exit_codes(peers[:1], 15) == [0]


@pytest.mark.ranks(2)
def test_slow_save_succeeds_after_ranks_catch_ctrl_c(rank):
    engine = rank.create_engine(model := Net(), 3, "nvme")
    train(model, engine, rank)
    expected = snapshot_state(model, engine)
    engine.backward(compute_net_loss(model, Batch()))
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    # Exceeds the grace period of a call that Ctrl-C interrupts.
    time.sleep(3 * rank.index)
    engine.save(rank.directory / "saved")
    engine = rank.create_engine(model := Net())
    engine.load(rank.directory / "saved")
    assert_bitwise_equal(snapshot_state(model, engine), expected)


@pytest.mark.ranks(2)
def test_ctrl_c_aborts_save_on_all_ranks_and_next_save_succeeds(rank):
    engine = rank.create_engine(model := Net())
    saved = rank.directory / "saved"
    engine.save(saved, "old")
    interrupt = patch_save_progress(lambda: rank.index or signal.raise_signal(signal.SIGINT))
    with interrupt, pytest.raises(shardline.CheckpointError if rank.index else KeyboardInterrupt):
        engine.save(saved, "new")
    assert engine.load(saved) == "old"
    train(model, engine, rank)
    engine.save(saved, "new")
    assert engine.load(saved) == "new"


@pytest.mark.parametrize(("stage", "tier"), [(1, "none"), (2, "nvme"), (3, "nvme")])
def test_single_rank_can_save_after_ctrl_c_at_any_point_in_step(rank, stage, tier):
    def create_model_and_engine():
        torch.manual_seed(0)
        return (model := Net()), rank.create_engine(model, stage, tier)

    def run_step(model, engine):
        engine.backward(compute_net_loss(model, Batch()))
        engine.step()

    generator, reference, reader = (
        random.Random(2),
        create_model_and_engine(),
        create_model_and_engine(),
    )
    states = [snapshot_state(*reference)]
    for _ in range(3):
        start_time = time.monotonic()
        run_step(*reference)
        duration = time.monotonic() - start_time
        states.append(snapshot_state(*reference))
    for _ in range(12):
        model, engine = create_model_and_engine()
        timer = threading.Timer(
            generator.random() * 2 * duration, os.kill, [os.getpid(), signal.SIGINT]
        )
        with contextlib.suppress(KeyboardInterrupt):
            timer.start()
            for _ in range(3):
                run_step(model, engine)
            time.sleep(1)
        timer.join()
        engine.save(rank.directory / "saved")
        reader[1].load(rank.directory / "saved")
        assert_bitwise_equal(snapshot_state(*reader), states[reader[1].stats()["steps"]])
        engine.close()
