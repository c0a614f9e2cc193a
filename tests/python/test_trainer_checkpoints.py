"""The Trainer's asynchronous checkpoints, and those without a frozen base."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import transformers

import shardline
from shardline import _native
from support.models import clone_weights
from support.reference import assert_bitwise_equal
from support.trainers import (
    ADAM,
    create_arguments,
    create_sequences,
    create_sharding_config,
    create_trainer,
)
from support.transformers_models import create_llama

peft = pytest.importorskip("peft")
SAVING = {"save_strategy": "steps", "save_steps": 1, **ADAM}


def list_checkpoints(directory):
    return sorted(path.name for path in directory.glob("checkpoint-*"))


def get_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


class CheckpointObserver(transformers.TrainerCallback):
    """After each save, records the checkpoints that exist."""

    def __init__(self, directory):
        self.listings = []
        self._directory = directory

    def on_save(self, args, state, control, **kwargs):
        self.listings.append(list_checkpoints(self._directory))
        dist.barrier()


@pytest.mark.ranks(2)
def test_asynchronous_checkpoints_resume_and_rotate_only_after_their_commit(rank):
    initial, directory = create_llama(), rank.directory / "sharded"
    observer = CheckpointObserver(directory)
    args = create_arguments(rank, save_total_limit=2, **SAVING)
    config, model = create_sharding_config(rank, 2, "cpu"), copy.deepcopy(initial)
    create_trainer(rank, model, args, config, blocking_save=False, callbacks=[observer]).train()
    dist.barrier()
    assert observer.listings[-1] == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    assert list_checkpoints(directory) == ["checkpoint-3", "checkpoint-4"]
    assert args.save_total_limit == 2

    dist.barrier()
    if rank.index == 0:  # As after a kill before the commit.
        (directory / "checkpoint-4/shardline/manifest.json").unlink()
    dist.barrier()
    trainer = create_trainer(
        rank, initial, create_arguments(rank, **SAVING), config, blocking_save=False
    )
    with pytest.raises(shardline.CheckpointError, match="checkpoint-4 was interrupted"):
        trainer.train(str(directory / "checkpoint-4"))
    with pytest.warns(UserWarning, match="Skipping .*checkpoint-4"):
        trainer.train(resume_from_checkpoint=True)
    assert_bitwise_equal(clone_weights(initial), clone_weights(model))


def test_best_asynchronous_checkpoint_is_loaded_at_end(rank):
    options = {"eval_strategy": "steps", "load_best_model_at_end": True, "save_total_limit": 1}
    args = create_arguments(rank, greater_is_better=True, **options, **SAVING)
    trainer = create_trainer(
        rank, model := create_llama(), args, create_sharding_config(rank), blocking_save=False
    )
    trainer.train()
    assert trainer.state.best_global_step < trainer.state.global_step
    best = transformers.AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
    assert_bitwise_equal(clone_weights(model), clone_weights(best))


def test_rejects_uploading_asynchronous_checkpoints(rank):
    args = create_arguments(rank, hub_strategy="checkpoint")
    args.push_to_hub = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.Trainer, "init_hf_repo", lambda *_: None)
        with pytest.raises(shardline.ConfigError, match="hub_strategy='checkpoint'"):
            create_trainer(
                rank, create_llama(), args, create_sharding_config(rank), blocking_save=False
            )


def create_lora_model(base, seed):
    """Its second adapter is frozen, and differs between seeds."""
    torch.manual_seed(seed)
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**settings))
    model.add_adapter("second", peft.LoraConfig(**settings))
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_lora_checkpoint_omits_base_and_keeps_every_adapter(rank, stage):
    base_config, config = create_llama().config, create_sharding_config(rank, stage)
    base_config.update({"hidden_size": 256, "intermediate_size": 1024})
    base = transformers.LlamaForCausalLM(base_config)
    config["reducer"] = {"bucket_size": "256KiB"}
    model = create_lora_model(base, seed=0)
    create_trainer(rank, model, create_arguments(rank, **SAVING), config).train()
    checkpoint = rank.directory / "sharded/checkpoint-2"
    assert get_size(checkpoint) < 0.1 * sum(4 * p.numel() for p in base.parameters())

    resumed = create_lora_model(base, seed=1)
    create_trainer(rank, resumed, create_arguments(rank, "resumed", **ADAM), config).train(
        str(checkpoint)
    )
    assert_bitwise_equal(clone_weights(resumed), clone_weights(model))

    base.lm_head.weight.data[0, 0] += 1
    trainer = create_trainer(
        rank, create_lora_model(base, seed=0), create_arguments(rank, "other"), config
    )
    with pytest.raises(shardline.CheckpointError, match="excludes the frozen parameter"):
        trainer.train(str(checkpoint))


def test_lora_checkpoint_exports_adapter_and_can_include_base(rank):
    base = create_llama()
    for name, excludes in [("default", None), ("full", False)]:
        model, args = (
            create_lora_model(base, seed=0),
            create_arguments(rank, name, max_steps=1, **SAVING),
        )
        create_trainer(
            rank, model, args, create_sharding_config(rank), exclude_frozen_parameters=excludes
        ).train()
    checkpoint = rank.directory / "default/checkpoint-1"
    _native.export_checkpoint(checkpoint, rank.directory / "export", None, lambda *_: None)
    for name in ("adapter_model.safetensors", "second/adapter_model.safetensors"):
        assert (rank.directory / "export" / name).read_bytes() == (checkpoint / name).read_bytes()

    resumed = create_lora_model(create_llama(), seed=1)
    args = create_arguments(rank, "resumed", max_steps=1)
    create_trainer(rank, resumed, args, create_sharding_config(rank)).train(
        str(rank.directory / "full/checkpoint-1")
    )
    assert_bitwise_equal(clone_weights(resumed), clone_weights(model))


def test_checkpoint_is_saved_if_model_cannot_be_exported(rank):
    model = create_lora_model(create_llama(), seed=0)
    model.base_model.model.model.norm.weight.requires_grad_(True)
    trainer = create_trainer(
        rank, model, create_arguments(rank, max_steps=1, **SAVING), create_sharding_config(rank)
    )
    with pytest.warns(UserWarning, match="can be resumed, but has no exported model"):
        trainer.train()
    expected = clone_weights(model)
    model.base_model.model.model.norm.weight.data.zero_()
    trainer.engine.load(rank.directory / "sharded/checkpoint-1/shardline")
    assert_bitwise_equal(clone_weights(model), expected)
    with pytest.raises(shardline.UsageError, match="modules_to_save"):
        trainer.save_model()


class BaseWriter(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            model.base_model.model.model.layers[0].mlp.up_proj.weight.data.mul_(0.5)


@pytest.mark.parametrize("kind", ["classifier", "pissa", "written"])
def test_frozen_weights_that_cannot_be_rebuilt_are_in_the_checkpoint(rank, kind):
    create_llama().save_pretrained(rank.directory / "base")
    rows = [{**row, "labels": index % 2} for index, row in enumerate(create_sequences(10))]

    def create_lora_trainer(seed, name):
        torch.manual_seed(seed)
        settings, options = {"r": 2, "target_modules": ["q_proj"]}, {}
        loader = transformers.AutoModelForCausalLM
        if kind == "classifier":
            # Its head is initialized at random, and PEFT freezes the original.
            loader, settings["task_type"] = (
                transformers.AutoModelForSequenceClassification,
                "SEQ_CLS",
            )
            options["train_dataset"] = rows
        elif kind == "pissa":
            settings["init_lora_weights"] = "pissa_niter_2"
        else:
            options["callbacks"] = [BaseWriter()]
        base = loader.from_pretrained(rank.directory / "base")
        model = peft.get_peft_model(base, peft.LoraConfig(**settings))
        return create_trainer(
            rank,
            model,
            create_arguments(rank, name, **SAVING),
            create_sharding_config(rank),
            **options,
        )

    first, resumed = create_lora_trainer(0, "first"), create_lora_trainer(1, "resumed")
    first.train()
    resumed.train(str(rank.directory / "first/checkpoint-3"))
    assert_bitwise_equal(clone_weights(resumed.model), clone_weights(first.model))
    manifest = json.loads(
        (rank.directory / "first/checkpoint-1/shardline/manifest.json").read_text()
    )
    assert any("checksum" in entry for entry in manifest["parameters"]) == (kind != "pissa")
