"""Checkpoints and weight files through the DeepSpeed-compatible API."""

import contextlib
import functools

import pytest
import safetensors.torch
import torch

import shardline
from support.deepspeed_scripts import WARMUP, create_config, initialize_engine, run_micro_batches
from support.models import Batch, Net, clone_weights, compute_net_loss
from support.reference import assert_bitwise_equal

GATHERING = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_custom_scheduler", [False, True])
def test_resumed_run_matches_uninterrupted_run(rank, has_custom_scheduler):
    def create_engine():
        model = Net()
        if not has_custom_scheduler:
            return initialize_engine(rank, model, create_config(3, scheduler=WARMUP))[0]
        adam = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(adam, [1, 3])
        return initialize_engine(
            rank, model, create_config(3), optimizer=adam, lr_scheduler=scheduler
        )[0]

    first, second, directory = create_engine(), create_engine(), rank.directory / "saves"
    run_micro_batches(first, 4)
    first.save_checkpoint(directory, client_state={"epoch": 5})
    expected = run_micro_batches(first, 6)
    first.save_checkpoint(directory, tag="best", save_latest=False)

    assert second.load_checkpoint(directory) == (str(directory / "global_step2"), {"epoch": 5})
    assert run_micro_batches(second, 6) == expected
    assert (second.get_lr(), second.global_steps) == (first.get_lr(), 5)
    assert second.load_checkpoint(directory, "best") == (str(directory / "best"), {})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("saves_before_step", [False, True])
def test_resumes_inside_an_accumulation_window(rank, stage, saves_before_step):
    def create_engine():
        torch.manual_seed(0)
        return initialize_engine(
            rank, Net(), create_config(stage, accumulation_steps=3, scheduler=WARMUP)
        )[0]

    uninterrupted, saving, resumed = create_engine(), create_engine(), create_engine()
    expected_losses = run_micro_batches(uninterrupted, 12)[5:]
    run_micro_batches(saving, 4)
    saving.backward(compute_net_loss(saving, Batch(rank.index, 4)))
    if not saves_before_step:
        saving.step()
    saving.save_checkpoint(rank.directory / "saved")
    resumed.load_checkpoint(rank.directory / "saved")
    if saves_before_step:
        resumed.step()
    if stage == 3:
        resumed.module.zero_grad()  # DeepSpeed ignores it inside a window.
    assert run_micro_batches(resumed, 7) == expected_losses
    assert_bitwise_equal(clone_weights(resumed.module), clone_weights(uninterrupted.module))


def test_different_window_length_resumes_at_same_fraction_or_restarts(rank):
    first, *_ = initialize_engine(rank, Net(), create_config(accumulation_steps=4))
    run_micro_batches(first, 6)
    first.save_checkpoint(rank.directory)
    for length, remaining_count in [(2, 1), (6, 3), (3, 3)]:
        second, *_ = initialize_engine(rank, Net(), create_config(accumulation_steps=length))
        restarts = length == remaining_count
        with pytest.warns(UserWarning, match="2 of 4") if restarts else contextlib.nullcontext():
            second.load_checkpoint(rank.directory)
        run_micro_batches(second, remaining_count - 1)
        assert second.global_steps == 1
        run_micro_batches(second, 1)
        assert second.global_steps == 2


@pytest.mark.parametrize("resumed_lr", [0.1, 0.2])
def test_schedule_resumes_between_engine_and_initialize(rank, resumed_lr):
    def create_engines(lr):
        schedule = {"type": "linear", "warmup_steps": 2, "total_steps": 12}
        settings = rank.create_config(optimizer={"lr": lr}, schedule=schedule)
        model = Net()
        rank.register_for_cleanup(native := shardline.Engine(model, settings))
        return initialize_engine(rank, Net(), settings)[0], native, model

    wrapped, native, model = create_engines(0.1)
    run_micro_batches(wrapped, 7)
    for index in range(7):
        native.backward(compute_net_loss(model, Batch(0, index)))
        native.step()
    wrapped.save_checkpoint(rank.directory, "wrapped")
    native.save(rank.directory / "plain", "extra")

    wrapped, native, _ = create_engines(resumed_lr)
    assert wrapped.load_checkpoint(rank.directory, "plain")[1] == "extra"
    native.load(rank.directory / "wrapped")
    assert (wrapped.global_steps, wrapped.micro_steps) == (7, 7)
    assert [wrapped.get_lr()[0], native.step().lr] == pytest.approx([resumed_lr * 0.5] * 2)
    run_micro_batches(wrapped, 1)
    assert [wrapped.get_lr()[0], native.step().lr] == pytest.approx([resumed_lr * 0.4] * 2)


@pytest.mark.parametrize(
    ("options", "expected_step"),
    [({"load_module_only": True}, 0), ({"load_optimizer_states": False}, 2)],
)
def test_loads_without_the_optimizer_states(rank, options, expected_step):
    first, second = (
        initialize_engine(rank, Net(), create_config(scheduler=WARMUP))[0] for _ in range(2)
    )
    expected_rates = first.get_lr()
    run_micro_batches(first, 4)
    expected_rates = first.get_lr() if expected_step else expected_rates
    first.save_checkpoint(rank.directory, client_state={"epoch": 1})
    assert second.load_checkpoint(rank.directory, **options)[1] == {"epoch": 1}
    assert_bitwise_equal(clone_weights(second.module), clone_weights(first.module))
    assert second.core.full_state("head.weight")["step"] == 0
    assert (second.global_steps, second.get_lr()) == (expected_step, expected_rates)


def test_rejects_different_scheduler_type_by_name(rank):
    initialize_engine(rank, Net(), create_config(scheduler=WARMUP))[0].save_checkpoint(
        rank.directory
    )
    create_halving_scheduler = functools.partial(
        torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5
    )
    engine, *_ = initialize_engine(
        rank, Net(), create_config(), lr_scheduler=create_halving_scheduler
    )
    with pytest.raises(shardline.CheckpointError, match=r"ConfigScheduler.*StepLR"):
        engine.load_checkpoint(rank.directory)
    engine.load_checkpoint(rank.directory, load_lr_scheduler_states=False)


def test_load_from_empty_directory_warns_and_returns_none(rank):
    engine, *_ = initialize_engine(rank, Net(), create_config())
    with pytest.warns(UserWarning, match="latest"):
        assert engine.load_checkpoint(rank.directory) == (None, None)
    with pytest.raises(shardline.UsageError, match="custom_load_fn"):
        engine.load_checkpoint(rank.directory, custom_load_fn=print)


@pytest.mark.ranks(2)
def test_save_16bit_model_writes_a_state_dict(rank):
    model = Net()
    model.head.weight = model.embed.weight
    model.head.bias.requires_grad_(False)
    engine, *_ = initialize_engine(
        rank, model, create_config(zero_optimization=GATHERING, bf16={"enabled": True})
    )
    run_micro_batches(engine, 2)
    assert engine.save_16bit_model(rank.directory / "out", exclude_frozen_parameters=True)
    assert engine.core.stats()["gathered_units"] == 0
    saved, expected = torch.load(rank.directory / "out/pytorch_model.bin"), clone_weights(model)
    assert saved.pop("head.weight").data_ptr() == saved["embed.weight"].data_ptr()
    del expected["head.bias"]
    assert_bitwise_equal(saved, expected)
    with pytest.raises(shardline.IoError, match="Cannot write"):
        engine.save_16bit_model(rank.directory / "out/pytorch_model.bin")


def test_save_16bit_model_exports_safetensors(rank):
    engine, *_ = initialize_engine(rank, Net(), create_config(zero_optimization=GATHERING))
    assert engine.save_16bit_model(rank.directory / "out", "model.safetensors")
    saved = safetensors.torch.load_file(rank.directory / "out/model.safetensors")
    assert_bitwise_equal(saved, clone_weights(engine.module))


def test_stage_3_saves_weights_without_gather_option(rank):
    engine, *_ = initialize_engine(rank, Net(), create_config(3))
    assert engine.save_16bit_model(rank.directory / "out")
    saved = torch.load(rank.directory / "out/pytorch_model.bin")
    assert_bitwise_equal(saved, clone_weights(engine.module))
