"""A save between the backward passes of one step resumes with their gradients."""

import contextlib

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

import shardline
from support.checkpointing import load_result, run_in_new_processes, save_result
from support.markers import FP16
from support.models import Batch, Net, clone_weights, compute_net_loss
from support.reference import assert_bitwise_equal, snapshot_state

ACCUMULATION_STEPS = 3
LOSS_SCALE = {"type": "dynamic", "initial": 64, "growth_interval": 1}


def create_model_and_engine(rank, *args, **sections):
    torch.manual_seed(0)
    model = Net()
    return model, rank.create_engine(model, *args, max_grad_norm=0.5, **sections)


def run_micro_batches(model, engine, rank, indices, *, use_no_sync=True):
    """Block 1 runs only in a window's first micro-batch, and block 2 never in the second window."""
    norms = []
    for index in indices:
        is_last = index % ACCUMULATION_STEPS == ACCUMULATION_STEPS - 1
        block_order = (
            [0] + [1] * (index % ACCUMULATION_STEPS == 0) + [2] * (index // ACCUMULATION_STEPS != 1)
        )
        with engine.no_sync() if use_no_sync and not is_last else contextlib.nullcontext():
            engine.backward(
                compute_net_loss(model, Batch(rank.index, index), block_order=block_order)
            )
        if is_last:
            norms.append(engine.step().grad_norm)
    return norms


def assert_exact_resume(rank, *args, save_index=5, use_no_sync=True, blocking=True, **sections):
    def finish_training(model, engine):
        norms = run_micro_batches(
            model, engine, rank, range(save_index, 9), use_no_sync=use_no_sync
        )
        return torch.tensor(norms), snapshot_state(model, engine)

    model, engine = create_model_and_engine(rank, *args, **sections)
    run_micro_batches(model, engine, rank, range(save_index), use_no_sync=use_no_sync)
    expected = finish_training(model, engine)

    model, engine = create_model_and_engine(rank, *args, **sections)
    run_micro_batches(model, engine, rank, range(save_index), use_no_sync=use_no_sync)
    handle = engine.save(rank.directory / "saved", blocking=blocking)
    assert_bitwise_equal(finish_training(model, engine), expected)
    handle.wait()

    model, engine = create_model_and_engine(rank, *args, **sections)
    engine.load(rank.directory / "saved")
    assert_bitwise_equal(finish_training(model, engine), expected)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(("stage", "tier"), [(0, "none"), (1, "cpu"), (2, "nvme"), (3, "none")])
@pytest.mark.parametrize("precision", ["fp32", "bf16", FP16])
def test_resumes_bitwise(rank, stage, tier, precision):
    save_index = 4 if precision == "bf16" else 5
    sections = {"precision": precision, "loss_scale": LOSS_SCALE}
    assert_exact_resume(
        rank, stage, tier, save_index=save_index, blocking=stage % 2 == 0, **sections
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hook", ["powersgd", "batched_powersgd"])
def test_resumes_with_the_pending_state_of_a_hook(rank, hook):
    reducer = {"bucket_size": "8KiB", "hook": {"type": hook, "rank": 1, "start_step": 1}}
    assert_exact_resume(rank, 2, use_no_sync=False, reducer=reducer)


def get_gradients(model, engine):
    return {name: engine.full_grad(name) for name, _ in model.named_parameters()}


def save_window(rank, directory, precision):
    model, engine = create_model_and_engine(rank, 1, precision=precision, loss_scale=LOSS_SCALE)
    run_micro_batches(model, engine, rank, [0], use_no_sync=False)
    run_micro_batches(model, engine, rank, [1])
    engine.save(directory / "saved")
    save_result(rank, directory, "gradients", get_gradients(model, engine))
    save_result(rank, directory, "norm", engine.step().grad_norm)


def load_window(rank, directory):
    for stage, tier, precision in [(0, "none", "bf16"), (1, "cpu", "fp32"), (3, "nvme", "bf16")]:
        reducer = {"bucket_size": "3KiB"}
        model, engine = create_model_and_engine(
            rank, stage, tier, precision=precision, reducer=reducer
        )
        engine.load(directory / "saved")
        expected = load_result(directory, "gradients", 0)
        torch.testing.assert_close(get_gradients(model, engine), expected, rtol=2**-7, atol=2e-4)
        assert engine.step().grad_norm == pytest.approx(load_result(directory, "norm", 0), rel=2e-3)


@pytest.mark.launcher
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gradients_load_on_another_world_size_stage_precision_and_loss_scale(tmp_path, precision):
    run_in_new_processes(save_window, 2, tmp_path, precision=precision)
    for world_size in (1, 3):
        run_in_new_processes(load_window, world_size, tmp_path)


@pytest.mark.ranks(2)
def test_zero_grad_discards_gradients_before_a_save_or_after_a_load(rank):
    model, engine = create_model_and_engine(rank)
    run_micro_batches(model, engine, rank, [0])
    engine.save(rank.directory / "with")
    model.zero_grad()
    engine.save(rank.directory / "without")
    engine.load(rank.directory / "without")
    assert model.head.weight.grad is None
    assert engine.step().grad_norm == 0
    engine.load(rank.directory / "with")
    assert model.head.weight.grad is not None
    model.zero_grad()
    assert engine.step().grad_norm == 0


@pytest.mark.ranks(2)
def test_gradients_of_failed_backward_are_not_saved(rank):
    def raise_interrupt(_gradient):
        raise KeyboardInterrupt

    model, engine = create_model_and_engine(rank, 0)
    run_micro_batches(model, engine, rank, [0])
    model.embed.weight.register_hook(raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_micro_batches(model, engine, rank, [1])
    engine.save(rank.directory / "saved")
    engine.load(rank.directory / "saved")
    assert engine.step().grad_norm == 0


@pytest.mark.ranks(2)
def test_resumes_the_gradients_of_a_second_optimizer_and_of_a_hook(rank):
    def halve_gradient(parameter):
        parameter.grad.mul_(0.5)

    def create_run():
        torch.manual_seed(0)
        model = Net()
        groups = [p for name, p in model.named_parameters() if not name.startswith("head")]
        engine = rank.create_engine(model, param_groups=groups)
        model.embed.weight.register_post_accumulate_grad_hook(halve_gradient)
        return model, engine

    def finish_training(model, engine):
        run_micro_batches(model, engine, rank, [2])
        return clone_weights(model), model.head.weight.grad

    model, engine = create_run()
    run_micro_batches(model, engine, rank, range(2))
    engine.save(rank.directory / "saved")
    expected = finish_training(model, engine)
    model, engine = create_run()
    engine.load(rank.directory / "saved")
    assert_bitwise_equal(finish_training(model, engine), expected)


def test_tensor_learning_rate_is_restored_in_place(rank):
    def create_run():
        model, lr = Net(), torch.tensor(0.1)
        engine = rank.create_engine(model, param_groups=[{"params": model.parameters(), "lr": lr}])
        return engine, lr, torch.optim.lr_scheduler.ExponentialLR(engine.optimizer, 0.5)

    engine, _, scheduler = create_run()
    for _ in range(3):
        engine.step()
        scheduler.step()
    engine.save(rank.directory / "saved", scheduler.state_dict())
    engine, lr, scheduler = create_run()
    scheduler.load_state_dict(engine.load(rank.directory / "saved"))
    assert [lr.item(), engine.step().lr] == pytest.approx([0.0125] * 2)


def test_buffer_is_resized_only_if_its_module_resizes_on_load(rank):
    def create_model(fixed_size):
        quantizer = FakeQuantize(MovingAveragePerChannelMinMaxObserver, ch_axis=1)
        model = nn.Sequential(nn.Linear(4, 4), quantizer)
        model[0].register_buffer("fixed", torch.zeros(fixed_size))
        return model

    engine = rank.create_engine(model := create_model(2))
    model(torch.randn(2, 4))
    engine.save(rank.directory / "saved")
    rank.create_engine(resumed := create_model(2)).load(rank.directory / "saved")
    assert_bitwise_equal(dict(resumed.state_dict()), dict(model.state_dict()))

    engine = rank.create_engine(other := create_model(3))
    expected = {key: value.clone() for key, value in other.state_dict().items()}
    with pytest.raises(shardline.CheckpointError, match=r"'0\.fixed' has shape"):
        engine.load(rank.directory / "saved")
    assert_bitwise_equal(dict(other.state_dict()), expected)


@pytest.mark.parametrize("method_name", ["save", "load", "export"])
@pytest.mark.parametrize("url", ["s3://bucket/run", "hf://user/model", "file:///run"])
def test_rejects_url(rank, method_name, url):
    engine = rank.create_engine(Net())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(rank.swap_directory)
        with pytest.raises(shardline.UsageError, match="is a URL"):
            getattr(engine, method_name)(url)
    assert not list(rank.swap_directory.iterdir())


def test_module_loads_buffers_with_its_current_version(rank):
    versions = []
    model = nn.Sequential(nn.BatchNorm1d(2))
    model[0]._register_load_state_dict_pre_hook(
        lambda *args: versions.append(args[2].get("version"))
    )
    engine = rank.create_engine(model)
    engine.save(rank.directory / "saved")
    engine.load(rank.directory / "saved")
    assert versions == [2]
