"""Adam with both moments in 8 bits."""

import pytest
import torch

import shardline
from support.models import Net, Vectors
from support.reference import assert_bitwise_equal, snapshot_state, train

INT8 = {"moments": "int8"}
NAME = "vectors.0"


def split_into_blocks(values):
    return torch.nn.functional.pad(values, (0, -len(values) % 256)).view(-1, 256)


def compute_quantization_error(stored, exact, max_level):
    """Returns the largest error in quantization levels. A level is sqrt(|x| / block absmax)."""
    scale = split_into_blocks(exact).abs().amax(1, keepdim=True)
    levels = [
        (split_into_blocks(x) / scale).abs().sqrt() * split_into_blocks(x).sign()
        for x in (stored, exact)
    ]
    return ((levels[0] - levels[1]).abs() * max_level).max()


@pytest.mark.ranks(1, 3)
def test_step_matches_adam_on_stored_moments_within_one_quantization_level(rank):
    numel, lr, eps = 1500, 0.01, 1e-8
    model = Vectors(numel)
    optimizer = {**INT8, "lr": lr, "eps": eps, "weight_decay": 0}
    engine = rank.create_engine(model, optimizer=optimizer)
    for step in range(1, 6):
        before = {k: torch.as_tensor(v).double() for k, v in engine.full_state(NAME).items()}
        slope = torch.randn(numel) * torch.rand(numel).mul(-12).exp()
        engine.backward(model(slope))
        engine.step()
        m = 0.9 * before["exp_avg"] + 0.1 * slope.double()
        v = 0.999 * before["exp_avg_sq"] + 0.001 * slope.double() ** 2
        change = lr * m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + eps)
        after = engine.full_state(NAME)
        torch.testing.assert_close(after["master"], (before["master"] - change).float())
        assert 0.5 < compute_quantization_error(after["exp_avg"].double(), m, 127) < 1.001
        assert (
            0.5
            < compute_quantization_error(after["exp_avg_sq"].double().sqrt(), v.sqrt(), 255)
            < 1.001
        )
        assert (after["exp_avg_sq"] > 0).all()


def test_update_is_bounded_for_tiny_gradient_in_block_with_large_one(rank):
    model = Vectors(256)
    engine = rank.create_engine(model, optimizer={**INT8, "lr": 1, "eps": 1e-20, "weight_decay": 0})
    slope = torch.logspace(-12, 0, 256)
    for step in range(200):
        before = engine.full_state(NAME)["master"]
        engine.backward(model(slope if step < 100 else slope * (slope == 1)))
        engine.step()
        assert (engine.full_state(NAME)["master"] - before).abs().max() < 8
    assert engine.full_state(NAME)["exp_avg"][:-1].abs().max() < 1e-3


def test_stochastic_rounding_accumulates_small_changes(rank):
    """With round-to-nearest, every second moment except the block's absmax would stagnate."""
    model = Vectors(256)
    engine = rank.create_engine(model, optimizer=INT8)
    slope = torch.linspace(1, 0.5, 256)
    for step in range(1000):
        engine.backward(model(slope if step < 300 else slope * (slope == 1)))
        engine.step()
    ratios = (engine.full_state(NAME)["exp_avg_sq"] / slope**2)[1:]
    assert ratios.mean() == pytest.approx((1 - 0.999**300) * 0.999**700, rel=0.05)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_results_are_bitwise_equal_across_stages_tiers_and_tiles(rank, precision):
    def run_training(stage, tier, bucket_size, **offload):
        torch.manual_seed(0)
        model = Net(width=80)
        sections = {"optimizer": INT8, "reducer": {"bucket_size": bucket_size}, "offload": offload}
        engine = rank.create_engine(model, stage, tier, precision=precision, **sections)
        train(model, engine, rank, step_count=4)
        return snapshot_state(model, engine)

    expected = run_training(2, "none", "1KiB")
    assert_bitwise_equal(run_training(1, "cpu", "1MiB"), expected)
    assert_bitwise_equal(run_training(0, "nvme", "40KiB"), expected)
    assert_bitwise_equal(
        run_training(3, "nvme", "40KiB", parameters="nvme", host_memory="384KiB"), expected
    )


def test_bf16_parameter_state_takes_four_bytes(rank):
    numel = 1 << 20
    sections = {"optimizer": INT8, "reducer": {"bucket_size": "32MiB"}}
    engine = rank.create_engine(Vectors(numel), 2, "nvme", precision="bf16", **sections)
    assert engine.stats()["disk_bytes"] == numel * (2 + 2 * 260 / 256)


@pytest.mark.ranks(2)
def test_rejects_expert_shards_that_split_quantization_block(rank):
    experts = {"parallel_size": 2, "local_parameters": "vectors.*"}
    with pytest.raises(shardline.ConfigError, match=r"300 elements of 'vectors.0'"):
        rank.create_engine(Vectors(300), optimizer=INT8, experts=experts)
