"""Which tensors `precision` casts, and the initial values of the master weights."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from shardline import ConfigError
from support.models import Batch, Net, clone_weights, compute_net_loss
from support.ranks import STAGES
from support.reference import assert_bitwise_equal, train

ONE_ULP = {"rtol": 2**-22, "atol": 0}


class PackedParameter(nn.Parameter):
    """As bitsandbytes' Params4bit with a floating-point quant_storage."""

    quant_state = None


def get_masters(model, engine):
    return {name: engine.full_state(name)["master"] for name, _ in model.named_parameters()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("stage", "tier"), [(0, "none"), (2, "cpu"), (3, "nvme")])
def test_masters_start_from_the_fp32_values(rank, stage, tier, precision):
    expected = clone_weights(model := Net())
    engine = rank.create_engine(model, stage, tier, precision=precision)
    torch.testing.assert_close(get_masters(model, engine), expected, **ONE_ULP)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_write_of_equal_16_bit_values_resets_the_master(rank, stage):
    engine = rank.create_engine(model := Net().bfloat16(), stage)
    train(model, engine, rank)
    model.load_state_dict(weights := clone_weights(model))
    engine.export(rank.directory / "export", torch.float32)
    expected = {name: weight.float() for name, weight in weights.items()}
    assert_bitwise_equal(load_file(rank.directory / "export/model.safetensors"), expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_write_through_data_resets_the_master(rank, stage):
    engine = rank.create_engine(model := Net().bfloat16(), stage)
    train(model, engine, rank)
    model.head.weight.data.fill_(0.5)
    engine.optimizer.param_groups[0]["lr"] = 0
    train(model, engine, rank, step_count=1)
    assert engine.full_state("head.weight")["master"].eq(0.5).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_packed_weights_keep_every_bit_through_a_checkpoint(rank, stage):
    def create_model():
        model = Net()
        model.head.packed = PackedParameter(torch.zeros(2**16).bfloat16(), requires_grad=False)
        model.head.scales = nn.Parameter(torch.rand(4), requires_grad=False)
        return model

    all_bit_patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    model = create_model()
    model.head.packed.data = all_bit_patterns.view(torch.bfloat16).clone()
    engine = rank.create_engine(model, stage, precision="fp16")
    assert (model.head.scales.dtype, model.head.bias.dtype) == (torch.float32, torch.float16)
    engine.save(rank.directory / "saved")
    resumed = create_model()
    rank.create_engine(resumed, stage, precision="fp16").load(rank.directory / "saved")
    for candidate in (model, resumed):
        assert_bitwise_equal(candidate.head.packed.detach().view(torch.int16), all_bit_patterns)


@pytest.mark.parametrize("attribute", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
def test_modules_that_the_model_lists_remain_fp32(rank, attribute):
    model = Net()
    setattr(model.blocks[1], attribute, ["down"])
    engine = rank.create_engine(model, precision="bf16")
    fp32_names = [name for name, p in model.named_parameters() if p.dtype is torch.float32]
    assert fp32_names == ["blocks.1.down.weight", "blocks.1.down.bias"]
    engine.backward(compute_net_loss(model, Batch()))
    assert not engine.step().skipped


def test_modules_that_the_config_lists_remain_fp32(rank):
    rank.create_engine(model := Net(), precision="bf16", keep_in_fp32_modules=["blocks.*.up.bias"])
    fp32_names = [name for name, p in model.named_parameters() if p.dtype is torch.float32]
    assert fp32_names == [f"blocks.{index}.up.bias" for index in range(3)]
    with pytest.raises(ConfigError, match=r"keep_in_fp32_modules is \['\('\]"):
        rank.create_engine(Net(), keep_in_fp32_modules=["("])
