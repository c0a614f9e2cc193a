"""Compares shardline.hf.Trainer with the stock Trainer."""

import copy
import importlib

import peft
import pytest
import torch
import transformers

import shardline
from support import transformers_models as models
from support.models import clone_weights
from support.reference import assert_bitwise_equal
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
    save_pretrained_model,
)

HYPERPARAMETERS = {**ADAM, "max_grad_norm": 0.5, "warmup_steps": 1, "lr_scheduler_type": "cosine"}
SAVING = {"save_strategy": "steps", "save_steps": 1}


def train_stock(rank, model, **overrides):
    trainer = create_trainer(rank, model, create_arguments(rank, "stock", **overrides))
    trainer.train()
    return trainer


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(("stage", "tier"), [(1, "none"), (2, "cpu"), (3, "nvme")])
def test_matches_the_stock_trainer_with_a_short_window_and_across_a_resume(rank, stage, tier):
    model = models.create_llama()
    hyperparameters = {**HYPERPARAMETERS, "eval_strategy": "epoch"}
    stock = train_stock(rank, model, **hyperparameters)
    config = create_sharding_config(rank, stage, tier)
    sharded = create_trainer(
        rank, model, create_arguments(rank, **hyperparameters, **SAVING), config
    )
    sharded.train()
    assert_same_logs(sharded, stock, ("loss", "grad_norm", "learning_rate", "eval_loss"))
    assert_same_weights(model, stock.model)

    resumed = create_trainer(
        rank, models.create_llama(), create_arguments(rank, "resumed", **hyperparameters), config
    )
    resumed.train(resume_from_checkpoint=str(rank.directory / "sharded" / "checkpoint-1"))
    assert get_logged_values(resumed) == get_logged_values(sharded)
    assert_bitwise_equal(clone_weights(resumed.model), clone_weights(model))


@pytest.mark.ranks(2)
def test_evaluates_first_and_trains_twice(rank):
    model = models.create_gpt2()
    stock = create_trainer(rank, model, create_arguments(rank, "stock", **HYPERPARAMETERS))
    sharded = create_trainer(
        rank, model, create_arguments(rank, **HYPERPARAMETERS), create_sharding_config(rank)
    )
    before = sharded.evaluate()["eval_loss"]
    engine = sharded.engine
    for _ in range(2):
        stock.train()
        sharded.train()
        assert_same_logs(sharded, stock)
    assert sharded.engine is engine
    assert sharded.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    assert sharded.evaluate()["eval_loss"] < before


def test_applies_changes_made_between_evaluate_and_train(rank):
    model = models.create_llama()
    model.model.norm.requires_grad_(False)
    stock = create_trainer(rank, model, create_arguments(rank, "stock", **ADAM))
    sharded = create_trainer(
        rank, model, create_arguments(rank, **ADAM), create_sharding_config(rank)
    )
    for trainer in (stock, sharded):
        trainer.evaluate()
        trainer.args.learning_rate = 0.03
        trainer.model.model.norm.requires_grad_(True)
        trainer.train()
    assert_same_weights(model, stock.model)
    sharded.args.max_grad_norm = 0.1
    with pytest.raises(shardline.ConfigError, match=r"max_grad_norm is 0\.1, but the engine"):
        sharded.train()


def test_second_trainer_reuses_engine_of_first(rank):
    model = models.create_llama()
    stock = train_stock(rank, model, **HYPERPARAMETERS)
    stock.train()
    first = create_trainer(
        rank, model, create_arguments(rank, **HYPERPARAMETERS), create_sharding_config(rank)
    )
    first.train()
    second = create_trainer(rank, model, create_arguments(rank, **HYPERPARAMETERS), first.engine)
    second.train()
    assert_same_logs(second, stock)
    with pytest.raises(shardline.ConfigError, match="learning_rate"):
        create_trainer(rank, model, create_arguments(rank, learning_rate=0.5), first.engine)


@pytest.mark.ranks(2)
def test_trains_and_saves_with_expert_parallelism(rank):
    model = models.create_mixtral()
    stock = train_stock(rank, model, **HYPERPARAMETERS)
    config = create_sharding_config(rank, 2, experts={"parallel_size": 2})
    sharded = create_trainer(rank, model, create_arguments(rank, **HYPERPARAMETERS), config)
    sharded.train()
    assert_same_logs(sharded, stock)
    sharded.save_model()
    assert_same_weights(type(model).from_pretrained(rank.directory / "sharded"), stock.model)


def test_no_optimizer_state_without_training_data(rank):
    model = models.create_llama()
    stock = create_trainer(rank, model, create_arguments(rank), train_dataset=None)
    sharded = create_trainer(
        rank, model, create_arguments(rank), create_sharding_config(rank), train_dataset=None
    )
    predictions = [trainer.predict(create_sequences(3)).predictions for trainer in (sharded, stock)]
    torch.testing.assert_close(*predictions)
    assert [group["params"] for group in sharded.engine.optimizer.param_groups] == [[]]


def test_model_init_and_closed_engine_each_create_new_engine(rank):
    sharded = create_trainer(
        rank,
        None,
        create_arguments(rank, **ADAM),
        create_sharding_config(rank),
        model_init=models.create_llama,
    )
    sharded.train()
    first = get_logged_values(sharded)
    sharded.train()
    assert get_logged_values(sharded) == first
    sharded.engine.close(gather=True)
    assert sharded.engine is None
    sharded.model_init = None
    sharded.train()
    assert get_logged_values(sharded)[0] < first[0]


@pytest.mark.ranks(2)
def test_keeps_the_best_checkpoint_and_saves_a_plain_model(rank):
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
    args = create_arguments(rank, **ADAM, **SAVING, **best, save_total_limit=2)
    sharded = create_trainer(rank, models.create_llama(), args, create_sharding_config(rank))
    sharded.train()
    checkpoint_names = sorted(
        path.name for path in (rank.directory / "sharded").glob("checkpoint-*")
    )
    assert checkpoint_names == ["checkpoint-1", "checkpoint-4"]
    assert sharded.evaluate()["eval_loss"] == get_logged_values(sharded, "eval_loss")[0]
    sharded.save_model(str(rank.directory / "final"))
    for directory_name in ("final", "sharded/checkpoint-1"):
        plain_model = transformers.AutoModelForCausalLM.from_pretrained(
            rank.directory / directory_name
        )
        assert_bitwise_equal(clone_weights(plain_model), clone_weights(sharded.model))


def test_saves_the_code_of_a_custom_model(rank):
    (rank.directory / "custom_model.py").write_text(
        "from transformers import LlamaForCausalLM\nclass CustomModel(LlamaForCausalLM): pass\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(rank.directory)
        cls = importlib.import_module("custom_model").CustomModel
    cls.register_for_auto_class("AutoModelForCausalLM")
    sharded = create_trainer(
        rank,
        cls(models.create_llama().config),
        create_arguments(rank),
        create_sharding_config(rank),
    )
    sharded.evaluate()
    sharded.save_model()
    config = transformers.AutoConfig.from_pretrained(rank.directory / "sharded")
    assert config.auto_map == {"AutoModelForCausalLM": "custom_model.CustomModel"}
    assert (rank.directory / "sharded" / "custom_model.py").exists()


def test_compiled_model_matches_stock_trainer(rank):
    options = {**ADAM, "max_steps": 2}
    stock = create_regression_trainer(rank, None, **options)
    sharded = create_regression_trainer(
        rank, create_sharding_config(rank), **options, torch_compile_backend="eager"
    )
    sharded.evaluate(sharded.train_dataset)
    stock.train()
    sharded.train()
    assert sharded.model_wrapped is not sharded.model
    assert_same_logs(sharded, stock)


def test_rejects_resume_from_model_only_checkpoint(rank):
    args = create_arguments(rank, **SAVING, save_only_model=True, max_steps=1)
    sharded = create_trainer(rank, models.create_llama(), args, create_sharding_config(rank))
    sharded.train()
    with pytest.raises(shardline.CheckpointError, match="save_only_model"):
        sharded.train(resume_from_checkpoint=True)


@pytest.mark.ranks(2)
def test_lora_trains_and_saves_only_its_adapter(rank):
    base = models.create_llama()
    lora = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(copy.deepcopy(base), lora)
    hyperparameters = {**HYPERPARAMETERS, "gradient_checkpointing": True}
    stock = train_stock(rank, model, **hyperparameters, ddp_find_unused_parameters=False)
    config = create_sharding_config(rank, 3, "nvme")
    config["offload"]["parameters"] = "nvme"
    sharded = create_trainer(rank, model, create_arguments(rank, **hyperparameters), config)
    sharded.train()
    assert_same_logs(sharded, stock)
    sharded.save_model()
    assert not list((rank.directory / "sharded").glob("model*"))
    assert_same_weights(
        peft.PeftModel.from_pretrained(base, rank.directory / "sharded"), stock.model
    )


@pytest.mark.ranks(2)
def test_ranks_may_finish_generating_at_different_times(rank):
    model = models.create_t5()
    # The first token ends rank 0's sequences, and is suppressed on rank 1.
    forced = {"sequence_bias": [[[2], 1e4]]} if rank.index == 0 else {"suppress_tokens": [2]}
    model.generation_config.update(**forced, max_length=5)
    options = {"cls": transformers.Seq2SeqTrainingArguments, "predict_with_generate": True}
    stock = create_trainer(
        rank, model, create_arguments(rank, **options), cls=transformers.Seq2SeqTrainer
    )
    args = create_arguments(rank, **options)
    sharded = create_trainer(
        rank, model, args, create_sharding_config(rank), shardline.hf.Seq2SeqTrainer
    )
    actual, expected = (
        trainer.predict(create_sequences(4)).predictions for trainer in (sharded, stock)
    )
    assert actual.tolist() == expected.tolist()
    assert {row[1] == 2 for row in actual} == {True, False}

    sharded.engine.close(gather=True)
    if rank.index == 1:
        assert model.generate(create_sequences(1)[0]["input_ids"][None]).shape == (1, 5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loader", ["hf", "engine", "mapped"])
def test_trains_model_loaded_from_pretrained(rank, loader):
    model = models.create_gpt2()
    directory = save_pretrained_model(rank, model)
    hyperparameters = (
        {**HYPERPARAMETERS, "weight_decay": 0.0} if loader == "engine" else HYPERPARAMETERS
    )
    stock = train_stock(rank, model, **hyperparameters)
    args, config = (
        create_arguments(rank, **hyperparameters),
        create_sharding_config(rank, 3, "nvme"),
    )
    if loader == "hf":
        model, config = shardline.hf.from_pretrained(directory, config, args)
    elif loader == "engine":
        model, config = shardline.from_pretrained(directory, {**config, "max_grad_norm": 0.5})
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    sharded = create_trainer(rank, model, args, config)
    sharded.train()
    assert_same_logs(sharded, stock)
    assert_same_weights(model, stock.model)


def test_trains_a_model_from_the_meta_device(rank):
    with torch.device("meta"):
        model = models.create_llama()
    sharded = create_trainer(
        rank, model, create_arguments(rank, **ADAM), create_sharding_config(rank)
    )
    before = sharded.evaluate()["eval_loss"]
    sharded.train()
    assert sharded.evaluate()["eval_loss"] < before
