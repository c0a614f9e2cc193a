"""On a GPU, autograd runs the engine's hooks on its own thread, and work is asynchronous."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from shardline import UsageError
from support.gpu import DEVICE_TYPE, compute_net_loss, create_device_harness, select_device
from support.models import Batch, Net, clone_weights
from support.ranks import DEFAULTS
from support.reference import assert_bitwise_equal, assert_close, train

pytestmark = pytest.mark.usefixtures("gpu")

UNITS = {"units": ["blocks.*"]}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_at_stage_3(rank, is_reentrant):
    call_block = functools.partial(checkpoint, use_reentrant=is_reentrant)
    loss_fn = functools.partial(compute_net_loss, call_block=call_block)
    harness = create_device_harness(
        select_device(rank.index), rank, Net(), 3, loss_fn=loss_fn, zero=UNITS
    )
    harness.train(1)
    harness.train(1, plain_backward=True)


@pytest.mark.parametrize("plain_backward", [False, True])
def test_training_continues_after_a_backward_pass_raised(rank, plain_backward):
    harness = create_device_harness(select_device(rank.index), rank, Net(), 3, zero=UNITS)
    with harness.model.blocks[0].up.weight.register_hook(lambda _: 1 / 0):
        loss = compute_net_loss(harness.model, Batch())
        with pytest.raises(ZeroDivisionError):
            loss.backward() if plain_backward else harness.engine.backward(loss)
    harness.engine.optimizer.zero_grad()
    harness.train(1)


@pytest.mark.parametrize(("stage", "tier"), [(2, "none"), (2, "cpu"), (3, "none")])
def test_step_waits_for_a_backward_pass_on_another_stream(rank, stage, tier):
    plain_model = copy.deepcopy(model := Net()).to(select_device(rank.index))
    compute_net_loss(plain_model, Batch()).backward()
    torch.optim.AdamW(plain_model.parameters(), **DEFAULTS["optimizer"]).step()
    engine = rank.create_engine(model, stage, tier, device=DEVICE_TYPE)
    backend = getattr(torch, DEVICE_TYPE)
    with backend.stream(backend.Stream()) if DEVICE_TYPE == "cuda" else torch.enable_grad():
        backend.synchronize()
        loss = compute_net_loss(model, Batch())
        if DEVICE_TYPE == "cuda":
            # Delays the stream, so that a missing wait has an effect.
            torch.cuda._sleep(50_000_000)
        engine.backward(loss)
    engine.step()
    for name, weight in clone_weights(model).items():
        assert_close(weight, plain_model.get_parameter(name).detach(), name)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_autocast_second_optimizer_and_assigned_data(rank, stage):
    model, device = Net(), select_device(rank.index)
    groups = list(model.blocks.parameters())
    engine = rank.create_engine(model, stage, "cpu", device=DEVICE_TYPE, param_groups=groups)
    model.blocks[0].up.bias.data = assigned = torch.zeros(29, device=device)
    with torch.autocast(DEVICE_TYPE, torch.bfloat16):
        loss = compute_net_loss(model, Batch(rank.index))
    engine.backward(loss)
    engine.step()
    rank.assert_equal_across_ranks(model.head.weight.grad.cpu())
    assert assigned.count_nonzero() > 0
    assert_bitwise_equal(model.blocks[0].up.bias.detach(), assigned)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "tier"), [(1, "none"), (2, "cpu"), (3, "none")])
def test_write_on_one_rank_raises_within_two_steps(rank, stage, tier):
    select_device(rank.index)
    engine = rank.create_engine(model := Net(), stage, tier, device=DEVICE_TYPE)
    train(model, engine, rank, loss_fn=compute_net_loss)
    model.head.weight.data[3, 3] += rank.index
    with pytest.raises(UsageError, match=r"'head\.weight' was written on some ranks only"):
        train(model, engine, rank, loss_fn=compute_net_loss)


@pytest.mark.parametrize(("stage", "tier"), [(2, "none"), (3, "cpu")])
def test_masters_start_from_fp32_and_are_reset_by_a_write(rank, stage, tier):
    select_device(rank.index)
    expected = clone_weights(model := Net())
    engine = rank.create_engine(
        model, stage, tier, device=DEVICE_TYPE, precision="bf16", optimizer={"lr": 0}
    )
    model.head.weight.data.fill_(0.5)
    train(model, engine, rank, loss_fn=compute_net_loss)
    assert engine.full_state("head.weight")["master"].eq(0.5).all()
    actual = engine.full_state("head.bias")["master"]
    torch.testing.assert_close(actual, expected["head.bias"], rtol=2**-22, atol=0)
