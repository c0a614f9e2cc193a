"""An asynchronous save captures the state at the time of the call, while training continues."""

import contextlib
import resource
import signal
import time

import pytest
import torch

import shardline
from support.checkpointing import StatefulBlock, run_steps, snapshot_full_state
from support.models import Net, Vectors, clone_weights
from support.ranks import STAGES, TIERS
from support.reference import assert_bitwise_equal

LARGE_NUMEL = 1 << 24  # Its save takes far longer than the Python statement after it.


def create_model_and_engine(rank, stage, tier, **sections):
    torch.manual_seed(rank.index)
    model = Net(StatefulBlock, width=48)
    offload = {"parameters": tier if stage == 3 else "none"}
    return model, rank.create_engine(
        model, stage, tier, offload=offload, reducer={"bucket_size": "8KiB"}, **sections
    )


@contextlib.contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def start_failing_save(rank, engine):
    """Only the last rank fails. Returns when the save has ended, without reporting its error."""
    with limit_file_size(1024) if rank.index == rank.world_size - 1 else contextlib.nullcontext():
        handle = engine.save(rank.directory / "saved", "new", blocking=False)
    while not handle.done():
        time.sleep(0.001)
    return handle


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("tier", TIERS)
def test_checkpoint_captures_state_at_call_time(rank, stage, tier):
    precision = "bf16" if stage % 2 else "fp32"
    model, engine = create_model_and_engine(rank, stage, tier, precision=precision)
    run_steps(model, engine, rank, range(4))
    expected_saved = snapshot_full_state(model, engine)
    run_steps(model, engine, rank, range(4, 7))
    expected_final = snapshot_full_state(model, engine)

    model, engine = create_model_and_engine(rank, stage, tier, precision=precision)
    run_steps(model, engine, rank, range(4))
    extra = torch.ones(3)
    handle = engine.save(rank.directory / "saved", extra, blocking=False)
    extra.zero_()
    run_steps(model, engine, rank, range(4, 7))
    assert_bitwise_equal(snapshot_full_state(model, engine), expected_final)
    handle.wait()
    assert handle.done()
    assert engine.load(rank.directory / "saved").tolist() == [1, 1, 1]
    assert_bitwise_equal(snapshot_full_state(model, engine), expected_saved)


@pytest.mark.ranks(2)
def test_save_commits_without_further_calls_and_wait_is_not_collective(rank):
    model, engine = create_model_and_engine(rank, 2, "cpu")
    handle = engine.save(rank.directory / "saved", blocking=False)
    if rank.index == 1:
        handle.wait()
        assert (rank.directory / "saved" / "manifest.json").exists()
    run_steps(model, engine, rank, range(2))


@pytest.mark.ranks(2)
def test_close_and_next_save_wait_for_pending_save(rank):
    engine = rank.create_engine(Vectors(1 << 22), reducer={"bucket_size": "4MiB"})
    first = engine.save(rank.directory / "saved", "first", blocking=False)
    second = engine.save(rank.directory / "saved", "second", blocking=False)
    assert first.done()
    engine.close()
    assert second.done()
    engine = rank.create_engine(Vectors(1 << 22), reducer={"bucket_size": "4MiB"})
    assert engine.load(rank.directory / "saved") == "second"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method_name", ["wait", "step", "save", "load", "export", "close"])
def test_error_is_raised_once_on_all_ranks_and_preserves_state(rank, method_name):
    model, engine = create_model_and_engine(rank, 3, "cpu")
    engine.save(rank.directory / "saved", "old")
    run_steps(model, engine, rank, range(1))
    expected = snapshot_full_state(model, engine)
    handle = start_failing_save(rank, engine)
    arguments = [rank.directory / "saved"] if method_name in ("save", "load", "export") else []
    with pytest.raises(shardline.CheckpointError, match="File too large"):
        getattr(handle if method_name == "wait" else engine, method_name)(*arguments)
    assert_bitwise_equal(snapshot_full_state(model, engine), expected)
    run_steps(model, engine, rank, range(1, 2))
    assert len(list((rank.directory / "saved").iterdir())) == 3
    assert engine.load(rank.directory / "saved") == "old"


@pytest.mark.ranks(2)
def test_error_observed_by_one_rank_still_raises_on_all_ranks(rank):
    _, engine = create_model_and_engine(rank, 1, "none")
    handle = start_failing_save(rank, engine)
    if rank.index == 0:
        with pytest.raises(shardline.CheckpointError):
            handle.wait()
    with pytest.raises(shardline.CheckpointError, match="previous save failed"):
        engine.step()
    assert not engine.step().skipped


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("is_gathered", [False, True])
def test_write_during_save_never_reaches_checkpoint(rank, stage, is_gathered):
    model = Vectors(LARGE_NUMEL, 8)
    engine = rank.create_engine(model, stage, reducer={"bucket_size": "4MiB"})
    expected = clone_weights(model)
    engine.save(rank.directory / "saved", "old")
    handle = engine.save(rank.directory / "saved", "new", blocking=False)
    with engine.gathered() if is_gathered else contextlib.nullcontext():
        model.vectors[0].data[-1] = 7
    expected_extra = "new"
    try:
        handle.wait()
    except shardline.CheckpointError as error:
        assert "'vectors.0'" in str(error)  # noqa: PT017 (The save may have been faster.)
        assert (stage, is_gathered) == (1, False)
        expected_extra = "old"
    assert model.vectors[0][-1] == 7
    assert engine.load(rank.directory / "saved") == expected_extra
    assert_bitwise_equal(clone_weights(model), expected)


def test_frozen_weight_write_after_next_step_is_ordered_after_save(rank):
    model = Vectors(8, LARGE_NUMEL)
    model.vectors[1].requires_grad_(False)
    engine = rank.create_engine(model, reducer={"bucket_size": "4MiB"})
    expected = clone_weights(model)
    handle = engine.save(rank.directory / "saved", blocking=False)
    engine.step()
    model.vectors[1].data[-1] = 7
    handle.wait()
    engine.load(rank.directory / "saved")
    assert_bitwise_equal(clone_weights(model), expected)


@pytest.mark.parametrize("stage", [1, 3])
def test_saves_averaged_weights_assigned_to_data(rank, stage):
    model = Vectors(LARGE_NUMEL)
    engine = rank.create_engine(model, stage, reducer={"bucket_size": "4MiB"})
    parameter, average = model.vectors[0], torch.ones(LARGE_NUMEL)
    expected, backup = clone_weights(model), parameter.data
    parameter.data = average
    handle = engine.save(rank.directory / "saved", blocking=False)
    parameter.data = backup
    handle.wait()
    assert_bitwise_equal(clone_weights(model), expected)
    engine.load(rank.directory / "saved")
    assert torch.equal(parameter.detach(), torch.ones(LARGE_NUMEL))


def test_embedding_renormalization_in_forward_does_not_cancel_save(rank):
    model = torch.nn.Embedding(LARGE_NUMEL // 16, 16, max_norm=0.1)
    engine = rank.create_engine(model, reducer={"bucket_size": "4MiB"})
    expected = clone_weights(model)
    handle = engine.save(rank.directory / "saved", blocking=False)
    model(torch.tensor([LARGE_NUMEL // 16 - 1]))
    handle.wait()
    engine.load(rank.directory / "saved")
    assert_bitwise_equal(clone_weights(model), expected)
