"""How shardline.hf.Trainer combines a config with its TrainingArguments."""

import contextlib
import io
import runpy

import pytest
import torch
import transformers

import shardline
from shardline.hf import transformers_private
from support import transformers_models as models
from support.markers import FP16
from support.trainers import (
    ADAM,
    assert_same_logs,
    assert_same_weights,
    create_arguments,
    create_regression_trainer,
    create_sequences,
    create_sharding_config,
    create_trainer,
    get_logged_values,
)

OPTIMIZER = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
SCHEDULE = {"type": "linear", "warmup_steps": 1, "total_steps": 4}
AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
    "shardline": {"threads": 1},
}


def create_decay_config(**params):
    counts = {"warmup_num_steps": "auto", "total_num_steps": "auto", **params}
    rates = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_type": "linear"}
    adam = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
    return {
        **AUTO,
        "optimizer": {"type": "AdamW", "params": adam},
        "scheduler": {"type": "WarmupDecayLR", "params": {**counts, **rates}},
    }


@pytest.mark.parametrize("passes_engine", [False, True])
def test_config_overrides_default_arguments_and_prints_note(rank, passes_engine):
    model = models.create_llama()
    hyperparameters = {**ADAM, "max_grad_norm": 0.5, "warmup_steps": 1, "weight_decay": 0.0}
    stock = create_trainer(rank, model, create_arguments(rank, "stock", **hyperparameters))
    stock.train()
    optimizer = {**OPTIMIZER, "weight_decay": 0.0}
    config = create_sharding_config(rank, optimizer=optimizer, schedule=SCHEDULE, max_grad_norm=0.5)
    sharded = create_trainer(
        rank,
        model,
        create_arguments(rank),
        shardline.Engine(model, config) if passes_engine else config,
    )
    with contextlib.redirect_stderr(io.StringIO()) as notes:
        sharded.train()
    assert_same_logs(sharded, stock)
    assert "learning_rate=0.01, adam_epsilon=0.001, max_grad_norm=0.5, the s" in notes.getvalue()


@pytest.mark.ranks(2)
def test_deepspeed_auto_values_follow_arguments(rank):
    model = models.create_llama()
    hyperparameters = {**ADAM, "max_grad_norm": 0.5, "lr_scheduler_type": "cosine"}
    stock = create_trainer(rank, model, create_arguments(rank, "stock", **hyperparameters))
    stock.train()
    sharded = create_trainer(rank, model, create_arguments(rank, **hyperparameters), AUTO)
    sharded.train()
    assert_same_logs(sharded, stock)
    assert_same_weights(model, stock.model)


@pytest.mark.parametrize("literals", [{}, {"warmup_num_steps": 2, "total_num_steps": 6}])
def test_deepspeed_optimizer_and_scheduler_blocks(rank, literals):
    overrides = {**ADAM, "max_steps": 6, "warmup_steps": 0.3, "save_strategy": "steps"}
    sharded = create_trainer(
        rank,
        models.create_llama(),
        create_arguments(rank, **overrides, save_steps=3),
        create_decay_config(**literals),
    )
    sharded.evaluate()
    sharded.train()
    rates = [0, 0, 0.005, 0.01, 0.0075, 0.005]
    assert get_logged_values(sharded, "learning_rate") == pytest.approx(rates)
    assert {group["weight_decay"] for group in sharded.optimizer.param_groups} == {0.1}

    checkpoint, losses = rank.directory / "sharded" / "checkpoint-3", get_logged_values(sharded)
    # The config does not enable gathering on save.
    assert not list(checkpoint.glob("*.safetensors"))
    sharded.train(resume_from_checkpoint=str(checkpoint))
    assert get_logged_values(sharded, "learning_rate") == pytest.approx(rates)
    assert get_logged_values(sharded) == losses


def test_second_trainer_on_engine_keeps_config_schedule(rank):
    model, overrides = models.create_llama(), {**ADAM, "max_steps": 6, "warmup_steps": 2}
    first = create_trainer(rank, model, create_arguments(rank, **overrides), create_decay_config())
    first.train()
    second = create_trainer(rank, model, create_arguments(rank, **overrides), first.engine)
    second.train()
    assert get_logged_values(second, "learning_rate") == get_logged_values(first, "learning_rate")


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
def test_accepts_optimizer_and_scheduler(rank):
    def run_trainer(config):
        torch.manual_seed(0)
        model = models.create_llama()
        adam = torch.optim.Adam(model.parameters(), **OPTIMIZER)
        pair = adam, torch.optim.lr_scheduler.StepLR(adam, 1, 0.5)
        options = {"model": model, "args": create_arguments(rank), "optimizers": pair}
        if config:
            trainer = create_trainer(rank, config=config, **options)
        else:
            trainer = transformers.Trainer(**options, train_dataset=create_sequences(10))
        trainer.train()
        return trainer

    assert_same_logs(run_trainer(create_sharding_config(rank)), run_trainer(None))
    with pytest.raises(shardline.ConfigError, match="differ in lr and type"):
        run_trainer(create_sharding_config(rank, optimizer={**OPTIMIZER, "lr": 0.5}))
    with pytest.raises(shardline.ConfigError, match="has a scheduler"):
        run_trainer(create_sharding_config(rank, schedule=SCHEDULE))


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("flag", ["bf16", FP16])
def test_precision_flag_sets_precision(rank, flag, native):
    config = create_sharding_config(rank) if native else AUTO
    sharded = create_regression_trainer(
        rank, config, 0.01, **ADAM, **{flag: True}, num_train_epochs=8
    )
    sharded.train()
    assert (
        sharded.model.linear.weight.dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[flag]
    )
    assert (sharded.optimizer.loss_scale > 1) == (flag == "fp16")
    assert sum(get_logged_values(sharded)[-2:]) < sum(get_logged_values(sharded)[:2])


def test_precision_flag_autocasts_over_fp32_weights_like_stock_trainer(rank):
    model = models.create_llama()
    stock = create_trainer(
        rank, model, create_arguments(rank, "stock", **ADAM, bf16=True, max_steps=2)
    )
    stock.train()
    args = create_arguments(rank, **ADAM, bf16=True, max_steps=2)
    sharded = create_trainer(rank, model, args, create_sharding_config(rank, precision="fp32"))
    sharded.train()
    assert_same_logs(sharded, stock)


def test_skipped_step_does_not_advance_schedule(rank):
    sharded = create_regression_trainer(
        rank, create_sharding_config(rank), torch.inf, learning_rate=0.5
    )
    sharded.train()
    assert get_logged_values(sharded, "learning_rate") == [0.5] * 4


REJECTED_SETTINGS = [
    ({"optim": "adafactor"}, {}, "optim='adafactor'"),
    ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
    ({"bf16_full_eval": True}, {}, "bf16_full_eval"),
    ({"ddp_bucket_cap_mb": 5}, {}, "reducer.bucket_size"),
    ({"save_only_model": True, "load_best_model_at_end": True}, {}, "save_only_model"),
    ({"learning_rate": 0.3}, {"optimizer": {"lr": 0.1}}, "learning_rate=0.3.*makes it 0.1"),
    ({"max_grad_norm": 0}, {"max_grad_norm": 2}, "max_grad_norm=0"),
    ({"warmup_steps": 2}, {"schedule": SCHEDULE}, "warmup_steps"),
    ({"bf16": True}, {"precision": "fp16"}, "bf16=True"),
    ({}, {"device": "cuda"}, "device is cuda"),
    ({}, {**AUTO, "gradient_accumulation_steps": 7}, "gradient_accumulation_steps"),
    ({}, {**AUTO, "train_batch_size": 7}, "train_batch_size"),
    ({}, {**AUTO, "dataloader_drop_last": True}, "dataloader_drop_last"),
    ({"max_grad_norm": 0.3}, {"zero_optimization": {"stage": 2}}, "gradient_clipping"),
    ({"lr_scheduler_type": "cosine"}, create_decay_config(), "lr_scheduler_type"),
    ({}, create_decay_config(total_num_steps=99), "total_num_steps"),
]


def test_rejects_unsupported_or_conflicting_settings_by_name(rank):
    for overrides, config, message in REJECTED_SETTINGS:
        with pytest.raises(shardline.ConfigError, match=message):
            create_regression_trainer(rank, config, **overrides).train()


def test_rejects_arguments_incompatible_with_existing_engine(rank):
    model = models.create_gpt2()
    engine = shardline.Engine(model, create_sharding_config(rank))
    rank.register_for_cleanup(engine)
    unclipped = {"max_grad_norm": 0}
    for overrides, config, message in [
        ({}, create_sharding_config(rank), "Pass its engine"),
        ({}, engine, "max_grad_norm is 1.0"),
        ({**unclipped, "weight_decay": 0.1}, engine, "exempts biases"),
        ({**unclipped, "fp16": True}, engine, "needs a loss scale"),
    ]:
        with pytest.raises(shardline.Error, match=message):
            create_trainer(rank, model, create_arguments(rank, **overrides), config).train()
    with pytest.raises(shardline.UsageError, match="does not hold"):
        create_trainer(rank, models.create_gpt2(), create_arguments(rank), engine).train()


@pytest.mark.ranks(2)
def test_rejects_world_size_mismatch_with_trainer(rank):
    args = transformers.TrainingArguments(str(rank.directory), use_cpu=True)
    with pytest.raises(shardline.ConfigError, match="2 ranks were started"):
        create_trainer(rank, models.create_llama(), args, create_sharding_config(rank))


def test_mixin_must_precede_trainer_in_bases():
    with pytest.raises(TypeError, match="must come before"):
        type("Wrong", (transformers.Trainer, shardline.hf.TrainerMixin), {})


@pytest.mark.parametrize("passes_engine", [False, True])
@pytest.mark.parametrize("optimizer", [{"moments": "int8"}, {"eps": 1e-3}, {"type": "adam"}])
def test_arguments_supply_values_missing_from_config(rank, optimizer, passes_engine):
    model = models.create_llama()
    config = create_sharding_config(rank, optimizer=optimizer, max_grad_norm=1.0)
    source = shardline.Engine(model, config) if passes_engine else config
    trainer = create_trainer(
        rank, model, create_arguments(rank, max_steps=1, adam_beta1=0.8), source
    )
    trainer.train()
    assert get_logged_values(trainer, "learning_rate") == [5e-5]
    for group in trainer.optimizer.param_groups:
        expected = (0.8, 0.999), optimizer.get("eps", 1e-8), 0
        assert (group["betas"], group["eps"], group["weight_decay"]) == expected
    assert trainer.engine.config.decoupled_decay == ("type" not in optimizer)


def test_rejects_transformers_before_5_3():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.__version__", "5.2.0")
        with pytest.raises(shardline.UsageError, match=r"transformers 5\.2\.0 is installed.*5\.3"):
            runpy.run_path(transformers_private.__file__)


def test_missing_private_name_of_transformers_is_reported():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(transformers.Trainer, "_clip_grad_norm")
        with pytest.raises(shardline.UsageError, match=r"has no Trainer\._clip_grad_norm"):
            type("Sharded", (shardline.hf.TrainerMixin, transformers.Trainer), {})
