"""A model on the meta device is materialized with its own initializers."""

import pytest
import torch
from torch import nn

from shardline import ConfigError, UsageError
from support.markers import requires_meta_device
from support.models import Batch, Net, clone_weights, compute_language_loss
from support.reference import assert_bitwise_equal, train
from support.transformers_models import MODEL_FACTORIES

pytestmark = [requires_meta_device, pytest.mark.ranks(2), pytest.mark.parametrize("stage", [2, 3])]


def create_on_meta(model_factory, *args):
    with torch.device("meta"):
        return model_factory(*args)


def create_engine(rank, stage, model):
    offload = {"parameters": "nvme"} if stage == 3 else {}
    return rank.create_engine(
        model, stage, "nvme", offload=offload, reducer={"bucket_size": "64KiB"}
    )


def assert_same_distribution(model, plain_model):
    """Asserts that constants are equal, and that means and stds agree within sampling error."""
    assert_bitwise_equal(dict(model.named_buffers()), dict(plain_model.named_buffers()))
    actual, expected = clone_weights(model), clone_weights(plain_model)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        error = 6 * values.std().item() / values.numel() ** 0.5
        assert abs(actual[name].mean() - values.mean()) <= error, name
        assert abs(actual[name].std() - values.std()) <= error, name
        assert torch.equal(actual[name] == 0, values == 0), name


def create_tied_net():
    model = Net()
    model.head.weight = model.embed.weight
    return model


TORCH_MODELS = {
    "net": Net,
    "tied": create_tied_net,
    "norms": lambda: nn.Sequential(nn.Conv1d(8, 32, 3), nn.BatchNorm1d(32), nn.LayerNorm(5)),
    "attention": lambda: nn.TransformerEncoderLayer(32, 2, 48),
    "lstm": lambda: nn.LSTM(8, 16, 2),
}


@pytest.mark.parametrize("name", TORCH_MODELS)
def test_materializes_torch_modules(rank, stage, name):
    torch.manual_seed(rank.index)
    create_engine(rank, stage, model := create_on_meta(TORCH_MODELS[name]))
    rank.assert_equal_across_ranks(dict(model.state_dict()))
    assert_same_distribution(model, TORCH_MODELS[name]())


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_materializes_transformers_models(rank, stage, name):
    torch.manual_seed(rank.index)
    engine = create_engine(rank, stage, model := create_on_meta(MODEL_FACTORIES[name]))
    rank.assert_equal_across_ranks(dict(model.state_dict()))
    plain_model = MODEL_FACTORIES[name]()
    assert_same_distribution(model, plain_model)
    plain_model.load_state_dict(model.state_dict())
    assert_bitwise_equal(
        compute_language_loss(model, Batch()), compute_language_loss(plain_model, Batch())
    )
    assert train(model, engine, rank, 1, loss_fn=compute_language_loss)[0] > 0


def test_initial_values_depend_on_seed_but_not_stage(rank, stage):
    def initialize_weights(seed, stage):
        torch.manual_seed(seed)
        create_engine(rank, stage, model := create_on_meta(Net))
        return clone_weights(model)

    first = initialize_weights(1, stage)
    assert_bitwise_equal(initialize_weights(1, stage), first)
    assert_bitwise_equal(initialize_weights(1, 0), first)
    assert not torch.equal(initialize_weights(2, stage)["head.weight"], first["head.weight"])
    assert not torch.equal(first["blocks.0.up.weight"], first["blocks.1.up.weight"])


def test_materialized_parameters_keep_their_values(rank, stage):
    model = Net()
    before = clone_weights(model)
    model.blocks[1].up = nn.Linear(13, 29, device="meta")
    model.head = nn.Linear(13, 37, device="meta")
    create_engine(rank, stage, model)
    for name, values in clone_weights(model).items():
        assert values.isfinite().all()
        assert torch.equal(values, before[name]) != name.startswith(("head", "blocks.1.up"))


def test_meta_head_tied_to_loaded_embedding_keeps_its_values(rank, stage):
    model = Net()
    model.head = nn.Linear(13, 37, device="meta")
    model.head.weight = model.embed.weight
    expected = model.embed.weight.detach().clone()
    create_engine(rank, stage, model)
    assert_bitwise_equal(model.head.weight.detach(), expected)
    assert 0 < model.head.bias.detach().abs().max() <= 13**-0.5


class BufferedLinear(nn.Linear):
    """Has a buffer, which reset_parameters() fills, replaces or skips, according to `init_mode`."""

    def __init__(self, dtype, init_mode):
        self.init_mode = "skip"
        super().__init__(3, 3)
        self.init_mode = init_mode
        self.register_buffer("table", torch.ones(4, dtype=dtype))

    def reset_parameters(self):
        super().reset_parameters()
        if self.init_mode == "fill":
            self.table.data.fill_(1)
        elif self.init_mode == "replace":
            self.table = torch.ones_like(self.table)


parametrize_dtypes = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.int64, torch.bool, torch.complex64], ids=str
)


@parametrize_dtypes
@pytest.mark.parametrize("init_mode", ["fill", "replace"])
def test_materializes_buffers(rank, stage, dtype, init_mode):
    create_engine(rank, stage, model := create_on_meta(BufferedLinear, dtype, init_mode))
    assert_bitwise_equal(model.table, torch.ones(4, dtype=dtype))


@parametrize_dtypes
def test_rejects_buffer_without_initializer(rank, stage, dtype):
    with pytest.raises(UsageError, match="'table' is on the meta device, and nothing"):
        create_engine(rank, stage, create_on_meta(BufferedLinear, dtype, "skip"))


def test_materializes_frozen_parameter_that_cannot_be_sharded(rank, stage):
    model = nn.Linear(3, 3, device="meta", dtype=torch.float64).requires_grad_(False)
    create_engine(rank, stage, model)
    assert model.weight.unique().numel() == 9
    rank.assert_equal_across_ranks(clone_weights(model))


def test_retry_succeeds_after_replacing_parameter_without_initializer(rank, stage):
    model = Net()
    before = clone_weights(model)
    model.blocks[1].gain = nn.Parameter(torch.empty(3, device="meta"))
    for _ in range(2):
        with pytest.raises(UsageError, match=r"'blocks.1.gain' is on the meta device, and nothing"):
            create_engine(rank, stage, model)
    model.blocks[1].gain = nn.Parameter(torch.ones(3))
    create_engine(rank, stage, model)
    assert_bitwise_equal(clone_weights(model), {**before, "blocks.1.gain": torch.ones(3)})


def test_failed_construction_leaves_model_on_meta(rank, stage):
    model = create_on_meta(TORCH_MODELS["norms"])
    with pytest.raises(ConfigError, match="needs at least"):
        rank.create_engine(model, stage, "cpu", offload={"host_memory": 1})
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    create_engine(rank, stage, model)
    assert_same_distribution(model, TORCH_MODELS["norms"]())
