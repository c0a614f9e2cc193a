"""Invalid usage raises an error whose message names the cause."""

import gc
import types

import numpy
import pytest
import torch
from torch import nn

import shardline
from shardline import ConfigError, UsageError
from support.markers import requires_cpu_fp16, requires_meta_device
from support.models import Batch, Net, compute_net_loss
from support.ranks import ON_CPU
from support.reference import ParityHarness, train


def create_parameter_dict(**parameters):
    return nn.ParameterDict(parameters)


def create_aliased_parameters():
    values = torch.ones(3)
    return create_parameter_dict(a=nn.Parameter(values), b=nn.Parameter(values))


def create_overlapping_parameters():
    values = torch.ones(5)
    return create_parameter_dict(a=nn.Parameter(values[:3]), b=nn.Parameter(values[2:]))


INVALID_MODELS = {
    "must be a torch.nn.Module, not list": list,
    "'weight' has no shape yet": lambda: nn.LazyLinear(3),
    "'weight' is torch.float64": lambda: nn.Linear(2, 2).double(),
    "'a' is torch.float32 and torch.sparse_coo": lambda: create_parameter_dict(
        a=torch.eye(2).to_sparse()
    ),
    "'a' and 'b' are two parameters in the same memory": create_aliased_parameters,
    "'a' and 'b' are two parameters": create_overlapping_parameters,
}


@pytest.mark.parametrize("message", INVALID_MODELS)
def test_rejects_invalid_models(rank, message):
    with pytest.raises(UsageError, match=message):
        rank.create_engine(INVALID_MODELS[message]())


@requires_meta_device
def test_rejects_meta_parameter_without_initializer(rank):
    with pytest.raises(UsageError, match="'a' is on the meta device, and nothing"):
        rank.create_engine(create_parameter_dict(a=torch.empty(2, device="meta")))


@pytest.mark.needs("torch<2.3")
def test_rejects_meta_device_before_torch_2_3(rank):
    with pytest.raises(UsageError, match=r"meta device needs torch 2\.3"):
        rank.create_engine(nn.Linear(2, 2, device="meta"))


def test_accepts_disjoint_views_of_one_tensor(rank):
    rows, columns = torch.ones(2, 3), torch.ones(3, 2)
    model = create_parameter_dict(a=rows[0], b=rows[1], c=columns[:, 0], d=columns[:, 1])
    ParityHarness(rank, model, loss_fn=lambda m, _: (m.a * m.b + m.c * m.d).sum()).train()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (3, "the path of a YAML file or a dict, not int"),
        ({"threads": {1}}, r"config dict: \{1\} is not a number"),
        ({"zero": {"stag": 3}}, "stag.*Did you mean.*stage"),
        ({"optimizer": {"lr": float("nan")}}, "optimizer.lr"),
        ({"zero": {"units": ["Blok"]}}, "'Blok' matches no module.*Block, Embedding, Linear"),
        ({"offload": {"optimizer": "cpu", "host_memory": 1024}}, "needs at least"),
        ("missing.yaml", "missing.yaml"),
    ],
)
def test_invalid_config_leaves_model_usable(rank, config, message):
    model = Net()
    with pytest.raises(ConfigError, match=message):
        shardline.Engine(model, {**ON_CPU, **config} if isinstance(config, dict) else config)
    ParityHarness(rank, model).train(1)


def test_accepts_config_paths_mappings_and_numpy_scalars(rank):
    file = rank.directory / "config.yaml"
    file.write_text("device: cpu\noptimizer: {lr: 25e-2}")
    numbers = types.MappingProxyType({"lr": numpy.float32(0.25)})
    for config in (file, str(file), {**ON_CPU, "optimizer": numbers, "threads": numpy.int64(1)}):
        engine = shardline.Engine(Net(), config)
        assert engine.optimizer.param_groups[0]["lr"] == 0.25
        engine.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "parameter group 0 sets amsgrad=True"),
        ({"maximize": True}, "sets maximize=True"),
        ({"decoupled_weight_decay": False}, "sets decoupled_weight_decay=False"),
        ({"betas": 0.9}, "parameter group 0: .*betas a pair"),
        ({"lr": -1}, "parameter group 0.*lr"),
    ],
)
def test_rejects_invalid_param_groups_at_construction_and_step(rank, options, message):
    model = Net()
    with pytest.raises(ConfigError, match=message):
        rank.create_engine(model, param_groups=[{"params": model.parameters(), **options}])
    engine = rank.create_engine(model)
    engine.optimizer.param_groups[0].update(options)
    with pytest.raises(ConfigError, match=message):
        engine.step()


def test_rejects_group_tensor_that_is_not_in_model(rank):
    with pytest.raises(UsageError, match="not a parameter of the model"):
        rank.create_engine(Net(), param_groups=Net().parameters())


def run_backward(model, engine):
    engine.backward(compute_net_loss(model, Batch()))


def replace_parameter(model, engine):
    model.head.bias = nn.Parameter(torch.zeros(37))
    engine.step()


def replace_module(model, engine):
    model.head = nn.Linear(13, 2)
    engine.step()


def unfreeze_embedding(model, engine):
    model.embed.requires_grad_(True)
    run_backward(model, engine)
    engine.step()


def assign_gradient(model, engine):
    model.head.bias.grad = torch.ones(37)
    engine.step()


def cast_model(model, engine):
    model.to(torch.bfloat16)
    engine.step()


MISUSES = {
    "'embed.weight' belongs to another engine": lambda m, e: shardline.Engine(m, ON_CPU),
    "no parameter named 'head.bais'. The closest match is 'head.bias'": (
        lambda m, e: e.full_state("head.bais")
    ),
    "not a parameter that this engine holds": lambda m, e: e.gathered(torch.ones(1)).__enter__(),
    "'embed.weight' is frozen": lambda m, e: e.full_state("embed.weight"),
    "There is no gradient": lambda m, e: e.full_grad("head.bias"),
    "groups are fixed": lambda m, e: e.optimizer.add_param_group({"params": []}),
    "a state_dict would be empty": lambda m, e: e.optimizer.state_dict(),
    "takes no state_dict": lambda m, e: e.optimizer.load_state_dict({}),
    "'head.bias' was replaced": replace_parameter,
    "'head.weight' was replaced": replace_module,
    "'embed.weight' has a gradient, but it was frozen": unfreeze_embedding,
    "'head.bias'.grad was set by hand": assign_gradient,
    r"'embed.weight' was changed from torch.float32 \[37, 13\] on cpu to torch.bfloat16": (
        cast_model
    ),
}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("message", MISUSES)
def test_invalid_usage_raises_usage_error(rank, message, stage):
    model = Net()
    model.embed.requires_grad_(False)
    engine = rank.create_engine(model, stage)
    with pytest.raises(UsageError, match=message):
        MISUSES[message](model, engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_rejected_cast_is_fully_reverted(rank, stage):
    harness = ParityHarness(rank, Net(), stage)
    with pytest.raises(UsageError, match="changed back"):
        cast_model(harness.model, harness.engine)
    harness.train()


@pytest.mark.parametrize("stage", [2, 3])
@requires_cpu_fp16
def test_rejects_plain_backward_with_loss_scaling(rank, stage):
    harness = ParityHarness(rank, Net(), stage, precision="fp16", loss_scale={"initial": 256})
    with pytest.raises(UsageError, match=r"loss scale is on.*engine.backward\(loss\)"):
        compute_net_loss(harness.model, Batch()).backward()
    harness.train(1)


def test_closed_engine_rejects_calls(rank):
    model = Net()
    engine = rank.create_engine(model)
    train(model, engine, rank)
    engine.close()
    engine.close()
    for call in (
        lambda: run_backward(model, engine),
        lambda: engine.full_grad("head.bias"),
        lambda: engine.full_state("head.bias"),
        engine.gathered().__enter__,
        engine.no_sync().__enter__,
        engine.optimizer.zero_grad,
        engine.step,
        engine.stats,
        engine.synchronize,
    ):
        with pytest.raises(UsageError, match="engine is closed"):
            call()


def test_backward_after_engine_is_destroyed_raises(rank):
    model = Net()
    engine = shardline.Engine(model, rank.create_config(3))
    loss = compute_net_loss(model, Batch())
    engine.close()
    del engine
    gc.collect()
    with pytest.raises(UsageError, match=r"needs 'head.weight', but its engine is gone"):
        loss.backward()


def test_rejects_missing_swap_directory(rank):
    with pytest.raises(shardline.Error, match="nowhere"):
        rank.create_engine(Net(), 2, "nvme", offload={"paths": [rank.directory / "nowhere"]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
def test_rejects_torchscript_before_sharding_weights(rank):
    model = torch.jit.script(torch.nn.Linear(3, 3))
    with pytest.raises(UsageError, match="TorchScript"):
        rank.create_engine(model, 3)
    assert model.weight.isfinite().all()
