"""Reading, writing and copying the weights of a model that an engine manages."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune

import shardline
from support.markers import FP16
from support.models import Batch, Net, clone_weights, compute_net_loss
from support.ranks import STAGES
from support.reference import ParityHarness, assert_bitwise_equal, train

pytestmark = pytest.mark.ranks(2)
parametrize_stages = pytest.mark.parametrize("stage", STAGES)

NAME = "blocks.1.up.weight"


def pickle_round_trip(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@parametrize_stages
def test_initial_weights_and_buffers_are_broadcast_from_rank_0(rank, stage):
    def create_model(seed):
        torch.manual_seed(seed)
        model = Net().bfloat16()
        model.embed.requires_grad_(False)
        model.register_buffer("strided", torch.randn(3, 4).t())
        model.register_buffer("count", torch.tensor(seed))
        model.register_buffer("mask", torch.rand(9) > 0.5)
        model.register_buffer("nothing", torch.empty(0))
        model.codes = nn.Parameter(torch.randint(99, (5,), dtype=torch.int8), requires_grad=False)
        return model

    model = create_model(rank.index)
    engine = rank.create_engine(model, stage)
    assert (engine.rank, engine.world_size) == (rank.index, rank.world_size)
    assert_bitwise_equal(model.state_dict(), create_model(0).state_dict())


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_single_rank_reads_weights_after_step(rank, stage):
    harness = ParityHarness(rank, Net(), stage, "nvme")
    harness.backward()
    harness.engine.step()
    harness.reference.step()
    if rank.index == 0:
        torch.testing.assert_close(harness.model.state_dict(), harness.reference.masters)
    dist.barrier()


WRITES = {
    "load_state_dict": lambda m, v: m.load_state_dict({NAME: v}, strict=False),
    "copy": lambda m, v: m.get_parameter(NAME).data.copy_(v),
    "assign": lambda m, v: setattr(m.get_parameter(NAME), "data", v.clone()),
    "index": lambda m, v: m.get_parameter(NAME).detach().__setitem__(..., v),
    "init": lambda m, v: nn.init.constant_(m.get_parameter(NAME), v[0, 0].item()),
    "foreach": lambda m, v: torch.no_grad()(torch._foreach_copy_)([m.get_parameter(NAME)], [v]),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("stage", [1, 3])
def test_training_continues_from_external_write(rank, stage, write):
    harness = ParityHarness(rank, Net(), stage, "nvme")
    harness.train(1)
    values = torch.full(harness.model.get_parameter(NAME).shape, 0.125)
    WRITES[write](harness.model, values)
    harness.set_reference_weight(NAME, values)
    harness.train(1)


@pytest.mark.parametrize("precision", ["bf16", FP16])
@parametrize_stages
def test_master_weights_do_not_overwrite_loaded_weights(rank, stage, precision):
    model = Net()
    scale = {"type": "fixed", "initial": 8}
    engine = rank.create_engine(model, stage, "nvme", precision=precision, loss_scale=scale)
    train(model, engine, rank)
    loaded = Net().to(model.head.weight.dtype).state_dict()
    loaded[NAME].zero_()
    model.load_state_dict(loaded)
    engine.optimizer.param_groups[0]["lr"] = 0
    train(model, engine, rank)
    assert_bitwise_equal(model.state_dict(), loaded)


@parametrize_stages
def test_alias_reflects_steps_and_propagates_writes(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    alias = harness.model.get_parameter(NAME).data
    for _ in range(2):
        train(harness.model, harness.engine, rank, 1)
        harness.reference.backward(compute_net_loss, 0)
        harness.reference.step()
        torch.testing.assert_close(alias, harness.reference.masters[NAME])
        alias.fill_(0.25)
        for name, master in harness.reference.masters.items():
            harness.set_reference_weight(name, alias if name == NAME else master)
    assert_bitwise_equal(harness.model.get_parameter(NAME).detach(), torch.full_like(alias, 0.25))


@parametrize_stages
def test_tensors_from_state_dict_outlive_the_engine(rank, stage):
    model = Net()
    expected = clone_weights(model)
    engine = rank.create_engine(model, stage)
    state = model.state_dict()
    array = model.head.bias.detach().numpy()
    compute_net_loss(model, Batch())
    engine.close()
    assert_bitwise_equal(state, expected)
    assert array.tolist() == expected["head.bias"].tolist()


@parametrize_stages
def test_gathered_write_broadcasts_rank_0_values(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    weight = harness.model.get_parameter(NAME)
    with harness.engine.gathered([NAME, harness.model.head.bias], write=True):
        assert type(weight) is nn.Parameter
        weight.data.fill_(0.5 + rank.index)
    assert harness.engine.stats()["gathered_units"] == 0
    harness.set_reference_weight(NAME, torch.tensor(0.5))
    harness.train(1)


def test_single_rank_can_read_inside_gathered(rank):
    harness = ParityHarness(rank, Net(), 3)
    with harness.engine.gathered(), torch.no_grad():
        if rank.index == 0:
            assert_bitwise_equal(
                clone_weights(harness.model), clone_weights(harness.reference.model)
            )
    harness.train(1)


def test_step_inside_gathered_exposes_updated_weights(rank):
    harness = ParityHarness(rank, Net(), 3)
    with harness.engine.gathered():
        for _ in range(2):
            harness.reference.backward(compute_net_loss, 0)
            harness.engine.backward(compute_net_loss(harness.model, Batch(rank.index)))
            harness.step()
    harness.train(1)


def test_sharded_parameter_reports_metadata_without_gathering(rank):
    model = Net()
    weight = model.get_parameter(NAME)
    text = repr(weight)
    engine = rank.create_engine(model, 3)
    assert (weight.shape, weight.numel(), weight.dtype) == ((29, 13), 377, torch.float32)
    assert isinstance(weight, nn.Parameter)
    assert torch.zeros_like(weight).sum() == 0
    assert engine.stats()["gathered_units"] == 0
    assert repr(weight) == text


@pytest.mark.needs("torch>=2.6")
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_calls_that_bypass_torch_function_raise(rank):
    model = Net()
    rank.create_engine(model, 3)
    alias = torch.empty(0)
    alias.data = model.head.bias
    reads = [
        alias.sum,
        lambda: model.head.bias.as_subclass(torch.Tensor).sum(),
        lambda: torch.tensor(model.head.bias),
        lambda: torch.as_tensor(model.head.bias, dtype=torch.float64),
    ]
    for read in reads:
        with pytest.raises(RuntimeError, match=r"'head\.bias' is sharded.*gathered"):
            read()


@pytest.mark.parametrize("stage", [2, 3])
def test_pruning_after_engine_construction(rank, stage):
    model = Net()
    engine = rank.create_engine(model, stage)
    layer = prune.l1_unstructured(model.blocks[1].up, "weight", 100)
    train(model, engine, rank)
    assert (engine.full_state(NAME)["exp_avg"] == 0).sum() == 100
    prune.remove(layer, "weight")
    assert (layer.weight == 0).sum() == 100
    train(model, engine, rank)
    assert engine.full_state(NAME)["step"] == 4


@pytest.mark.parametrize("stage", [2, 3])
def test_no_op_moves_and_casts_are_allowed(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    harness.model.to("cpu").float().zero_grad()
    harness.train()


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("stage", [2, 3])
def test_engine_calls_with_autograd_disabled(rank, stage, mode):
    model = Net()
    model.register_buffer("strided", torch.ones(3, 4).t())
    with getattr(torch, mode)():
        engine = rank.create_engine(model, stage)
    assert not model.strided.is_inference()
    for _ in range(2):
        engine.backward(compute_net_loss(model, Batch(rank.index)))
        with getattr(torch, mode)(), engine.gathered(NAME):
            assert not engine.step().skipped
    assert engine.full_state(NAME)["step"] == 2


def test_shared_module_is_accessible_by_each_name(rank):
    model = Net()
    model.blocks[2] = model.blocks[0]
    harness = ParityHarness(rank, model, 3)
    harness.train(1)
    states = [harness.engine.full_state(f"blocks.{i}.up.bias") for i in (0, 2)]
    assert_bitwise_equal(*states)


@pytest.mark.parametrize("copy_fn", [copy.deepcopy, pickle_round_trip])
@pytest.mark.parametrize("stage", [2, 3])
def test_copy_is_plain_model(rank, stage, copy_fn):
    harness = ParityHarness(rank, Net(), stage)
    harness.train(1)
    expected = clone_weights(harness.model)
    plain_model = copy_fn(harness.model)
    compute_net_loss(plain_model, Batch()).backward()
    harness.train(1)
    assert_bitwise_equal(clone_weights(plain_model), expected)
    assert all(type(p) is nn.Parameter and p.grad is not None for p in plain_model.parameters())
    ParityHarness(rank, plain_model, stage).train(1)


@parametrize_stages
def test_close_with_gather_leaves_a_plain_model(rank, stage):
    harness = ParityHarness(rank, Net(), stage, "nvme")
    harness.train(1)
    harness.engine.close(gather=True)
    model = harness.model
    assert_bitwise_equal(clone_weights(model), clone_weights(harness.reference.model))
    compute_net_loss(model, Batch()).backward()
    assert all(type(p) is nn.Parameter and p.grad is not None for p in model.parameters())
    ParityHarness(rank, model, 3 - stage).train(1)


@parametrize_stages
def test_close_without_gather_loses_only_sharded_weights(rank, stage):
    model = Net()
    expected = clone_weights(model)
    engine = rank.create_engine(model, stage)
    compute_net_loss(model, Batch())
    engine.close()
    if stage < 3:
        assert_bitwise_equal(clone_weights(model), expected)
        return
    for operation in (
        model.state_dict,
        lambda: compute_net_loss(model, Batch()),
        lambda: rank.create_engine(model),
    ):
        with pytest.raises(shardline.UsageError, match=r"'embed.weight' is sharded.*gather=True"):
            operation()


@pytest.mark.parametrize("stage", [2, 3])
def test_close_inside_gathered(rank, stage):
    model = Net()
    expected = clone_weights(model)
    engine = rank.create_engine(model, stage)
    with engine.gathered():
        engine.close(gather=True)
    assert_bitwise_equal(clone_weights(model), expected)
