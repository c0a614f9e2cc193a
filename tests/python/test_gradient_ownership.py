"""Gradients that belong to a second optimizer, to another engine or to no parameter."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from shardline import UsageError
from support.models import Batch, Net, compute_net_loss
from support.ranks import STAGES
from support.reference import ParityHarness, assert_close

FIXED_SCALE = {"type": "dynamic", "initial": 1024}


def compute_mean_gradient(model, name, batches):
    plain_model = copy.deepcopy(model)
    sum(compute_net_loss(plain_model, batch) for batch in batches).backward()
    return plain_model.get_parameter(name).grad


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_ungrouped_gradients_are_averaged_and_unscaled(rank, stage):
    model = Net()
    batches = [Batch(index, batch_index) for index in range(2) for batch_index in range(2)]
    expected = compute_mean_gradient(model, "head.weight", batches) / 2
    groups = list(model.blocks.parameters())
    engine = rank.create_engine(model, stage, param_groups=groups, loss_scale=FIXED_SCALE)
    with engine.no_sync():
        engine.backward(compute_net_loss(model, Batch(rank.index, 0)))
    engine.backward(compute_net_loss(model, Batch(rank.index, 1)))
    assert_close(model.head.weight.grad, expected)
    rank.assert_equal_across_ranks(model.head.weight.grad)


@pytest.mark.ranks(2)
def test_ungrouped_parameter_used_by_one_rank_gets_a_gradient_on_all(rank):
    model = Net()
    expected = compute_mean_gradient(model, "blocks.2.up.bias", [Batch()]) / 2
    unused = model.unused = nn.Parameter(torch.ones(2))
    engine = rank.create_engine(model, param_groups=[model.head.weight])
    engine.backward(compute_net_loss(model, Batch(), block_order=(0, 1, 2)[: 3 - rank.index]))
    assert_close(model.blocks[2].up.bias.grad, expected)
    assert unused.grad is None


def test_second_optimizer_skips_an_overflow(rank):
    model = nn.Linear(2, 2)
    engine = rank.create_engine(model, param_groups=[model.bias], loss_scale=FIXED_SCALE)
    with pytest.warns(UserWarning, match="overflowed"):
        engine.backward(model(torch.ones(2)).sum() * 1e38)
    assert model.weight.grad is None


@pytest.mark.ranks(2)
def test_ungrouped_parameter_of_an_unsupported_dtype_is_rejected(rank):
    model = nn.Linear(2, 2)
    model.gain = nn.Parameter(torch.ones(1, dtype=torch.float64))
    engine = rank.create_engine(model, param_groups=[model.weight, model.bias])
    engine.backward((model(torch.ones(2)) * model.gain).sum())
    with pytest.raises(UsageError, match=r"'gain' has a gradient.*float64"):
        engine.step()


@pytest.mark.parametrize("other_scale", [{"type": "none"}, {"type": "dynamic", "initial": 8}])
def test_loss_scale_reaches_neither_another_engine_nor_a_plain_tensor(rank, other_scale):
    actor, critic, plain_model = (nn.Linear(1, 1) for _ in range(3))
    scaled, other = (
        rank.create_engine(actor, loss_scale=FIXED_SCALE),
        rank.create_engine(critic, loss_scale=other_scale),
    )
    inputs = torch.ones(1, requires_grad=True)
    scaled.backward(
        actor(torch.ones(1)).sum() + 2 * critic(torch.ones(1)).sum() + 3 * plain_model(inputs).sum()
    )
    assert (scaled.full_grad("bias"), other.full_grad("bias"), plain_model.bias.grad) == (1, 2, 3)
    assert_close(inputs.grad, 3 * plain_model.weight.detach()[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_one_rank_may_differentiate_with_respect_to_an_input(rank, stage):
    harness = ParityHarness(rank, model := Net(), stage)
    harness.backward()
    if rank.index == 0:
        embeddings = torch.ones(2, 6, 13, requires_grad=True)
        with model.embed.register_forward_hook(lambda *_: embeddings):
            torch.autograd.grad(compute_net_loss(model, Batch()), embeddings)
    harness.step()


def test_post_accumulate_hook_registered_between_backward_passes_is_rejected(rank):
    engine = rank.create_engine(model := Net())
    engine.backward(compute_net_loss(model, Batch()))
    model.head.bias.register_post_accumulate_grad_hook(lambda _: None)
    with pytest.raises(UsageError, match=r"registered on 'head\.bias' between two backward"):
        engine.backward(compute_net_loss(model, Batch()))


@pytest.mark.ranks(2)
def test_sparse_ungrouped_gradient_remains_sparse(rank):
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1))
    expected = torch.tensor([0.5, 0.5, 0, 0])[:, None] * model[1].weight.detach()
    engine = rank.create_engine(model, param_groups=model[1].parameters())
    engine.backward(model(torch.tensor([rank.index])).sum())
    assert model[0].weight.grad.is_sparse
    assert_close(model[0].weight.grad.to_dense(), expected)


def test_step_after_concurrent_backward_passes_raises(rank):
    engine = rank.create_engine(model := Net())
    first, second = (compute_net_loss(model, Batch(0, batch_index)) for batch_index in range(2))

    def run_second_backward(_gradient):
        handle.remove()
        with ThreadPoolExecutor(1) as pool, pytest.raises(UsageError, match="Two threads"):
            pool.submit(second.backward).result()

    handle = model.blocks[0].up.bias.register_hook(run_second_backward)
    first.backward()
    with pytest.raises(UsageError, match="Two threads"):
        engine.step()
    engine.optimizer.zero_grad()
    engine.backward(compute_net_loss(model, Batch()))
    assert engine.step().grad_norm > 0
