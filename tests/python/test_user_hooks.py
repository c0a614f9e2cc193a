"""Comm hooks that are written in Python, as for DDP."""

import copy
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)

import shardline
from support.models import Batch, Net, clone_weights, compute_language_loss, compute_net_loss
from support.ranks import STAGES
from support.reference import ParityHarness, assert_close, train
from support.transformers_models import create_mixtral


def create_completed_future(value):
    future = torch.futures.Future()
    future.set_result(value)
    return future


def average_hook(_state, bucket: shardline.GradBucket) -> torch.futures.Future[torch.Tensor]:
    group = bucket.process_group()
    future = dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()
    return future.then(lambda f: f.value()[0].double()).then(lambda f: f.value() / group.size())


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("hook", [average_hook, default_hooks.allreduce_hook])
def test_averaging_hook_matches_reference(rank, stage, hook):
    harness = ParityHarness(rank, Net(), stage, "nvme" if stage % 2 else "none")
    harness.engine.register_comm_hook(None, hook)
    harness.train(micro_batch_count=2)
    with harness.engine.no_sync():
        harness.backward()
    harness.train(step_count=1)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("hook", [average_hook, default_hooks.allreduce_hook])
def test_expert_gradients_are_averaged_in_expert_data_parallel_group(rank, stage, hook):
    harness = ParityHarness(
        rank, create_mixtral(), stage, loss_fn=compute_language_loss, experts={"parallel_size": 2}
    )
    harness.engine.register_comm_hook(None, hook)
    harness.train()


def world_all_reduce_hook(_state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future()


WORLD_GROUP_HOOKS = {
    "plain": lambda: (None, world_all_reduce_hook),
    "ignores its state": lambda: (dist.group.WORLD, world_all_reduce_hook),
    "local SGD": lambda: (
        post_localSGD_hook.PostLocalSGDState(None, dist.group.WORLD, 1),
        post_localSGD_hook.post_localSGD_hook,
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WORLD_GROUP_HOOKS)
def test_rejects_hook_that_reduces_across_different_experts(rank, name):
    model = create_mixtral()
    engine = rank.create_engine(model, experts={"parallel_size": 2})
    engine.register_comm_hook(*WORLD_GROUP_HOOKS[name]())
    with pytest.raises(
        shardline.Error, match=r"bucket.process_group\(\)|lost the connection to rank"
    ):
        train(model, engine, rank, loss_fn=compute_language_loss)


class FrozenState(NamedTuple):
    process_group: object = None


@pytest.mark.ranks(2)
def test_expert_hook_accepts_immutable_state(rank):
    harness = ParityHarness(
        rank, create_mixtral(), loss_fn=compute_language_loss, experts={"parallel_size": 2}
    )
    harness.engine.register_comm_hook(FrozenState(), average_hook)
    harness.train(step_count=1)


@pytest.mark.parametrize("stage", [0, 3])
def test_bucket_describes_unsharded_parameters(rank, stage):
    model = Net()
    plain_model = copy.deepcopy(model)
    compute_net_loss(plain_model, Batch()).backward()
    buckets = []

    def record_bucket(state, bucket):
        state.append(bucket)
        return create_completed_future(bucket.buffer())

    engine = rank.create_engine(model, stage, reducer={"bucket_size": "3KiB"})
    engine.register_comm_hook(buckets, record_bucket)
    engine.backward(compute_net_loss(model, Batch()))

    assert [bucket.index() for bucket in buckets] == list(range(len(buckets)))
    assert [bucket.is_last() for bucket in buckets] == [False] * (len(buckets) - 1) + [True]
    assert sorted(n for bucket in buckets for n in bucket.names()) == sorted(
        clone_weights(plain_model)
    )
    for bucket in buckets:  # Retained buffers are not overwritten.
        assert sum(bucket.lengths()) == len(bucket.buffer())
        columns = bucket.names(), bucket.parameters(), bucket.gradients(), bucket.offsets()
        for name, parameter, gradient, offset in zip(*columns, strict=True):
            assert parameter is model.get_parameter(name)
            assert_close(gradient, plain_model.get_parameter(name).grad)
            assert gradient.data_ptr() == bucket.buffer()[offset:].data_ptr()


def create_powersgd_state():
    return powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2, min_compression_rate=1)


TORCH_HOOKS = {
    "fp16": (lambda: None, default_hooks.fp16_compress_hook, 2e-3),
    "bf16": (lambda: None, default_hooks.bf16_compress_hook, 2e-2),
    "wrapped": (
        lambda: None,
        default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook),
        2e-3,
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("name", TORCH_HOOKS)
def test_torch_compression_hooks(rank, stage, name):
    create_state, hook, tolerance = TORCH_HOOKS[name]
    harness = ParityHarness(rank, Net(), stage)
    harness.engine.register_comm_hook(create_state(), hook)
    harness.backward()
    for key in harness.reference.masters:
        actual, exact = harness.engine.full_grad(key), harness.reference.get_gradient(key)
        assert 0 < (actual - exact).norm() < tolerance * exact.norm()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_torch_powersgd_hook(rank, stage):
    model = Net()
    engine = rank.create_engine(model, stage, "cpu")
    engine.register_comm_hook(state := create_powersgd_state(), powerSGD_hook.powerSGD_hook)
    losses = []
    for step in range(12):
        losses.append(compute_net_loss(model, Batch(rank.index)))
        engine.backward(losses[-1])
        gradient = engine.full_grad("blocks.1.up.weight")
        assert (torch.linalg.matrix_rank(gradient, rtol=1e-4) == 2) == (step >= 2)
        engine.step()
    assert state.iter == 12
    assert losses[-1] < 0.6 * losses[0]
    rank.assert_equal_across_ranks(clone_weights(model))


@pytest.mark.ranks(2)
def test_torch_powersgd_hook_resumes_from_extra(rank):
    def create_run():
        engine = rank.create_engine(model := Net())
        engine.register_comm_hook(state := create_powersgd_state(), powerSGD_hook.powerSGD_hook)
        return model, engine, state

    model, engine, state = create_run()
    train(model, engine, rank, 4)
    engine.save(rank.directory / "saved", state.__getstate__())
    expected = train(model, engine, rank, 3)
    model, engine, state = create_run()
    state.__setstate__(engine.load(rank.directory / "saved"))
    assert train(model, engine, rank, 3) == expected


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("built_in", [False, True])
def test_ranks_stay_consistent_with_noop_hook(rank, stage, built_in):
    model = Net()
    engine = rank.create_engine(
        model, stage, reducer={"hook": {"type": "noop"} if built_in else {}}
    )
    if not built_in:
        engine.register_comm_hook(None, lambda _, bucket: create_completed_future(bucket.buffer()))
    norms = train(model, engine, rank)
    rank.assert_equal_across_ranks([clone_weights(model), torch.tensor(norms)])


def wrong_bucket_type_hook(state, bucket: int): ...
def wrong_return_type_hook(state, bucket) -> torch.Tensor: ...
def wrong_future_type_hook(state, bucket) -> torch.futures.Future[int]: ...


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (3, "must be callable"),
        (len, r"must take \(state, bucket\)"),
        (wrong_bucket_type_hook, "'bucket' is annotated"),
        (wrong_return_type_hook, "annotated to return"),
        (wrong_future_type_hook, "annotated to return"),
    ],
)
def test_rejects_malformed_hook(rank, hook, message):
    engine = rank.create_engine(Net())
    with pytest.raises(shardline.UsageError, match=message):
        engine.register_comm_hook(None, hook)
    engine.register_comm_hook(None, average_hook)


def test_rejects_second_or_late_hook(rank):
    engine = rank.create_engine(model := Net())
    engine.backward(compute_net_loss(model, Batch()))
    with pytest.raises(shardline.UsageError, match="before backward"):
        engine.register_comm_hook(None, average_hook)
    engine.step()
    engine.register_comm_hook(None, average_hook)
    for hooked_engine in (engine, rank.create_engine(Net(), reducer={"hook": {"type": "bf16"}})):
        with pytest.raises(shardline.UsageError, match="a comm hook already"):
            hooked_engine.register_comm_hook(None, average_hook)


INVALID_RESULTS = {
    "not a torch.futures.Future": lambda _, bucket: bucket.buffer(),
    "holds NoneType": lambda _, bucket: create_completed_future(None),
    "holds torch.int64": lambda _, bucket: create_completed_future(bucket.buffer().long()),
    r"elements, got 1\.": lambda _, bucket: create_completed_future(torch.zeros(1)),
    "has no result after 0.2 s": lambda _, bucket: torch.futures.Future(),
    "cannot call its engine": lambda engine, bucket: engine.stats(),
}


@pytest.mark.parametrize("message", INVALID_RESULTS)
def test_invalid_hook_result_stops_engine(rank, message):
    engine = rank.create_engine(model := Net(), timeout="200ms")
    engine.register_comm_hook(engine, INVALID_RESULTS[message])
    with pytest.raises(shardline.Error, match=message):
        engine.backward(compute_net_loss(model, Batch()))
    with pytest.raises(shardline.Error, match="stopped after an error"):
        engine.step()
