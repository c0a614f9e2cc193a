"""shardline.initialize follows DeepSpeed's arguments and accumulation rules."""

import argparse
import contextlib
import copy
import io
import json
import warnings

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import shardline as deepspeed
from support.deepspeed_scripts import (
    ADAM,
    WARMUP,
    create_config,
    initialize_engine,
    run_micro_batches,
)
from support.markers import requires_cpu_fp16
from support.models import Batch, Net, Vectors, clone_weights, compute_net_loss
from support.processes import run_python
from support.ranks import STAGES
from support.reference import assert_bitwise_equal, assert_close


def assert_matches_torch(engine, reference_model, optimizer, scheduler, update_count=4):
    for update in range(update_count):
        for batch_index in (2 * update, 2 * update + 1):
            for index in range(engine.world_size):
                (
                    compute_net_loss(reference_model, Batch(index, batch_index))
                    / (2 * engine.world_size)
                ).backward()
        norm = nn.utils.clip_grad_norm_(reference_model.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        run_micro_batches(engine, 2)
        assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-4)
        assert engine.get_lr() == pytest.approx(scheduler.get_last_lr())
    for name, weight in clone_weights(engine.module).items():
        assert_close(weight, reference_model.get_parameter(name).detach(), name)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_accumulation_clipping_and_warm_up_match_torch(rank, stage):
    reference_model = copy.deepcopy(model := Net())
    engine, optimizer, loader, scheduler = initialize_engine(
        rank, model, create_config(stage, scheduler=WARMUP)
    )
    assert (engine.module, engine.optimizer, engine.lr_scheduler) == (model, optimizer, scheduler)
    assert loader is None
    adam = torch.optim.AdamW(reference_model.parameters(), **ADAM)
    warmup = torch.optim.lr_scheduler.LambdaLR(adam, lambda n: max(n - 1, 0) / 4)
    assert_matches_torch(engine, reference_model, adam, warmup)
    assert (engine.micro_steps, engine.global_steps, engine.global_samples) == (8, 4, 32)


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("as_callables", [False, True])
def test_passed_optimizer_and_scheduler_override_config(rank, optimizer_class, as_callables):
    def create_optimizer(parameters):
        first, *rest = parameters
        return optimizer_class([{"params": [first], "lr": 0.05}, {"params": rest}], **ADAM)

    def create_halving_scheduler(optimizer):
        return StepLR(optimizer, 1, 0.5)

    reference_model = copy.deepcopy(model := Net())
    optimizer = create_optimizer if as_callables else create_optimizer(model.parameters())
    scheduler = create_halving_scheduler if as_callables else create_halving_scheduler(optimizer)
    settings = create_config(optimizer={"type": "Lamb"}, scheduler=WARMUP)
    engine, *_ = initialize_engine(
        rank, model, settings, optimizer=optimizer, lr_scheduler=scheduler
    )
    adam = create_optimizer(reference_model.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_matches_torch(engine, reference_model, adam, create_halving_scheduler(adam))


def test_absolute_warmup_lr_overrides_group_lrs(rank):
    def get_base_lrs(**params):
        model = Vectors(1, 1)
        groups = [{"params": [p], "lr": lr} for p, lr in zip(model.vectors, (1, 2), strict=True)]
        scheduler = {"type": "WarmupLR", "params": params}
        return initialize_engine(
            rank, model, create_config(scheduler=scheduler), model_parameters=groups
        )[3].base_lrs

    assert get_base_lrs() == [1, 2]
    assert get_base_lrs(warmup_max_lr=0.5) == [0.5, 0.5]
    with pytest.raises(deepspeed.ConfigError, match="set warmup_max_lr"):
        get_base_lrs(warmup_min_lr=1e-3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2])
def test_forced_boundary_ends_accumulation_window_early(rank, stage):
    engine, *_ = initialize_engine(rank, Vectors(1), create_config(stage, accumulation_steps=4))
    for is_last in (False, True):
        engine.backward(engine(1.0), scale_wrt_gas=is_last)
        engine.set_gradient_accumulation_boundary(is_last)
        engine.step()
        assert engine.was_step_applied() == is_last
    assert engine.get_global_grad_norm() == 1.25


@pytest.mark.parametrize(("stage", "norm"), [(1, 0.5), (2, 1.0), (3, 1.0)])
@pytest.mark.parametrize("owner", ["engine", "optimizer", "model"])
def test_zero_grad_between_micro_batches_preserves_sharded_gradients(rank, stage, norm, owner):
    engine, optimizer, *_ = initialize_engine(rank, Vectors(1), create_config(stage))
    for _ in range(2):
        {"engine": engine, "optimizer": optimizer, "model": engine.module}[owner].zero_grad()
        engine.backward(engine(1.0))
        engine.step()
    assert engine.get_global_grad_norm() == norm


def test_rejects_direct_optimizer_step_during_accumulation(rank):
    engine, optimizer, *_ = initialize_engine(rank, Vectors(1), create_config())
    engine.backward(engine(1.0))
    with pytest.raises(deepspeed.UsageError, match=r"Call engine.step\(\)"):
        optimizer.step()
    assert engine.core.stats()["steps"] == 0


def test_overflow_skips_update_and_scheduler_step(rank):
    fp16 = {"enabled": True, "initial_scale_power": 1}
    engine, optimizer, _, scheduler = initialize_engine(
        rank, Vectors(1), create_config(accumulation_steps=1, fp16=fp16, scheduler=WARMUP)
    )

    def run_step(slope):
        engine.backward(engine(slope))
        engine.step()
        return engine.was_step_applied(), optimizer.cur_scale

    assert [run_step(slope) for slope in (1e6, 1.0, 1e6)] == [(False, 2), (True, 2), (False, 1)]
    assert (engine.global_steps, engine.skipped_steps, scheduler.last_epoch) == (3, 2, 1)
    with pytest.raises(deepspeed.Error, match="smallest loss scale"):
        run_step(1e6)


@requires_cpu_fp16
def test_auto_cast_converts_floating_inputs_to_fp16(rank):
    engine, *_ = initialize_engine(
        rank, nn.Linear(2, 2), create_config(fp16={"enabled": True, "auto_cast": True})
    )
    assert engine(input=torch.ones(2)).dtype == torch.float16
    assert engine.in_features == 2


@pytest.mark.ranks(2)
def test_data_loader_partitions_data_into_micro_batches(rank):
    settings = create_config(dataloader_drop_last=True)
    _, _, loader, _ = initialize_engine(
        rank, Net(), settings, training_data=range(10), collate_fn=set
    )
    gathered = [None] * 2
    deepspeed.comm.all_gather_object(gathered, list(loader))
    assert [[len(batch) for batch in batches] for batches in gathered] == [[2, 2], [2, 2]]
    assert len(set().union(*gathered[0], *gathered[1])) == 8


@pytest.mark.ranks(2)
def test_gathered_parameters_broadcast_rank_0_writes(rank):
    with pytest.warns(UserWarning, match="full model"), deepspeed.zero.Init():
        model = Net()
    initialize_engine(rank, model, create_config(3))
    unmanaged_parameter = nn.Parameter(torch.ones(1))
    with deepspeed.zero.GatheredParameters([model.head.bias, unmanaged_parameter], modifier_rank=0):
        if rank.index == 0:
            model.head.bias.data.fill_(7)
    assert model.head.bias.eq(7).all()


@pytest.mark.ranks(2)
def test_config_notes_are_printed_once_on_rank_0(rank):
    path = rank.directory / f"{rank.index}.json"
    path.write_text(json.dumps(create_config(prescale_gradients=False)))
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        initialize_engine(
            rank, Net(), None, args=parser.parse_args(["--deepspeed_config", str(path)])
        )
    assert printed.getvalue().count("prescale_gradients") == (rank.index == 0)


def test_engine_without_optimizer_supports_only_forward(rank):
    reference_model = copy.deepcopy(model := Net())
    engine, optimizer, *_ = initialize_engine(rank, model, create_config(3, optimizer=None))
    assert optimizer is None
    assert_bitwise_equal(
        loss := compute_net_loss(engine, Batch()), compute_net_loss(reference_model, Batch())
    )
    with pytest.raises(deepspeed.UsageError, match="no optimizer"):
        engine.backward(loss)


def test_accepts_native_and_preloaded_configs(rank):
    engine, *_ = initialize_engine(rank, Net(), rank.create_config(schedule={"warmup_steps": 4}))
    run_micro_batches(engine, 1)
    assert engine.get_lr() == [ADAM["lr"] / 4]
    values = deepspeed.TrainerValues(accumulation=3, precision="bf16")
    loaded = deepspeed.load_config(
        create_config(accumulation_steps="auto", bf16={"enabled": "auto"}), values
    )
    engine, *_ = initialize_engine(rank, Net(), loaded)
    assert (engine.train_batch_size(), engine.head.weight.dtype) == (6, torch.bfloat16)


def test_engine_accepts_deepspeed_config(rank):
    model = Vectors(1)
    rank.register_for_cleanup(engine := deepspeed.Engine(model, create_config(scheduler=WARMUP)))
    rates = []
    for _ in range(3):
        engine.backward(model(1.0))
        rates.append(engine.step().lr)
    assert rates == [0, 0, ADAM["lr"] / 4]


def test_rejects_unsupported_features_by_name(rank):
    model = Net()
    adam = torch.optim.Adam(model.parameters(), amsgrad=True)
    for arguments, message in [
        (
            {"optimizer": torch.optim.SGD(model.parameters(), lr=1)},
            "does not support the optimizer SGD",
        ),
        ({"optimizer": adam}, "amsgrad"),
        ({"lr_scheduler": StepLR(adam, 1)}, "does not drive"),
        ({"mpu": object()}, "mpu"),
        ({"config_params": {}}, "2 configs"),
        ({"training_data": iter([])}, "must have a length"),
    ]:
        with pytest.raises(deepspeed.Error, match=message):
            initialize_engine(rank, model, create_config(), **arguments)
    engine, *_ = initialize_engine(rank, model, create_config())
    compute_net_loss(engine, Batch()).backward()
    with pytest.raises(deepspeed.UsageError, match="not divided"):
        engine.step()
    with pytest.raises(AttributeError, match="pipeline parallelism"):
        engine.train_batch()
    with pytest.raises(AttributeError, match="inference kernels"):
        deepspeed.init_inference(model)


@pytest.mark.launcher
def test_single_process_needs_no_launcher():
    script = "import shardline as d; d.init_distributed('gloo'); print(d.comm.get_world_size())"
    result = run_python("-c", script)
    assert result.stdout.split()[-1:] == ["1"], result.stderr


def test_passed_optimizer_remains_usable(rank):
    reference_model = copy.deepcopy(model := Net())
    optimizer, reference_optimizer = (
        torch.optim.AdamW(m.parameters(), **ADAM) for m in (model, reference_model)
    )
    scheduler, reference_scheduler = (StepLR(item, 1) for item in (optimizer, reference_optimizer))
    settings = create_config(0, accumulation_steps=1, gradient_clipping=0)
    assert initialize_engine(rank, model, settings, optimizer=optimizer)[1] is optimizer
    assert isinstance(optimizer, torch.optim.AdamW)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for item, *steppers in (
            (model, optimizer, scheduler),
            (reference_model, reference_optimizer, reference_scheduler),
        ):
            for batch_index in range(2):
                compute_net_loss(item, Batch(9, 9)).backward()
                steppers[0].zero_grad()
                compute_net_loss(item, Batch(0, batch_index)).backward()
                for stepper in steppers:
                    stepper.step()
    for name, weight in clone_weights(model).items():
        assert_close(weight, reference_model.get_parameter(name).detach(), name)
    with pytest.raises(deepspeed.UsageError, match=r"engine\.save"):
        optimizer.state_dict()
