"""Autograd graphs that module hooks mishandle, and how long stage 3 keeps a unit gathered."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardline
from support.models import WIDTH, Batch, Block, Net, compute_net_loss
from support.ranks import STAGES
from support.reference import ParityHarness, assert_bitwise_equal

pytestmark = pytest.mark.ranks(2)
parametrize_stages = pytest.mark.parametrize("stage", STAGES)


class InPlaceInputBlock(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


class ClosureOutputBlock(Block):
    def forward(self, x):
        y = super().forward(x)
        return lambda: y


class ParameterSubclass(nn.Parameter):
    pass


def create_in_place_relu_case():
    return Net(lambda w: nn.Linear(w, w)), {"call_block": lambda block, x: block(x).relu_()}


def create_in_place_input_case():
    return Net(InPlaceInputBlock), {}


def create_closure_output_case():
    return Net(ClosureOutputBlock), {"call_block": lambda block, x: block(x)()}


def create_direct_forward_case():
    return Net(), {"call_block": lambda block, x: block.forward(x)}


def create_cross_unit_tied_weight_case():
    model = Net()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.head.weight = model.embed.weight
    return model, {}


def create_frozen_layers_case():
    model = Net()
    model.blocks[0].requires_grad_(False)
    model.blocks[1].up.requires_grad_(False)
    return model, {}


def create_sparse_gradient_case():
    model = Net()
    model.embed.sparse = True
    return model, {}


def create_mixed_dtypes_and_strides_case():
    model = Net().bfloat16()
    model.blocks[1].up.float()
    model.blocks[2].float()
    model.embed.weight.data = model.embed.weight.data.t().contiguous().t()
    return model, {}


def create_parameter_subclass_case():
    model = Net()
    for block in model.blocks:
        block.gain = ParameterSubclass(torch.tensor(1.5))
    return model, {"call_block": lambda block, x: block(x) * block.gain}


def create_lstm_case():
    return Net(lambda w: nn.LSTM(w, w)), {"call_block": lambda block, x: block(x)[0]}


def create_transformer_layers_case():
    return Net(lambda w: nn.TransformerEncoderLayer(w, 1, 9, dropout=0)), {}


def create_weight_norm_case():
    return Net(lambda w: nn.utils.parametrizations.weight_norm(nn.Linear(w, w))), {}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "create_case",
    [
        create_in_place_relu_case,
        create_in_place_input_case,
        create_closure_output_case,
        create_direct_forward_case,
        create_cross_unit_tied_weight_case,
        create_frozen_layers_case,
        create_sparse_gradient_case,
        create_mixed_dtypes_and_strides_case,
        create_parameter_subclass_case,
        create_lstm_case,
        create_transformer_layers_case,
        create_weight_norm_case,
    ],
)
def test_parity_for_edge_case_models(rank, create_case, stage):
    model, options = create_case()
    harness = ParityHarness(
        rank, model, stage, loss_fn=functools.partial(compute_net_loss, **options)
    )
    harness.train(1)
    harness.train(1, plain_backward=True)


def compute_gradient_penalty_loss(model, batch):
    x = batch.create_values(4, WIDTH).requires_grad_()
    y = model.blocks[1](model.blocks[0](x))
    (input_gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y.mean() + input_gradient.square().mean()


def compute_loss_with_direct_weight_read(model, batch):
    hidden = model.blocks[0](model.embed(batch.create_tokens()))
    return (hidden @ model.head.weight.T).logsumexp(-1).mean()


def compute_loss_with_weight_penalty(model, batch):
    return compute_net_loss(model, batch) + sum(p.square().sum() for p in model.parameters()) / 100


def compute_loss_with_two_forward_calls(model, batch):
    return compute_net_loss(model, batch) * compute_net_loss(model, batch, block_order=(2, 1))


def compute_loss_under_saved_tensor_hooks(model, batch):
    with torch.autograd.graph.save_on_cpu():
        return compute_net_loss(model, batch)


def compute_loss_under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return compute_net_loss(model, batch)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "loss_fn",
    [
        compute_gradient_penalty_loss,
        compute_loss_with_direct_weight_read,
        compute_loss_with_weight_penalty,
        compute_loss_with_two_forward_calls,
        compute_loss_under_saved_tensor_hooks,
        compute_loss_under_autocast,
    ],
)
def test_parity_for_edge_case_losses(rank, loss_fn, stage):
    harness = ParityHarness(rank, Net(), stage, loss_fn=loss_fn)
    harness.train(1)
    harness.train(1, plain_backward=True)


@pytest.mark.parametrize("plain_backward", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@parametrize_stages
def test_one_block_in_two_checkpointed_segments(rank, stage, reentrant, plain_backward):
    call_block = functools.partial(checkpoint, use_reentrant=reentrant)
    loss_fn = functools.partial(compute_net_loss, block_order=(0, 1, 0, 2), call_block=call_block)
    ParityHarness(rank, Net(), stage, loss_fn=loss_fn).train(plain_backward=plain_backward)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
def test_activation_checkpoint_around_entire_model(rank, stage, reentrant):
    def compute_loss(model, batch):
        x = batch.create_values(4, WIDTH).requires_grad_()
        x = checkpoint(model, x, use_reentrant=reentrant)
        return checkpoint(model, x, use_reentrant=reentrant).square().mean()

    ParityHarness(rank, nn.Sequential(Block(), Block()), stage, loss_fn=compute_loss).train(
        plain_backward=True
    )


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_ranks_run_blocks_in_different_orders(rank, stage):
    block_orders = (0, 1, 2), (2, 1, 0)
    ParityHarness(rank, Net(), stage).train(
        loss_fn=lambda m, b: compute_net_loss(m, b, block_order=block_orders[b.rank])
    )


@parametrize_stages
def test_ranks_take_different_branches_inside_a_unit(rank, stage):
    class BranchingBlock(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.left, self.right, self.never = (Block(width) for _ in range(3))

        def forward(self, x, left):
            return self.left(x) if left else self.right(x)

    def compute_loss(model, batch):
        return compute_net_loss(model, batch, call_block=lambda block, x: block(x, batch.rank == 0))

    ParityHarness(rank, Net(BranchingBlock), stage, loss_fn=compute_loss).train()


@pytest.mark.parametrize("stage", [2, 3])
def test_retained_graph_accumulates_gradients_twice(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    loss = compute_net_loss(harness.model, Batch(rank.index))
    for retain in (True, False):
        harness.engine.backward(loss, retain_graph=retain)
        harness.reference.backward(compute_net_loss, 0)
    harness.step()


@pytest.mark.parametrize("stage", [2, 3])
def test_step_invalidates_autocast_weight_cache(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    with torch.autocast("cpu", torch.bfloat16):
        harness.train(1)
        autocast_loss = compute_net_loss(harness.model, Batch())
    assert_bitwise_equal(
        autocast_loss, compute_loss_under_autocast(harness.reference.model, Batch())
    )


@parametrize_stages
def test_detects_step_between_forward_and_backward(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    stale_loss = compute_net_loss(harness.model, Batch(rank.index))
    harness.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        harness.engine.backward(stale_loss)


def test_stage_3_detects_in_place_modification_of_saved_activation(rank):
    model = Net(lambda w: nn.Sequential(nn.Linear(w, w), nn.Sigmoid()))
    engine = rank.create_engine(model, 3)
    loss = compute_net_loss(model, Batch(), call_block=lambda block, x: block(x).add_(1))
    with pytest.raises(shardline.UsageError, match=r"needs a torch.float32 \[2, 6, 13\] tensor"):
        engine.backward(loss)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_stage_3_gathers_only_root_current_and_next_unit(rank, frozen, reentrant):
    model = Net()
    model.blocks.extend(Block() for _ in range(5))
    model.blocks.requires_grad_(not frozen)
    engine = rank.create_engine(model, 3)
    gathered_counts = []

    def record_gathered_count(*args):
        gathered_counts.append(engine.stats()["gathered_units"])

    def record_in_forward_and_backward(module, args, output):
        record_gathered_count()
        if output.requires_grad:
            output.register_hook(record_gathered_count)

    for block in model.blocks:
        block.up.register_forward_hook(record_in_forward_and_backward)
    options = {"block_order": range(8)}
    if reentrant is not None:
        options["call_block"] = functools.partial(checkpoint, use_reentrant=reentrant)
    for _ in range(2):
        engine.backward(compute_net_loss(model, Batch(rank.index), **options))
        assert engine.stats()["gathered_units"] == 0
        engine.step()
    assert len(gathered_counts) >= 32
    assert set(gathered_counts) <= {2, 3}, gathered_counts


@pytest.mark.parametrize("units", [[Block], ["blocks.*", "Linear"], ["blocks.1.up"], ["Net"]])
def test_explicit_and_nested_units(rank, units):
    ParityHarness(rank, Net(), 3, zero={"units": units}).train()
